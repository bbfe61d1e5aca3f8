"""Several frames of one object, of which some are wholly in the attacker's hands."""

import copy
import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lipsense.data import HELD_OUT, Dataset, Split, load_dataset
from lipsense.data.samples import spread_sample
from lipsense.errors import InputError
from lipsense.experiment.results import Results
from lipsense.experiment.runner import Experiment
from lipsense.experiment.studies import groups
from lipsense.experiment.studies.settings import TrackSettings
from lipsense.model import Classifier
from lipsense.structured import builders
from lipsense.structured.structure import MAX_EVIDENCE

_FOLDS = 5
_LEAD_SAMPLES = 2000


def split_tracks(path: Path, validation: bool) -> Dataset:
    """Every fifth track of each class is a test track. A frame's name is its track's number.

    With `validation` those are left out, and the tracks after them are the test set.
    """
    (tracks,), data = groups.read_arrays(path, "track_train"), load_dataset(path)
    if tracks.shape != (len(data.train),) or tracks.dtype.kind not in "iu":
        raise InputError(f"track_train in {path} must give each training image's track number")
    frames = data.train[torch.arange(len(tracks))]
    frames.names, fold = tracks, torch.zeros_like(frames.y)
    if len(np.unique(np.stack([tracks, frames.y.numpy()]), axis=1).T) > len(np.unique(tracks)):
        raise InputError(f"a track in {path} has frames of several classes")
    for label in frames.y.unique():
        rows = frames.y == label
        rank = torch.from_numpy(np.unique(tracks[rows.numpy()], return_inverse=True)[1])
        fold[rows] = _FOLDS - 1 - rank % _FOLDS  # a class's first tracks are trained on
    train, test = frames[fold > int(validation)], frames[fold == int(validation)]
    if not len(test):
        raise InputError(f"{path} needs a class with at least {_FOLDS} tracks")
    name = f"{data.name}, held-out tracks{HELD_OUT * validation}"
    return replace(data, name=name, train=train, test=test, rules=None)


def _frames(test: Split, count: int, most: int) -> tuple[Tensor, Tensor]:
    """The tracks that have `most` frames or more, and the rows of `count` frames that lie evenly
    along each."""
    names = torch.from_numpy(np.asarray(test.names, np.int64))
    tracks, sizes = names.unique(return_counts=True)
    starts, long = sizes.cumsum(0) - sizes, sizes >= most
    if not long.any():
        raise InputError(f"no test track has {most} frames")
    places = (2 * torch.arange(count) + 1) * sizes[long, None] // (2 * count)
    return tracks[long], names.argsort(stable=True)[starts[long, None] + places]


@torch.no_grad()
def _usual_lead(model: Classifier, images: Split, device: torch.device) -> float:
    """The median lead of the best class over the second."""
    best = model(images[images.spread_sample(_LEAD_SAMPLES)].x.to(device)).topk(2).values
    return float((best[:, 0] - best[:, 1]).median())


def run(settings: TrackSettings) -> Results:
    if not settings.dataset:
        raise InputError("give an .npz file with x_train, y_train and track_train as --dataset")
    groups.check_backends(settings.backend)
    pairs = itertools.product(dict.fromkeys(settings.frames), dict.fromkeys(settings.faults))
    if not (cases := [(frames, faults) for frames, faults in pairs if 2 * faults < frames]):
        raise InputError("nothing can be certified unless fewer than half of the frames are faults")
    data = split_tracks(Path(settings.dataset), settings.validation)
    if not settings.checkpoint:
        backend = ["interval-net"] * (settings.norm == "linf")
        usual = [2 / 255 if settings.norm == "linf" else 36 / 255]
        settings = replace(settings, backend=settings.backend or backend, eps=settings.eps or usual)
    experiment = Experiment(
        replace(settings, validation=False), replace(data, shift=settings.shift or 0)
    )
    test, most = experiment.data.test, max(frames for frames, _ in cases)
    chosen = spread_sample(len(_frames(test, 1, most)[0]), settings.limit)
    with experiment.open(groups.report("frames", "faults")) as results:
        for fields, eps, model in experiment.models(results):
            limit = settings.evidence * _usual_lead(model, data.train, experiment.device)
            limit = min(limit or 1.0, MAX_EVIDENCE)
            numbered = copy.copy(model)  # class names may hold any text, and rules cannot
            numbered.classes = list(map(str, range(len(data.classes))))
            for (frames, faults), name in itertools.product(
                cases, groups.certifiers(experiment, model)
            ):
                tracks, rows = (each[chosen] for each in _frames(test, frames, most))
                samples = groups.grouped(test, rows).to(experiment.device)
                samples.y = samples.y[:, 0]
                structure = builders.track(frames, range(len(data.classes)), limit)
                how = {
                    "query": "Class",
                    "faults": faults,
                    "certifier": name,
                    "seed": fields["seed"],
                }
                outcome = groups.outcome_of(structure, numbered, samples, settings.norm, eps, **how)
                row = fields | {"frames": frames, "faults": faults, "limit": limit}
                results.add(row, outcome, tracks, samples.y)
            results.publish()
    return results
