"""Tables 1 to 4 and Figure 2 of the sensing-reasoning paper, with equal training time for all."""

import math
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from lipsense.data import Dataset, load_dataset
from lipsense.devices import choose_device
from lipsense.errors import InputError
from lipsense.experiment.inputs import reading_for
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
_SLOW_IMAGES, _FIGURE_IMAGES = 1000, 500
_RELAXED = "cnn-ibp", "cnn-cap", "cnn-crown-ibp"  # a search for their radii outlasts their training
_WARM_UP_SAMPLES = 1500
_SENSOR_SHARE = 0.1  # of an MNIST model's time, for each of Figure 2's sensors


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
                shift=1,
                seconds=options.seconds * (2 if is_cifar else 1),
                limit=min(filter(None, limits), default=None),
                device=options.device,
                out=options.out / f"table{number}" / stem,
            )


def _figure(options: TableSettings) -> AttackedSettings:
    return AttackedSettings(
        dataset=options.cifar,
        data_dir=options.data_dir,
        backend=["cnn-ibp", _LIPSCHITZ["l2"]],
        norm="l2",
        eps=[36 / 255],
        eps_only=True,
        seconds=options.seconds * _SENSOR_SHARE,
        limit=min(options.limit or _FIGURE_IMAGES, _FIGURE_IMAGES),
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
    data = load_dataset(settings.dataset, settings.data_dir, reading_for(settings, None))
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


def _order(settings: Settings) -> float:
    """The shortest go last, so that the jobs end together."""
    return -math.inf if isinstance(settings, AttackedSettings) else -(settings.seconds or 0)


def run(options: TableSettings) -> str:
    """Trains and tests every model that is not done, writes the tables, and returns them."""
    if options.jobs > (threads := torch.get_num_threads()):
        raise InputError(f"--jobs {options.jobs} would share {threads} cores, and so their time")
    if options.jobs > 1 and choose_device(options.device).type != "cpu":
        raise InputError("several --jobs would share the GPU, and so their time")
    cells = {number: list(_cells(options, number)) for number in sorted(set(options.tables))}
    work: list[Settings] = [cell for each in cells.values() for cell in each]
    work += [_figure(options)] * options.figure
    for name in dict.fromkeys(cell.dataset for cell in work):  # fail, or download, only once
        load_dataset(name or "", options.data_dir)
    how = multiprocessing.get_context("spawn"), torch.set_num_threads, (threads // options.jobs,)
    with ProcessPoolExecutor(options.jobs, *how) as pool:
        list(pool.map(_run_cell, sorted(work, key=_order)))
    tables = []
    for number, each in cells.items():
        folders = [Path(str(cell.out)) for cell in each]
        write_report(folders, options.out / f"table{number}" / "report")
        tables.append(paper_table(number, list(map(read_run, folders))))
    files = joined(tables, "tables")
    for name, content in files.items():
        write_atomically(options.out / name, content)
    return f"\n{files['tables.md'].decode()}\nSaved in {options.out}"
