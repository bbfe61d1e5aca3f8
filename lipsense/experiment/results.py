"""The output folder: everything that a run writes, and reads back to resume."""

import importlib.metadata
import json
import platform
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lipsense.data import Dataset
from lipsense.devices import describe
from lipsense.errors import InputError
from lipsense.experiment import tables
from lipsense.experiment.evaluation import Outcome
from lipsense.experiment.settings import Options
from lipsense.experiment.tables import Row, Table
from lipsense.files import digest, write_atomically

FORMAT = 1
_FLAGS = ("clean", "attacked", "certified")
_PACKAGES = ("lipsense", "torch", "numba", "numpy")
_PLACES = ("out", "data_dir", "stages")  # where files lie does not change a result


def file_stem(*parts: object) -> str:
    return "_".join(re.sub(r"[^\w.-]", "-", str(part))[:80] for part in parts)


def new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs"))
    return Path("runs", folder.name)


def describe_run(
    settings: Options, data: Dataset, rules: str | None, device: torch.device
) -> dict[str, Any]:
    run = {
        "data": data.name,
        "settings": {k: v for k, v in asdict(settings).items() if k not in _PLACES},
        "inputs": {
            "release": importlib.metadata.version("lipsense"),
            "data content": data.digest,
            "rule text": rules and digest(rules.encode()),
            "checkpoint content": settings.checkpoint and digest(settings.checkpoint.read_bytes()),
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
        if changed := [key for key in ours if theirs.get(key) != ours[key]]:
            raise InputError(f"that run differs in its {', '.join(changed)}")
        return stored["rows"]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot resume {path}: {error}; choose another --out") from None


def write_index(path: Path, run: dict[str, Any], rows: list[Row]) -> None:
    index = {"format": FORMAT, "run": run, "rows": rows}
    write_atomically(path, (json.dumps(index, indent=1) + "\n").encode())


@dataclass(frozen=True)
class Layout:
    """The fields that name a row, and how rows become a table and plots, by file name."""

    keys: tuple[str, ...]
    table: Callable[[list[Row]], Table]
    plots: Callable[["Results"], dict[str, bytes]]


class Results:
    """`results.json` is written after the files that it names, so it never names a partial one."""

    def __init__(self, folder: Path | None, run: dict[str, Any], layout: Layout) -> None:
        self.folder, self.run, self.layout = folder or new_folder(), run, layout
        self.index = self.folder / "results.json"
        self.rows = resume(self.index, run)
        traces = [*self.folder.glob("model*.safetensors"), *self.folder.glob("table.*")]
        if traces and not self.index.exists():
            raise InputError(f"{folder} holds another run's files; choose another --out")
        (self.folder / "certificates").mkdir(parents=True, exist_ok=True)
        if not self.rows:
            write_index(self.index, run, [])

    def add(
        self, fields: Row, outcome: Outcome, index: Tensor, labels: Tensor, **extra: Tensor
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
        self._write(row["certificates"], tables.as_csv(list(columns), lines))
        self.rows.append(row)

    def samples(self, row: Row) -> np.ndarray:
        """The row's per-sample file, with columns by name."""
        return np.genfromtxt(self.folder / row["certificates"], delimiter=",", names=True, ndmin=1)

    def publish(self) -> None:
        """Write the tables, the plots and the index for the rows so far."""
        table = self.layout.table(self.rows)
        self._write("table.md", table.markdown())
        self._write("table.tex", table.latex())
        self._write("table.csv", tables.rows_as_csv(self.rows))
        for name, content in self.layout.plots(self).items():
            write_atomically(self.folder / name, content)
        write_index(self.index, self.run, self.rows)

    def summary(self) -> str:
        table = self.layout.table(self.rows).markdown()
        return f"\n{self.run['data']}\n\n{table}\nSaved in {self.folder}"

    def _write(self, name: str, text: str) -> None:
        write_atomically(self.folder / name, text.encode())
