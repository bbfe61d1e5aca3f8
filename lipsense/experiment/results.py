"""A run folder whose rows are accuracies, each with a file of per-sample certificates."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lipsense import distributed
from lipsense.experiment.evaluation import Outcome
from lipsense.experiment.folder import RunFolder
from lipsense.io import container
from lipsense.model import Classifier
from lipsense.reporting import tables
from lipsense.reporting.tables import FLAGS, Row, Table
from lipsense.storage import model_file

_NUMBERS = ("index", "label", "prediction", "radius", *FLAGS)


def file_stem(*parts: object) -> str:
    return "_".join(re.sub(r"[^\w.+-]", "-", str(part))[:80] for part in parts)


def read_samples(path: Path, *extra: str) -> np.ndarray:
    """A per-sample file as a structured array: the standard columns, then `extra`."""
    kinds = [(name, float) for name in (*_NUMBERS, *extra)]
    form = {"delimiter": ",", "quotechar": '"', "comments": None, "encoding": "utf-8"}
    return np.loadtxt(path, kinds, skiprows=1, usecols=range(len(kinds)), ndmin=1, **form)  # type: ignore[call-overload]


@dataclass(frozen=True)
class Report:
    """How to present rows: the fields that identify one, the table, and the plots by file name.

    `printed` is a shorter table for the terminal, if there is one. With an `overview`, that is the
    table that is printed and saved, and the other is saved as its details.
    """

    keys: tuple[str, ...]
    table: Callable[[list[Row]], Table]
    plots: Callable[["Results"], dict[str, bytes]]
    printed: Callable[[list[Row]], Table] | None = None
    overview: Callable[["Results"], list[Table]] | None = None


class Results(RunFolder):
    def __init__(self, folder: Path | None, run: dict[str, Any], report: Report) -> None:
        super().__init__(folder, run)
        self.report, self._published = report, False

    def model(self, stem: str, make: Callable[[], Classifier], device: torch.device) -> Classifier:
        """The stored model of this name, which `make` trains if there is none."""
        path = self.model_file(stem, make, model_file.save)
        stored = distributed.lead(lambda: container.read(path, "lipsense", lambda *parts: parts))
        return model_file.assemble(*stored).to(device)

    def add(
        self, fields: Row, outcome: Outcome, index: Tensor, labels: Tensor, **extra: Any
    ) -> None:
        """Adds a row, and writes its per-sample file, to which `extra` adds columns."""
        found = outcome.certificate
        row = {
            "backend": fields["backend"],
            "certifier": found.certifier,
            "reasoning": found.reasoning,
            "norm": found.norm,
            "eps": found.eps,
            "seed": fields["seed"],
            "samples": len(labels),
            "overlap": self.run["overlap"],
            **{name: int(getattr(outcome, name).sum()) / len(labels) for name in FLAGS},
            "confidence": found.confidence,
            "certify_seconds": outcome.seconds,
            **fields,
        }
        keys = [key for key in (*self.report.keys, "seed") if row[key] is not False]
        stem = file_stem(*(key if row[key] is True else row[key] for key in keys))
        row["certificates"] = f"certificates/{stem}.csv"
        columns = {"index": index, "label": labels, "prediction": found.prediction}
        columns |= {"radius": found.radius} | {n: getattr(outcome, n).int() for n in FLAGS} | extra
        lines = zip(*(column.tolist() for column in columns.values()), strict=True)
        content = tables.as_csv(list(columns), lines).encode()
        distributed.lead(lambda: self.write(row["certificates"], content))
        self.rows.append(row)

    def samples(self, row: Row, *extra: str) -> np.ndarray:
        return read_samples(self.folder / row["certificates"], *extra)

    def publish(self) -> None:
        """Write the tables, the plots and the index for the rows so far."""
        self.commit(lambda: self._tables() | self.report.plots(self))
        self._published = True

    def _tables(self) -> dict[str, bytes]:
        table = self.report.table(self.rows)
        files = table.files("table", self.rows)
        if overview := self.report.overview:
            files |= tables.joined([table], "details") | tables.joined(overview(self), "table")
        return files

    def finish(self) -> None:
        if not self._published:  # an earlier start made every row, but its tables may be gone
            self.publish()
        super().finish()

    def summary(self) -> str:
        if overview := self.report.overview:
            texts = "\n".join(table.markdown() for table in overview(self))
            return f"\n{texts}\nSaved in {self.folder}"
        table = (self.report.printed or self.report.table)(self.rows).markdown()
        return f"\n{self.run['data']}\n\n{table}\nSaved in {self.folder}"
