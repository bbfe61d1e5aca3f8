"""The output folder: everything that a run writes, and reads back to resume."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lipsense import container, storage, team
from lipsense.experiment import tables
from lipsense.experiment.evaluation import Outcome
from lipsense.experiment.folder import INDEX, UNFINISHED, claim, write_index
from lipsense.experiment.tables import Row, Table
from lipsense.files import write_atomically
from lipsense.journal import Journal
from lipsense.model import Classifier

FLAGS = ("clean", "attacked", "certified")
_NUMBERS = ("index", "label", "prediction", "radius", *FLAGS)


def file_stem(*parts: object) -> str:
    return "_".join(re.sub(r"[^\w.+-]", "-", str(part))[:80] for part in parts)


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
        self.folder, self.rows = team.lead(lambda: claim(folder, run))
        self.journal = Journal(self.folder / UNFINISHED / "work")

    def __enter__(self) -> "Results":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self.finish()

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
        stored = team.lead(lambda: container.read(path, "lipsense", lambda *parts: parts))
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
            **{name: int(getattr(outcome, name).sum()) / len(labels) for name in FLAGS},
            "confidence": found.confidence,
            "certify_seconds": outcome.seconds,
            **fields,
        }
        stem = file_stem(*(row[key] for key in (*self.layout.keys, "seed")))
        row["certificates"] = f"certificates/{stem}.csv"
        columns = {"index": index, "label": labels, "prediction": found.prediction}
        columns |= {"radius": found.radius} | {n: getattr(outcome, n).int() for n in FLAGS} | extra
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
        team.lead(lambda: shutil.rmtree(self.folder / UNFINISHED, ignore_errors=True))
        return self

    def _publish(self) -> None:
        files = self.layout.table(self.rows).files("table", self.rows) | self.layout.plots(self)
        for name, content in files.items():
            write_atomically(self.folder / name, content)
        write_index(self.folder / INDEX, self.run, self.rows)
        for done in self.folder.glob(f"{UNFINISHED}/*"):
            done.unlink(missing_ok=True)

    def summary(self) -> str:
        table = self.layout.table(self.rows).markdown()
        return f"\n{self.run['data']}\n\n{table}\nSaved in {self.folder}"

    def _write(self, name: str, text: str) -> None:
        write_atomically(self.folder / name, text.encode())
