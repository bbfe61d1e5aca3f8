"""CSV files as spreadsheets save them, read a line at a time."""

import contextlib
import csv
import itertools
import math
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lipsense.errors import InputError, listing
from lipsense.files import open_text

ROW_NAMES = "(row)"  # the heading of a first column that has none, as pandas and R write it
Line = tuple[int, dict[str, str]]  # its number, and its cells by heading


def _rows(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    """Each line that has a cell, with its number and the separator."""
    with open_text(path) as file:
        ahead = list(itertools.islice(file, 50))
        first = next((text for text in ahead if text.strip(" \t\r\n")), "")
        mark = next((mark for mark in "\t;" if mark in re.sub(r'"[^"]*"', "", first)), ",")
        if stated := re.fullmatch(r'"?sep=(.)"?[\r\n]*', first):
            mark, ahead[ahead.index(first)] = stated[1], "\n"
        reader = csv.reader(itertools.chain(ahead, file), delimiter=mark, skipinitialspace=True)
        try:
            for row in reader:
                if any(cells := list(map(str.strip, row))):
                    yield reader.line_num, mark, cells
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from None


@dataclass(frozen=True)
class Sheet:
    """Cells are separated by tabs or semicolons if the first line has one, else by commas.
    Empty lines and columns are left out."""

    path: Path
    columns: list[str]  # with "" where there is no heading
    decimal_comma: bool

    @classmethod
    def read(cls, path: Path) -> "Sheet":
        with contextlib.closing(_rows(path)) as rows:  # type: ignore[type-var]
            if len(top := list(itertools.islice(rows, 2))) < 2:
                raise InputError(f"{path} needs a line of headings and at least one line under it")
            (_, mark, columns), (_, _, second) = top
            cells = (cell for _, _, row in itertools.chain(top[1:], rows) for cell in row)
            commas = mark == ";" and any(re.fullmatch(r"\W?\d*,\d+([eE].\d+)?", c) for c in cells)
        columns[0] = columns[0] or (ROW_NAMES if second[0] else "")
        named = list(filter(None, columns))
        if len(set(named)) < len(named):
            raise InputError(f"{path} has the column {max(named, key=named.count)!r} twice")
        return cls(path, columns, commas)

    @property
    def headings(self) -> list[str]:
        return list(filter(None, self.columns))

    def heading(self, name: str) -> str:
        """The column of this name, in any letter case."""
        if name in self.columns:
            return name
        alike = [h for h in self.headings if h.casefold() == name.strip().casefold()]
        if len(alike) != 1:
            raise InputError(f"{self.path} has no column {name!r}; it has {listing(self.headings)}")
        return alike[0]

    def lines(self) -> Iterator[Line]:
        width = len(self.columns)
        unnamed = [place for place, heading in enumerate(self.columns) if not heading]
        for number, _, row in itertools.islice(_rows(self.path), 1, None):
            row += [""] * (width - len(row))
            if any(row[width:]) or any(row[place] for place in unnamed):
                raise InputError(
                    f"{self.path}, line {number}: a cell has no heading; the first line must name "
                    "every column"
                )
            yield number, dict(zip(self.columns, row, strict=False))

    def numbers(
        self,
        lines: Sequence[Line],
        headings: Sequence[str],
        low: float = -math.inf,
        high: float = math.inf,
        advice: str = "",
    ) -> np.ndarray:
        """Float64 [lines, headings]. Between semicolons, the decimal mark may be a comma."""
        pick, shape = operator.itemgetter(*headings), (len(lines), len(headings))
        with contextlib.suppress(ValueError):  # the slow way below names the cell
            values = np.array([pick(line) for _, line in lines], float).reshape(shape)
            fit = np.isfinite(values) & (low <= values) & (values <= high)
            if fit.all() and not self.decimal_comma:
                return values
        cells = (self._number(line, h, low, high, advice) for line in lines for h in headings)
        return np.fromiter(cells, float).reshape(shape)

    def _number(self, line: Line, heading: str, low: float, high: float, advice: str) -> float:
        written = line[1][heading]
        cell = {"true": "1", "false": "0"}.get(written.lower(), written.replace("\u2212", "-"))
        if self.decimal_comma and "." in cell:
            cause = "which is ambiguous beside decimal commas"
        else:
            with contextlib.suppress(ValueError):
                value = float(cell.replace(",", ".") if self.decimal_comma else cell)
                if math.isfinite(value) and low <= value <= high:
                    return value
            span = f" from {low:g} to {high:g}" if math.isfinite(low) else ""
            cause = f"and not a plain number{span}{advice}"
        raise InputError(f"{self.path}, line {line[0]}: {heading} is {written[:40]!r}, {cause}")
