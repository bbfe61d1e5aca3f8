"""CSV files as spreadsheets save them."""

import csv
import io
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lipsense.errors import InputError
from lipsense.files import read_text


@dataclass
class Sheet:
    """Cells by heading, for each line number. Empty lines and columns are left out."""

    path: Path
    headings: list[str]
    lines: dict[int, dict[str, str]]
    decimal_comma: bool

    @classmethod
    def read(cls, path: Path, spell: Callable[[str], str] = str) -> "Sheet":
        """Cells are separated by tabs or semicolons if the first line has one, else by commas."""
        text = read_text(path)
        first = re.sub(r'"[^"]*"', "", text.lstrip("\n ").partition("\n")[0])
        mark = next((mark for mark in "\t;" if mark in first), ",")
        reader = csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True)
        try:
            numbered = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from None
        rows = {number: row for number, row in numbered if any(row)}
        if len(rows) < 2:
            raise InputError(f"{path} needs a line of headings and at least one line under it")
        headings = [spell(cell) for cell in rows.pop(min(rows))]
        named = list(filter(None, headings))
        if len(set(named)) < len(named):
            raise InputError(f"{path} has the column {max(named, key=named.count)!r} twice")
        lines = {}
        for number, row in rows.items():
            if any(cell and not any(headings[i : i + 1]) for i, cell in enumerate(row)):
                raise InputError(
                    f"{path}, line {number}: a cell has no heading; the first line must name "
                    "every column"
                )
            lines[number] = dict.fromkeys(named, "") | dict(zip(headings, row, strict=False))
        cells = (cell for row in rows.values() for cell in row)
        commas = mark == ";" and any(re.fullmatch(r"\W?\d*,\d+([eE].\d+)?", c) for c in cells)
        return cls(path, named, lines, commas)

    def numbers(self, heading: str, low: float = -math.inf, high: float = math.inf) -> list[float]:
        """Between semicolons, the decimal mark may be a comma."""
        found = []
        for number, line in self.lines.items():
            cell = line[heading].replace("\u2212", "-")
            where = f"{self.path}, line {number}: {heading} is {line[heading][:40]!r}"
            if self.decimal_comma and "." in cell:
                raise InputError(f"{where}, which is ambiguous beside decimal commas")
            try:
                value = float(cell.replace(",", ".") if self.decimal_comma else cell)
            except ValueError:
                value = math.nan
            if not (math.isfinite(value) and low <= value <= high):
                span = f" from {low:g} to {high:g}" if math.isfinite(low) else ""
                raise InputError(f"{where}, and not a plain number{span}")
            found.append(value)
        return found
