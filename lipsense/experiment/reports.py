"""Merges finished runs into one table and one plot."""

import collections
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lipsense import distributed
from lipsense.errors import InputError
from lipsense.experiment.folder import FORMAT, INDEX, checksum, file_digest, holds_outputs
from lipsense.experiment.results import file_stem, read_samples
from lipsense.experiment.runner import Experiment
from lipsense.experiment.settings import Settings
from lipsense.io.files import digest, read_text, write_atomically
from lipsense.io.plugins import is_reference
from lipsense.reporting.comparison import comparisons, model_name
from lipsense.reporting.overview import overview
from lipsense.reporting.plots import comparison_plots
from lipsense.reporting.tables import FLAGS, Row, joined, rows_as_csv

REPORT = "report.json"
_DAMAGED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass
class FinishedRun:
    """What a run of `train` or `certify` wrote. `per_sample` is by the name of each row's file."""

    run: dict[str, Any]
    rows: list[Row]
    per_sample: dict[str, np.ndarray]

    def samples(self, row: Row) -> np.ndarray:
        return self.per_sample[row["certificates"]]


def _read_json(path: Path) -> dict[str, Any]:
    stored = json.loads(read_text(path))
    if stored["format"] != FORMAT:
        raise InputError(f"it has format {stored['format']!r}, and this release reads {FORMAT}")
    return stored


def _checked_samples(folder: Path, row: Row, files: dict[str, Any] | None) -> np.ndarray:
    name = row["certificates"]
    if Path(name).parent != Path("certificates") or not (folder / name).is_file():
        raise InputError(f"it lacks {name}")
    if files is not None and file_digest(folder / name) != files[name]["digest"]:
        raise InputError(f"{name} has changed since the run wrote it")
    samples = read_samples(folder / name)
    if len(samples) != row["samples"] or not np.allclose(
        [samples[flag].mean() for flag in FLAGS], [row[flag] for flag in FLAGS], rtol=0
    ):
        raise InputError(f"{name} does not agree with {INDEX}")
    return samples


def read_run(folder: Path) -> FinishedRun:
    """The first release's runs have no checksums, so each file is only compared with its row."""
    try:
        stored = _read_json(folder / INDEX)
        run, rows, files = stored["run"], stored["rows"], stored.get("files")
        if files is not None and stored["checksum"] != checksum(rows, files):
            raise InputError(f"{INDEX} has changed since the run wrote it")
        if any(
            not {"model", "unit"} <= row.keys() or {"rule", "psr_db"} & set(row) for row in rows
        ):
            raise InputError("it is a study or a jamming run, and those have tables of their own")
        settings, done = run["settings"], {(r["backend"], r["eps"], r["seed"]) for r in rows}
        if not done or len(done) < math.prod(len(settings[k]) for k in ("backend", "eps", "seed")):
            raise InputError("it has not finished; give its command again")
        found = {row["certificates"]: _checked_samples(folder, row, files) for row in rows}
        comparisons({"": (finished := FinishedRun(run, rows, found))})  # it has every field
    except _DAMAGED as error:
        cause = f"{INDEX} lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"cannot report on {folder}: {cause}") from None
    return finished


def _runs_of(report: Path) -> list[Path]:
    try:
        return [(report / name).resolve() for name in _read_json(report / REPORT)["runs"]]
    except _DAMAGED:
        raise InputError(f"{report / REPORT} is not a report that this release can read") from None


def _folders(path: Path) -> Iterator[Path]:
    """The run at this path, or the runs of the report there."""
    folder = path.parent if path.name in (INDEX, REPORT) else path
    if (folder / INDEX).is_file():
        yield folder
    elif (folder / REPORT).is_file():
        yield from _runs_of(folder)
    else:
        raise InputError(f"{path} is not the output folder of a run: it has no {INDEX}")


def _named(folders: Sequence[Path]) -> dict[str, Path]:
    """Each folder once, under as few of its path's last parts as tell them all apart."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    parts = 1
    while len(names := {"/".join(path.parts[-parts:]): path for path in paths}) < len(paths):
        parts += 1
    return names


def _check_out(out: Path) -> None:
    """A report may replace an earlier report, and nothing else."""
    if (out / REPORT).exists() and not (out / INDEX).exists():
        _runs_of(out)
    elif (out / INDEX).exists() or holds_outputs(out):
        raise InputError(f"{out} holds other tables, plots or models; choose another --out")


def write_report(runs: Sequence[str | Path], out: Path | None = None) -> str:
    """Writes the table and the plot, and returns what to print. Runs are only read."""
    folders = _named([folder for path in runs for folder in _folders(Path(path))])
    found = {name: read_run(folder) for name, folder in folders.items()}
    rows = [
        {"run": name, "data": run.run["data"], **row}
        for name, run in found.items()
        for row in run.rows
    ]
    out = out or Path("runs", f"report-{digest(json.dumps(rows).encode())[:8]}")
    _check_out(out)
    compared = comparisons(found)
    texts = joined(list(map(overview, compared)), "table")
    index = {
        "format": FORMAT,
        "runs": [os.path.relpath(f, out.resolve()) for f in folders.values()],
    }
    files = {REPORT: json.dumps(index, indent=1).encode(), "table.csv": rows_as_csv(rows).encode()}
    files |= texts | comparison_plots(compared)
    out.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(out / name, content)
    return f"\n{texts['table.md'].decode()}\nSaved in {out}"


def certify_all(models: Sequence[Path], settings: Settings) -> str:
    """A run for each model, in a folder of its own, and their report in the folder above."""
    references = [model for model in models if is_reference(str(model))]
    if settings.weights and len(references) != 1:
        raise InputError(
            "--weights goes with one package.module:factory; certify each such model on its own, "
            "and merge the runs with lipsense report"
        )
    experiments, seen = {}, collections.Counter[str]()
    for model in models:  # every model is checked before any is certified
        weights = settings.weights if model in references else None
        try:
            experiment = Experiment(replace(settings, checkpoint=model, weights=weights))
        except InputError as error:
            raise InputError(error if str(model) in str(error) else f"{model}: {error}") from None
        name = file_stem(model_name(model)).strip(".") or "model"
        seen[name.lower()] += 1
        experiments[name if seen[name.lower()] == 1 else f"{name}~{seen[name.lower()]}"] = (
            experiment
        )
    about = json.dumps([experiment.describe() for experiment in experiments.values()])
    out = settings.out or Path("runs", f"models-{digest(about.encode())[:8]}")
    distributed.lead(lambda: _check_out(out))
    folders = [experiment.run(out / name).folder for name, experiment in experiments.items()]
    return distributed.lead(lambda: write_report(folders, out))
