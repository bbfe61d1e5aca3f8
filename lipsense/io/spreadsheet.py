"""Reads tables as spreadsheets save them. pandas parses the rows, a chunk at a time."""

import contextlib
import csv
import math
import re
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from lipsense.errors import InputError, listing
from lipsense.io import workbooks
from lipsense.io.cells import (
    BOOLEANS,
    ambiguity,
    decimal_mark,
    folded,
    is_missing,
    is_number,
    parse,
)
from lipsense.io.files import open_text

ROW_NAMES = workbooks.ROW_NAMES
_SEPARATORS = "\t;,|"  # in order of preference
_PREVIEW_LINES = 60
_CHUNK_ROWS, _CHUNK_CELLS = 1 << 14, 1 << 21
_NO_HEADING = "a cell has no heading; the line of headings must name every column"
_TOO_SHORT = "the line has too few cells; a missing one still needs its separator"
_OPEN_QUOTE = 'a quote (") opens a cell here, and is not closed in it'
_Record = tuple[int, list[str]]  # the last line that it takes, and its cells


def _records(lines: Iterable[str], separator: str) -> list[_Record]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error:  # a cell past the module's size limit, as a wrong separator gives
        return []
    return [(line, cells) for line, cells in rows if any(cells)]


def _separator(lines: list[str]) -> str:
    """The one that splits off a number in most rows, then the one with most rows of one width."""

    def score(separator: str) -> tuple[int, int]:
        rows = [cells for _, cells in _records(lines, separator) if len(cells) > 1]
        widths = Counter(map(len, rows))
        return sum(any(map(is_number, cells)) for cells in rows), max(widths.values(), default=0)

    text = "".join(lines)
    return max((mark for mark in _SEPARATORS if mark in text), key=score, default=",")


def _is_sample(rows: list[list[str]], expected: Collection[str]) -> bool:
    """Whether the first row reads like those below it. Headings may be numbers too, if one of them
    is text above numbers, or is an expected name that its column does not repeat."""
    first, names = rows[0], {name.casefold() for name in expected}
    numbers = [cell for cell in first if is_number(cell)]
    counting = numbers == [str(n) for n in range(len(numbers))]
    if not numbers or set(numbers) <= names:
        return False
    for place, cell in enumerate(first):
        below = [row[place] for row in rows[1:] if place < len(row) and row[place]]
        if is_number(cell):
            is_heading = counting and cell in names  # pandas heads unnamed columns 0, 1, 2
        else:
            named = cell.casefold() in names and cell not in below
            is_heading = not is_missing(cell) and (named or all(map(is_number, below or [""])))
        if is_heading:
            return False
    return True


def _heading_row(path: Path, records: list[_Record], expected: Collection[str]) -> int:
    """The first row that is as full as the table's usual row. Those above it are titles."""
    rows = [cells for _, cells in records]
    filled = [sum(map(bool, cells)) for cells in rows]
    usual = max(sorted(set(filled)), key=lambda count: count * filled.count(count))
    full = next(n for n, cells in enumerate(rows) if filled[n] + (not cells[0]) >= usual)
    for row in full, max(range(full), key=filled.__getitem__, default=full):
        if not _is_sample(rows[row:], expected):
            return row
    raise InputError(
        f"{path}, line {records[full][0]}: this looks like a sample; add a line of headings "
        "that names each column, with names that are not all numbers"
    )


class _Text:
    """A table's text, which can be read several times. Excel and Parquet are converted once."""

    def __init__(self, path: Path) -> None:
        self.path, self.converted = path, None
        if path.suffix.lower() in workbooks.READERS:
            self.converted = workbooks.as_csv(path)
            weakref.finalize(self, self.converted.close)

    def open(self) -> contextlib.AbstractContextManager[IO[str]]:
        if self.converted is None:
            return open_text(self.path)
        self.converted.seek(0)
        return contextlib.nullcontext(self.converted)


def _refuse(path: Path, errors: dict[int, str] | None, line: int, cause: str) -> None:
    if errors is None:
        raise InputError(f"{path}, line {line}: {cause}")
    errors.setdefault(line, f"{path}, line {line}: {cause}")


@dataclass(frozen=True)
class Rows:
    """Some rows of a table: a column for each heading, indexed by line, with NaN where empty."""

    path: Path
    cells: pd.DataFrame
    decimal: str | None  # the decimal mark, if the file shows one
    errors: dict[int, str] | None = None  # as in `Sheet`

    def refuse(self, line: int, cause: str) -> None:
        _refuse(self.path, self.errors, line, cause)

    @property
    def lines(self) -> list[int]:
        return self.cells.index.tolist()

    def where(self, keep: Sequence[bool]) -> "Rows":
        return replace(self, cells=self.cells[np.array(keep, bool)])

    def text(self, heading: str) -> list[str]:
        codes, values = pd.factorize(self.cells[heading].to_numpy())  # an empty cell's code is -1
        return np.array([*(str(v).replace("\0", "").strip() for v in values), ""], object)[
            codes
        ].tolist()

    def numbers(
        self,
        headings: Sequence[str],
        low: float = -math.inf,
        high: float = math.inf,
        advice: str = "",
        booleans: tuple[float, float] = (0.0, 1.0),
        gaps: bool = False,
        words: Mapping[str, Mapping[str, float]] | None = None,
    ) -> np.ndarray:
        """Float64 [rows, headings], finite and in range. FALSE and TRUE give `booleans`.

        With `gaps`, a missing cell is NaN. `words` has the values of other texts, by heading.
        """
        span = f" from {low:g} to {high:g}" if math.isfinite(low) else ""

        def number(cell: Any, line: int, heading: str) -> float:
            text = "" if pd.isna(cell) else str(cell).strip()
            if text.lower() in BOOLEANS:
                return booleans[text.lower() == "true"]
            value = cell if isinstance(cell, float) else parse(text, self.decimal)
            if math.isfinite(value) and low <= value <= high:
                return value
            if gaps and is_missing(text, among_numbers=True):
                return math.nan
            if text.lower() in (named := (words or {}).get(heading, {})):
                return named[text.lower()]
            cause = f"and not a plain number{span}{advice}"
            if math.isnan(value) and is_number(text):
                cause = f"and not a plain number: {ambiguity(self.decimal)}"
            self.refuse(line, f"{heading} is {text[:40]!r}, {cause}")
            return math.nan

        def fit(values: np.ndarray) -> bool:
            values = values[~np.isnan(values)] if gaps else values
            ends = (values.min(), values.max()) if values.size else ()
            return all(math.isfinite(end) and low <= end <= high for end in ends)

        def convert(heading: str) -> Any:
            column = self.cells[heading].to_numpy()
            if column.dtype.kind == "b":
                return np.take(booleans, column)
            if column.dtype.kind in "fiu" and fit(column):
                return column
            return [number(*pair, heading) for pair in zip(column, self.lines, strict=True)]

        cells = self.cells[list(headings)]
        if all(t.kind in "fiu" for t in cells.dtypes) and fit(values := cells.to_numpy(float)):
            return values
        return np.array(list(map(convert, headings)), float).T


@dataclass(frozen=True)
class Sheet:
    """A table file's layout, found from its first lines."""

    path: Path
    separator: str
    columns: list[str]  # with "" where there is no heading
    heading_line: int
    top: list[list[str]]  # the first rows under the headings
    text: _Text
    errors: dict[int, str] | None = (
        None  # if given, a bad row is noted here by line, and not raised
    )

    @classmethod
    def read(cls, path: Path, expected: Collection[str] = ()) -> "Sheet":
        """`expected` names some likely headings, which tells numeric headings from a sample."""
        with (source := _Text(path)).open() as file:
            lines = list(islice(file, _PREVIEW_LINES))
        if source.converted:
            separator = ","
        elif lines and (stated := re.fullmatch(r'"?sep=([^"\w\s]|\t)"?\s*', lines[0])):
            separator, lines[0] = stated[1], "\n"
        else:
            separator = _separator(lines)
        records = _records(lines, separator)
        row = _heading_row(path, records, expected) if records else 0
        if len(records) < row + 2:
            raise InputError(
                _parse_fault(source, separator)
                or f"{path} needs a line of headings and at least one line under it"
            )
        (line, columns), *below = records[row:]
        empty = [text.count(separator) + 1 for text in lines if not text.strip(f"{separator} \n")]
        width = max([*empty, *(len(cells) for _, cells in records[row:])])
        top = [cells + [""] * (width - len(cells)) for _, cells in below]
        columns = columns + [""] * (width - len(columns))
        columns[0] = columns[0] or (ROW_NAMES if top[0][0] else "")
        name, count = Counter(filter(None, columns)).most_common(1)[0]
        if count > 1:
            raise InputError(f"{path}, line {line}: the column {name!r} is there twice")
        return cls(path, separator, columns, line, top, source)

    def tolerant(self) -> "Sheet":
        """A sheet that reads on past bad rows, and notes them in `errors`."""
        width = max((len(cells) for _, cells in self._split_lines()), default=0)
        return replace(self, columns=self.columns + [""] * (width - len(self.columns)), errors={})

    def check_lengths(self, needed: Sequence[str]) -> None:
        """Refuses a line that ends before these columns do. It may have lost any of its cells, and
        pandas would take the last ones for empty."""
        last = max(self._places[heading] for heading in needed)
        for line, cells in () if self.text.converted else self._split_lines():
            if len(cells) <= last and any(map(str.strip, cells)):
                _refuse(self.path, self.errors, line, _TOO_SHORT)

    def _split_lines(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line, and its cells."""
        with self.text.open() as file:
            lines, line = islice(file, self.heading_line, None), self.heading_line + 1
            reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
            try:
                for cells in reader:
                    yield line, cells
                    line = self.heading_line + reader.line_num + 1
            except csv.Error:  # a cell past the module's size limit
                raise InputError(f"{self.path}, line {line}: {_OPEN_QUOTE}") from None

    @property
    def headings(self) -> list[str]:
        return list(filter(None, self.columns))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {heading: place for place, heading in enumerate(self.columns) if heading}

    def heading(self, name: str) -> str:
        """The column of this name, in any letter case."""
        if name in self._places:
            return name
        alike = [heading for heading in self.headings if folded(heading) == folded(name)]
        if len(alike) != 1:
            raise InputError(f"{self.path} has no column {name!r}; it has {listing(self.headings)}")
        return alike[0]

    def preview(self, heading: str) -> list[str]:
        """The column's first cells, without the empty ones."""
        return [cell for row in self.top if (cell := row[self._places[heading]])]

    def chunks(self, numeric: Sequence[str]) -> Iterator[Rows]:
        """Every row that has a cell. Columns that are not `numeric` stay text."""
        decimal = self._decimal_mark(numeric)
        for cells in self._frames(numeric, decimal):
            yield Rows(self.path, cells, decimal, self.errors)

    def rows(self, numeric: Sequence[str]) -> Rows:
        """All of `chunks` at once."""
        chunks = list(self.chunks(numeric))
        frames = [chunk.cells.astype(object) if chunks[1:] else chunk.cells for chunk in chunks]
        return replace(chunks[0], cells=pd.concat(frames))

    def _decimal_mark(self, numeric: Sequence[str]) -> str | None:
        """The mark of the first number that can be read only one way: 0.5, but not 1.200."""
        if mark := decimal_mark(cell for heading in numeric for cell in self.preview(heading)):
            return mark
        if self.separator == ",":
            return "."
        columns = (cells[h].to_numpy() for cells in self._frames(numeric, None) for h in numeric)
        texts = (column for column in columns if column.dtype == object)
        return decimal_mark(cell for column in texts for cell in column if isinstance(cell, str))

    def _frames(self, numeric: Sequence[str], decimal: str | None) -> Iterator[pd.DataFrame]:
        # One spare column, since pandas cuts a chunk's first row to size without a word.
        places = range(len(self.columns) + 1)
        named, line = list(self._places.values()), self.heading_line + 1
        with self.text.open() as file:
            for _ in range(self.heading_line):
                file.readline()
            try:
                for frame in pd.read_csv(
                    file,
                    sep=self.separator,
                    decimal=decimal or "\x7f",  # with no mark, any fraction stays text
                    names=places,
                    dtype={self._places[h]: object for h in self._places.keys() - set(numeric)},
                    na_values=[""],
                    keep_default_na=False,
                    skipinitialspace=True,
                    skip_blank_lines=False,
                    low_memory=False,
                    chunksize=min(_CHUNK_ROWS, max(64, _CHUNK_CELLS // len(places))),
                ):
                    if not isinstance(frame.index, pd.RangeIndex):  # the first row was too long
                        raise pd.errors.ParserError
                    line = self._index_by_line(frame, line)
                    if len(frame := self._filled_rows(frame)):
                        yield frame[named].set_axis(self.headings, axis=1)
            except pd.errors.ParserError as error:
                fault = _parse_fault(self.text, self.separator, self.heading_line, len(places))
                raise InputError(fault or f"cannot read {self.path}: {error}".strip()) from None

    def _index_by_line(self, frame: pd.DataFrame, first: int) -> int:
        """Indexes rows by the line that they start on, and returns the line after the last.

        Two stray quotes make one valid cell of all the rows between them, so a cell with line
        breaks is refused if its lines have the separators of rows."""
        heights, last = np.ones(len(frame), int), max(self._places.values())
        for place in _text_columns(frame):
            cells = frame[place].to_numpy(object)
            if "\n" not in "".join(map(str, set(cells))):
                continue
            for row, cell in enumerate(cells):
                if len(counts := [t.count(self.separator) for t in str(cell).split("\n")]) > 1:
                    ends = counts[0] >= last - place and counts[-1] >= place
                    if ends or any(count >= last for count in counts[1:-1]):
                        line = first + heights[:row].sum()
                        raise InputError(f"{self.path}, line {line}: {_OPEN_QUOTE}")
                    heights[row] += len(counts) - 1
        frame.index = first + heights.cumsum() - heights
        return first + int(heights.sum())

    def _filled_rows(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Leaves out the empty rows, and refuses a cell that has no heading."""
        unnamed = [place for place, heading in enumerate([*self.columns, ""]) if not heading]
        floats = [place for place, dtype in enumerate(frame.dtypes) if dtype.kind == "f"]
        if floats and not frame[floats[0]].hasnans and not any(frame[p].count() for p in unnamed):
            return frame  # the usual case, found without a look at every cell
        filled = frame.notna().to_numpy(copy=True)
        suspects = np.flatnonzero((filled.sum(1) == 1) | filled[:, unnamed].any(1))
        for place in _text_columns(frame):  # a line may hold only tabs or no-break spaces
            cells = frame[place].to_numpy(object)[suspects]
            filled[suspects, place] &= np.array([bool(str(cell).strip()) for cell in cells], bool)
        for line in frame.index[filled[:, unnamed].any(1)]:
            _refuse(self.path, self.errors, line, _NO_HEADING)
        keep = filled.any(1)
        return frame if keep.all() else frame[keep]


def _text_columns(frame: pd.DataFrame) -> list[int]:
    return [place for place, dtype in enumerate(frame.dtypes) if dtype.kind == "O"]


def _parse_fault(text: _Text, separator: str, skip: int = 0, width: float = math.inf) -> str | None:
    """A message for the first row that cannot be parsed. pandas counts rows, and not lines."""
    with text.open() as file:
        lines, line, path = islice(file, skip, None), skip + 1, text.path
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                if len(cells) > width:
                    return f"{path}, line {line}: {_NO_HEADING}"
                line = skip + reader.line_num + 1
        except csv.Error:
            return f"{path}, line {line}: {_OPEN_QUOTE}"
    return None
