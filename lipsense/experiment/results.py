"""The output folder: everything that a run writes, and reads back to resume."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lipsense.errors import InputError
from lipsense.experiment import tables
from lipsense.experiment.evaluation import Outcome
from lipsense.experiment.plots import radius_plots
from lipsense.experiment.tables import Row
from lipsense.files import write_atomically

FORMAT = 1
_COLUMNS = ("index", "label", "prediction", "radius", "clean", "attacked", "certified")


def file_stem(*parts: object) -> str:
    return "_".join(re.sub(r"[^\w.-]", "-", str(part))[:80] for part in parts)


class Results:
    """`results.json` is written after the files that it names, so it never names a partial one."""

    def __init__(self, folder: Path, run: dict[str, Any]) -> None:
        self.folder, self.run = folder, json.loads(json.dumps(run, default=str))
        self.rows: list[Row] = []
        path = folder / "results.json"
        if path.exists():
            self.rows = self._earlier_rows(path)
        elif any(folder.glob("model*.safetensors")) or any(folder.glob("table.*")):
            raise InputError(f"{folder} holds another run's files; choose another --out")
        (folder / "certificates").mkdir(parents=True, exist_ok=True)
        if not self.rows:
            self._write_index()

    def add(self, fields: Row, outcome: Outcome, index: Tensor, labels: Tensor) -> None:
        found = outcome.certificate
        row = {
            "backend": fields["backend"],
            "certifier": found.certifier,
            "reasoning": found.reasoning,
            "norm": found.norm,
            "eps": found.eps,
            "seed": fields["seed"],
            "samples": len(labels),
            **{name: int(getattr(outcome, name).sum()) / len(labels) for name in _COLUMNS[4:]},
            "confidence": found.confidence,
            "certify_seconds": outcome.seconds,
            **fields,
        }
        stem = file_stem(*(row[key] for key in (*tables.KEYS, "seed")))
        row["certificates"] = f"certificates/{stem}.csv"
        flags = (getattr(outcome, name).int() for name in _COLUMNS[4:])
        columns = (c.tolist() for c in (index, labels, found.prediction, found.radius, *flags))
        self._write(row["certificates"], tables.as_csv(_COLUMNS, zip(*columns, strict=True)))
        self.rows.append(row)

    def publish(self) -> None:
        """Write the index, the tables and the plots for the rows so far."""
        self._write("table.md", tables.markdown(self.rows))
        self._write("table.tex", tables.latex(self.rows))
        self._write(
            "table.csv", tables.as_csv(list(self.rows[0]), (list(r.values()) for r in self.rows))
        )
        for suffix, content in radius_plots(self.rows, self._radii, self.run["data"]).items():
            write_atomically(self.folder / f"certified_accuracy.{suffix}", content)
        self._write_index()

    def _radii(self, row: Row) -> np.ndarray:
        table = np.loadtxt(self.folder / row["certificates"], delimiter=",", skiprows=1, ndmin=2)
        return table[:, _COLUMNS.index("radius")] * table[:, _COLUMNS.index("clean")]

    def _earlier_rows(self, path: Path) -> list[Row]:
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != FORMAT:
                raise InputError(f"it has format {stored['format']}, not {FORMAT}")
            theirs, ours = ({**r["settings"], **r["inputs"]} for r in (stored["run"], self.run))
            if changed := [key for key in ours if theirs.get(key) != ours[key]]:
                raise InputError(f"that run differs in its {', '.join(changed)}")
            return stored["rows"]
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"cannot resume {path}: {error}; choose another --out") from None

    def _write_index(self) -> None:
        index = {"format": FORMAT, "run": self.run, "rows": self.rows}
        self._write("results.json", json.dumps(index, indent=1) + "\n")

    def _write(self, name: str, text: str) -> None:
        write_atomically(self.folder / name, text.encode())
