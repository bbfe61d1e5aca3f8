"""Tables 1 to 4 and Figure 2 of the sensing-reasoning paper, with equal training time for all."""

import contextlib
import multiprocessing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from lipsense.data import Dataset, load_dataset
from lipsense.errors import InputError
from lipsense.experiment.reports import read_run, write_report
from lipsense.experiment.runner import Experiment
from lipsense.experiment.settings import Settings
from lipsense.experiment.studies import attacked
from lipsense.experiment.studies.settings import AttackedSettings, TableSettings
from lipsense.io.files import write_atomically
from lipsense.io.resuming import ResumeStore
from lipsense.reporting.paper_layout import paper_table
from lipsense.reporting.tables import joined, show_budget

_BASELINES = "cnn-ibp", "cnn-cap", "cnn-crown-ibp", "cnn-smoothing"
_LIPSCHITZ = {"linf": "linf-dist", "l2": "orthogonal"}
_SLOW = "cnn-cap", "cnn-crown-ibp", "cnn-smoothing"
_SLOW_IMAGES = 1000
_RELAXED = "cnn-ibp", "cnn-cap", "cnn-crown-ibp"  # a search for their radii outlasts their training
_WARM_UP_SAMPLES = 1500
_SENSOR_SHARE = 1 / 9  # of an MNIST model's time, for each of Figure 2's sensors


@dataclass(frozen=True)
class _Table:
    """`models` holds the budgets that each model serves. It trains at the largest."""

    data: str
    norm: str
    models: Sequence[Sequence[float]]


_TABLES = {
    1: _Table("mnist", "l2", [[0.1, 0.25]]),
    2: _Table("mnist", "linf", [[0.1], [0.25]]),
    3: _Table("cifar10", "l2", [[2 / 255, 8 / 255], [36 / 255]]),
    4: _Table("cifar10", "linf", [[2 / 255], [8 / 255]]),
}


def _cells(options: TableSettings, number: int) -> Iterator[Settings]:
    table = _TABLES[number]
    is_cifar = table.data == "cifar10"
    for name in options.backend or (*_BASELINES, _LIPSCHITZ[table.norm]):
        for budgets in table.models:
            limits = options.limit, _SLOW_IMAGES if name in _SLOW else None
            stem = f"{name}_{show_budget(max(budgets))}".replace("/", "-").replace(":", "-")
            yield Settings(
                dataset=options.cifar if is_cifar else options.mnist,
                data_dir=options.data_dir,
                backend=[name],
                norm=table.norm,
                eps=budgets,
                train_eps=max(budgets),
                eps_only=name in _RELAXED,
                preset="standard",
                seconds=options.seconds * (2 if is_cifar else 1),
                limit=min(filter(None, limits), default=None),
                device=options.device,
                out=options.out / f"table{number}" / stem,
            )


def _figure(options: TableSettings) -> AttackedSettings:
    return AttackedSettings(
        dataset=options.cifar,
        data_dir=options.data_dir,
        backend=["cnn-crown-ibp", _LIPSCHITZ["l2"]],
        norm="l2",
        eps=[36 / 255],
        eps_only=True,
        seconds=options.seconds * _SENSOR_SHARE,
        limit=min(options.limit or _SLOW_IMAGES, _SLOW_IMAGES),
        device=options.device,
        out=options.out / "figure2",
    )


def _warm_up(settings: Settings, data: Dataset) -> None:
    """A few steps compile the kernels, which would otherwise use up the first model's time."""
    brief = replace(settings, seconds=None, epochs=_WARM_UP_SAMPLES / len(data.train))
    experiment = Experiment(brief, data, tests=False)
    for name in settings.backend:
        experiment.train(name, max(settings.eps), 0, ResumeStore())


def _run_cell(settings: Settings) -> None:
    assert settings.dataset and settings.out
    data = replace(load_dataset(settings.dataset, settings.data_dir), shift=1)
    if isinstance(settings, AttackedSettings):
        _warm_up(settings, data)
        attacked.run(settings)
        return
    if settings.backend == ["cnn-smoothing"]:  # without rules it votes on the class, its best way
        data = replace(data, rules=None)
    else:
        settings = replace(settings, reasoning=["exact"])
    assert settings.out
    if not (settings.out / "model.safetensors").exists():
        _warm_up(settings, data)
    Experiment(settings, data).run()


def run(options: TableSettings) -> str:
    """Trains and tests every model that is not done, writes the tables, and returns them."""
    if options.jobs > (threads := torch.get_num_threads()):
        raise InputError(f"--jobs {options.jobs} would share {threads} cores, and so their time")
    cells = {number: list(_cells(options, number)) for number in sorted(set(options.tables))}
    work: list[Settings] = [cell for each in cells.values() for cell in each]
    work += [_figure(options)] * options.figure
    work.sort(key=lambda cell: not isinstance(cell, AttackedSettings))  # the longest goes first
    for name in dict.fromkeys(cell.dataset for cell in work):  # fail, or download, only once
        load_dataset(name or "", options.data_dir)
    with contextlib.ExitStack() as stack:
        each = map
        if options.jobs > 1:
            how = options.jobs, torch.set_num_threads, (threads // options.jobs,)
            each = stack.enter_context(
                multiprocessing.get_context("spawn").Pool(*how)
            ).imap_unordered
        list(each(_run_cell, work))
    tables = []
    for number, each in cells.items():
        folders = [Path(str(cell.out)) for cell in each]
        write_report(folders, options.out / f"table{number}" / "report")
        tables.append(paper_table(number, list(map(read_run, folders))))
    files = joined(tables, "tables")
    for name, content in files.items():
        write_atomically(options.out / name, content)
    return f"\n{files['tables.md'].decode()}\nSaved in {options.out}"
