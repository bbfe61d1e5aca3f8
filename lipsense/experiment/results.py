"""The output folder: everything that a run writes, and reads back to resume."""

import contextlib
import importlib.metadata
import json
import platform
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lipsense import storage, team
from lipsense.data import Dataset
from lipsense.devices import describe
from lipsense.errors import InputError
from lipsense.experiment import tables
from lipsense.experiment.evaluation import Outcome
from lipsense.experiment.settings import Options
from lipsense.experiment.tables import Row, Table
from lipsense.files import digest, write_atomically
from lipsense.journal import Journal
from lipsense.model import Classifier

FORMAT = 1
_FLAGS = ("clean", "attacked", "certified")
_NUMBERS = ("index", "label", "prediction", "radius", *_FLAGS)
_INDEX, _UNFINISHED = "results.json", "unfinished"
_TRACES = (
    "model*.safetensors",
    "table.*",
    "classes.*",
    "certificates/*",
    _UNFINISHED,
    "*.p[nd][gf]",
)
_PACKAGES = ("lipsense", "torch", "numba", "numpy")
_PLACES = ("out", "data_dir", "stages")  # where files lie does not change a result


def file_stem(*parts: object) -> str:
    return "_".join(re.sub(r"[^\w.+-]", "-", str(part))[:80] for part in parts)


def new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs"))
    return Path("runs", folder.name)


def _checkpoint_digest(path: Path | None) -> str | None:
    return digest(path.read_bytes()) if path and path.is_file() else None


def describe_run(
    settings: Options, data: Dataset, rules: str | None, device: torch.device, **inputs: object
) -> dict[str, Any]:
    """`inputs` adds to what a run must share with the one that it resumes."""
    run = {
        "data": data.name,
        "classes": data.classes,
        "settings": {k: v for k, v in asdict(settings).items() if k not in _PLACES},
        "inputs": {
            "release": importlib.metadata.version("lipsense"),
            "data content": data.digest,
            "class names": data.classes,
            "rule text": rules and digest(rules.encode()),
            "checkpoint content": _checkpoint_digest(settings.checkpoint),
            **inputs,
        },
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in _PACKAGES},
        "hardware": describe(device),
    }
    return json.loads(json.dumps(run, default=str))


def resume(path: Path, run: dict[str, Any]) -> list[Row]:
    """The rows in the index at `path`, which must come from the same settings and inputs."""
    if not path.exists():
        return []
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise InputError(f"it has format {stored['format']}, not {FORMAT}")
        theirs, ours = ({**r["settings"], **r["inputs"]} for r in (stored["run"], run))
        if changed := [key for key in ours if theirs.get(key, ours[key] and None) != ours[key]]:
            raise InputError(f"that run differs in its {', '.join(changed)}")
        return stored["rows"]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot resume {path}: {error}; choose another --out") from None


def write_index(path: Path, run: dict[str, Any], rows: list[Row]) -> None:
    index = {"format": FORMAT, "run": run, "rows": rows}
    write_atomically(path, (json.dumps(index, indent=1) + "\n").encode())


def _stopped_run(run: dict[str, Any]) -> Path | None:
    """The latest unfinished folder in runs/ that has these settings and inputs."""
    for folder in sorted(
        (path.parent for path in Path().glob(f"runs/*/{_UNFINISHED}")), reverse=True
    ):
        with contextlib.suppress(InputError):
            if (folder / _INDEX).exists():
                resume(folder / _INDEX, run)
                return folder
    return None


def _claim(folder: Path | None, run: dict[str, Any]) -> tuple[Path, list[Row]]:
    """The folder, marked as unfinished, and the rows that it has."""
    folder = folder or _stopped_run(run) or new_folder()
    if (index := folder / _INDEX).exists():
        rows = resume(index, run)
        team.say(f"resuming in {folder}")
    elif any(next(folder.glob(pattern), None) for pattern in _TRACES):
        raise InputError(f"{folder} holds another run's files; choose another --out")
    else:
        folder.mkdir(parents=True, exist_ok=True)
        write_index(index, run, rows := [])
    for name in "certificates", _UNFINISHED:
        (folder / name).mkdir(exist_ok=True)
    return folder, rows


@dataclass(frozen=True)
class Layout:
    """The fields that name a row, and how rows become a table and plots, by file name."""

    keys: tuple[str, ...]
    table: Callable[[list[Row]], Table]
    plots: Callable[["Results"], dict[str, bytes]]


class Results:
    """`results.json` is written after the files that it names, so it never names a partial one.

    In a team every process holds the rows, and the leader writes.
    """

    def __init__(self, folder: Path | None, run: dict[str, Any], layout: Layout) -> None:
        self.run, self.layout = run, layout
        self.folder, self.rows = team.lead(lambda: _claim(folder, run))
        self.journal = Journal(self.folder / _UNFINISHED / "work")

    def has(self, **fields: object) -> bool:
        """Whether an earlier start made rows with these fields."""
        if found := any(fields.items() <= row.items() for row in self.rows):
            team.say(f"{self.folder} has {', '.join(map(str, fields.values()))} already")
        return found

    def model(self, stem: str, make: Callable[[], Classifier], device: torch.device) -> Classifier:
        """Made only if it is not stored yet. What is certified is always what was stored."""
        path = self.folder / f"{stem}.safetensors"
        if not team.lead(path.exists):
            made = make()
            team.lead(lambda: storage.save(made, path))
        stored = team.lead(lambda: storage.read(path, "lipsense", lambda *parts: parts))
        return storage.assemble(*stored).to(device)

    def add(
        self, fields: Row, outcome: Outcome, index: Tensor, labels: Tensor, **extra: Any
    ) -> None:
        """`extra` names further columns of the row's per-sample file."""
        found = outcome.certificate
        row = {
            "backend": fields["backend"],
            "certifier": found.certifier,
            "reasoning": found.reasoning,
            "norm": found.norm,
            "eps": found.eps,
            "seed": fields["seed"],
            "samples": len(labels),
            **{name: int(getattr(outcome, name).sum()) / len(labels) for name in _FLAGS},
            "confidence": found.confidence,
            "certify_seconds": outcome.seconds,
            **fields,
        }
        stem = file_stem(*(row[key] for key in (*self.layout.keys, "seed")))
        row["certificates"] = f"certificates/{stem}.csv"
        columns = {"index": index, "label": labels, "prediction": found.prediction}
        columns |= {"radius": found.radius} | {n: getattr(outcome, n).int() for n in _FLAGS} | extra
        lines = zip(*(column.tolist() for column in columns.values()), strict=True)
        team.lead(lambda: self._write(row["certificates"], tables.as_csv(list(columns), lines)))
        self.rows.append(row)

    def samples(self, row: Row) -> np.ndarray:
        """The numbers that every per-sample file starts with, by name."""
        path, kinds = self.folder / row["certificates"], [(name, float) for name in _NUMBERS]
        form = {"delimiter": ",", "quotechar": '"', "comments": None, "encoding": "utf-8"}
        return np.loadtxt(path, kinds, skiprows=1, usecols=range(len(kinds)), ndmin=1, **form)  # type: ignore[call-overload]

    def publish(self) -> None:
        """Write the tables, the plots and the index for the rows so far."""
        team.lead(self._publish)

    def finish(self) -> "Results":
        team.lead(lambda: shutil.rmtree(self.folder / _UNFINISHED, ignore_errors=True))
        return self

    def _publish(self) -> None:
        files = self.layout.table(self.rows).files("table", self.rows) | self.layout.plots(self)
        for name, content in files.items():
            write_atomically(self.folder / name, content)
        write_index(self.folder / _INDEX, self.run, self.rows)
        for done in self.folder.glob(f"{_UNFINISHED}/*"):
            done.unlink(missing_ok=True)

    def summary(self) -> str:
        table = self.layout.table(self.rows).markdown()
        return f"\n{self.run['data']}\n\n{table}\nSaved in {self.folder}"

    def _write(self, name: str, text: str) -> None:
        write_atomically(self.folder / name, text.encode())
