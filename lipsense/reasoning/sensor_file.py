"""Reads the table of sensor readings that `lipsense reason --sensors` takes."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.io.cells import refuse_totals
from lipsense.io.spreadsheet import ROW_NAMES, Rows, Sheet
from lipsense.reasoning.knowledge_base import MAX_LOGIT
from lipsense.reasoning.syntax import atom_name, split_atom

_HEADING = re.compile(r"(?is)(.+?)(?:[. ]+(logit|probability))?(?:[. ]+(lower|upper))?")


@dataclass
class _Sensor:
    """One atom's columns. A scale that one of their headings states holds for all."""

    atom: str
    scale: str = ""  # "logit" or "probability"
    headings: dict[str, str] = field(default_factory=dict)  # by "", "lower" and "upper"

    def read(self, rows: Rows) -> Tensor:
        """[3, samples]: the value and the ends of its interval. A certain logit is infinite."""
        atom, headings, path = self.atom, self.headings, rows.path
        if ("lower" in headings) != ("upper" in headings):
            raise InputError(f"{path} needs both {atom}.lower and {atom}.upper")
        names = list(headings.values())
        if self.scale == "probability":
            table = rows.numbers(names, 0, 1)
        else:
            table = rows.numbers(names, -MAX_LOGIT, MAX_LOGIT, booleans=(-math.inf, math.inf))
        columns = dict(zip(headings, torch.tensor(table.T), strict=True))
        lower, upper = (columns[end if end in columns else ""] for end in ("lower", "upper"))
        middle = columns.get("", ((lower + upper) / 2).where(lower != -upper, 0))
        if len(wrong := ((lower > middle) | (middle > upper)).nonzero()):
            order = f"lower <= {self.scale or 'logit'} <= upper"
            raise InputError(f"{path}, line {rows.lines[int(wrong[0])]}: {atom} needs {order}")
        return torch.stack([middle, lower, upper])

    def as_logits(self, values: Tensor, path: Path) -> Tensor:
        numbers = values[values.isfinite()]
        if not self.scale and len(numbers) and bool(((numbers >= 0) & (numbers <= 1)).all()):
            end = "" if "" in self.headings else ".lower"
            raise InputError(
                f"{path}: {self.atom} is always from 0 to 1, as a probability or a logit may be; "
                f"name its column {self.atom}.probability{end} or {self.atom}.logit{end}"
            )
        return values.log() - (-values).log1p() if self.scale == "probability" else values


def _sensors(path: Path, headings: list[str]) -> list[_Sensor]:
    found: dict[str, _Sensor] = {}
    for heading in headings:
        text, scale, end = _HEADING.fullmatch(heading).groups("")  # type: ignore[union-attr]
        try:
            atom = atom_name(*split_atom(text))
        except InputError as error:
            raise InputError(f"{path}: the heading {error}; quote one with a comma") from None
        sensor = found.setdefault(atom, _Sensor(atom))
        if end.lower() in sensor.headings:
            raise InputError(f"{path} has the column {heading} twice")
        if scale and sensor.scale not in ("", scale.lower()):
            raise InputError(f"{path} gives {atom} both as a logit and as a probability")
        sensor.headings[end.lower()], sensor.scale = heading, scale.lower() or sensor.scale
    if not found:
        raise InputError(f"{path} has no column of logits")
    return list(found.values())


@dataclass(frozen=True)
class Readings:
    """Logits and their intervals, each [samples, sensors]. Certainty is an infinite logit."""

    samples: list[str]
    lines: list[int]
    sensors: list[str]
    logits: Tensor
    lower: Tensor
    upper: Tensor
    has_intervals: bool  # anywhere in the file

    @classmethod
    def none(cls) -> "Readings":
        """One sample with no sensors."""
        empty = torch.zeros(1, 0, dtype=torch.float64)
        return cls([""], [0], [], empty, empty, empty, False)

    @classmethod
    def read(cls, path: Path) -> "Readings":
        sheet = Sheet.read(path)
        naming = [heading for heading in sheet.headings if heading.lower() in ("id", ROW_NAMES)]
        headings = [heading for heading in sheet.headings if heading not in naming]
        sensors, rows = _sensors(path, headings), sheet.rows(headings)
        samples = rows.text(naming[-1]) if naming else list(map(str, range(len(rows.lines))))
        refuse_totals(samples, f"{path}, line {rows.lines[-1]}")
        values = [(sensor, sensor.read(rows)) for sensor in sensors]
        logits, lower, upper = torch.stack([sensor.as_logits(v, path) for sensor, v in values], 2)
        atoms = [sensor.atom for sensor in sensors]
        return cls(samples, rows.lines, atoms, logits, lower, upper, bool((lower < upper).any()))

    @property
    def certain(self) -> Tensor:
        """1 where an atom is certainly true, -1 where it is certainly false, and 0 elsewhere."""
        return (self.lower == math.inf).int() - (self.upper == -math.inf).int()

    def by_evidence(self) -> Iterator["Readings"]:
        """Groups of the samples that are certain of the same things."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for row, signs in enumerate(self.certain.tolist()):
            groups.setdefault(tuple(signs), []).append(row)
        for rows in groups.values():
            yield replace(
                self,
                samples=[self.samples[row] for row in rows],
                lines=[self.lines[row] for row in rows],
                logits=self.logits[rows],
                lower=self.lower[rows],
                upper=self.upper[rows],
            )
