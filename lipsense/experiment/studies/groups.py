"""What the studies of several images under one set of rules share."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lipsense.certification import default_certifier
from lipsense.data import Split
from lipsense.data.arrays import DAMAGED
from lipsense.errors import InputError
from lipsense.experiment.evaluation import Outcome, file_outcome
from lipsense.experiment.readers import evaluate_reader
from lipsense.experiment.results import Report, Results, file_stem
from lipsense.experiment.runner import Experiment
from lipsense.model import Classifier
from lipsense.reporting import tables
from lipsense.reporting.plots import radius_plots
from lipsense.reporting.tables import Row, show_budget
from lipsense.structured.builders import SENSOR
from lipsense.structured.reader import Reader
from lipsense.structured.structure import Structure
from lipsense.structured.training import Examples, Learner, train_sensors

_MAX_BYTES = 1 << 30


def report(*keys: str, **columns: tuple[str, float, int]) -> Report:
    """A table and a plot of radii, whose rows differ in these fields besides the usual ones."""
    every = ("backend", "certifier", *keys, "norm", "eps")

    def plots(results: Results) -> dict[str, bytes]:
        return radius_plots(_Named(results, keys), every)

    return Report(every, lambda rows: tables.accuracies(rows, every, **columns), plots)


class _Named:
    """Results whose rows show these fields with their names, as a legend needs them."""

    def __init__(self, results: Results, keys: Sequence[str]) -> None:
        self.run, self.samples = results.run, results.samples
        self.rows = [row | {key: f"{key} {row[key]}" for key in keys} for row in results.rows]


def read_arrays(path: Path, *names: str) -> list[np.ndarray]:
    """These numeric arrays of an .npz file."""
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = {
                entry.filename.removesuffix(".npy"): entry.file_size for entry in archive.filelist
            }
        if missing := [name for name in names if name not in sizes]:
            raise InputError(f"it has no array {missing[0]}")
        if sum(sizes[name] for name in names) > _MAX_BYTES:
            raise InputError(f"its arrays take over {_MAX_BYTES} bytes")
        with np.load(path, allow_pickle=False) as file:
            found = [file[name] for name in names]
    except (OSError, *DAMAGED) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if not all(array.dtype.kind in "biuf" for array in found):
        raise InputError(f"{', '.join(names)} in {path} must hold numbers")
    return found


def check_backends(names: Sequence[str]) -> None:
    if "cnn-smoothing" in names:
        raise InputError("several inputs need a backend whose bounds are proofs")


def grouped(images: Split, rows: Tensor) -> Split:
    """Samples of several images, from rows [samples, images]. Each takes the worst of its files."""
    found = images[rows.flatten()]
    stretch = None if found.stretch is None else found.stretch.reshape(*rows.shape, -1).max(1)
    return Split(found.x.unflatten(0, rows.shape), found.y.view(rows.shape), None, stretch)


def trained(
    experiment: Experiment,
    results: Results,
    examples: Callable[[], list[Examples]],
    cell: Row,
    least_epochs: float = 0.0,
) -> tuple[Row, Classifier]:
    """A row's fields and its sensor: the checkpoint, or one that trains through the rules.

    `cell` has the `backend`, `eps` and `seed`, and whatever else tells the models apart.
    """
    settings, name, eps = experiment.settings, cell["backend"], cell["eps"]
    stem = "model" if experiment.loaded else file_stem("model", *cell.values())

    def train() -> Classifier:
        torch.manual_seed(cell["seed"])
        data = experiment.data
        learner = Learner.create(name, data, len(data.classes), settings.norm, eps, settings.preset)
        learner.backend.to(experiment.device)
        model = train_sensors(
            examples(),
            {SENSOR: learner},
            epochs=settings.epochs,
            least_epochs=least_epochs,
            label=f"train {name}, eps {show_budget(eps)}",
            resume_store=results.resume_store / stem,
        )[SENSOR]
        model.metadata = replace(model.metadata, backend=name, seed=cell["seed"])
        return model

    model = results.model(stem, lambda: experiment.loaded or train(), experiment.device)
    about = {"train_seconds": model.metadata.train_seconds, "epochs": model.metadata.epochs}
    return cell | about | {"model": f"{stem}.safetensors"}, model


def certifiers(experiment: Experiment, model: Classifier) -> Iterator[str]:
    settings = experiment.settings
    yield from settings.certifier or [default_certifier(model, settings.norm)]


def outcome_of(
    structure: Structure, model: Classifier, samples: Split, norm: str, eps: float, **options: Any
) -> Outcome:
    """`samples.y` holds the answers. For image files, eps measures changes to the files."""
    reader, padded = Reader(structure, {SENSOR: model}), samples.padded(eps, norm)
    found = evaluate_reader(reader, samples.x, samples.y, norm, padded, **options)
    return file_outcome(found, samples, eps)


def with_prediction(outcome: Outcome, prediction: Tensor) -> Outcome:
    return replace(outcome, certificate=replace(outcome.certificate, prediction=prediction))
