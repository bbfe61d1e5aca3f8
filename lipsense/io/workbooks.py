"""Excel and Parquet files as CSV text, so that one reader gives every format the same meaning."""

import csv
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from lipsense import distributed
from lipsense.errors import InputError

ROW_NAMES = "(row)"  # the heading of a first column that has none, as pandas and R write it
_IN_MEMORY = 1 << 24  # bytes
_BATCH_CELLS = 1 << 18


def _is_table(rows: Iterable[Sequence[Any]]) -> bool:
    """Notes and title pages seldom have two rows of several cells."""
    wide = (row for row in rows if sum(cell is not None for cell in row) > 1)
    return len(list(itertools.islice(wide, 2))) == 2


def _excel_rows(path: Path) -> Iterator[Sequence[Any]]:
    """The first visible sheet that holds a table. A formula gives its stored result."""
    import openpyxl

    with path.open("rb") as file:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in sheets:
            sheet.reset_dimensions()  # some programs state them wrongly, which would lose rows
        tables = [sheet for sheet in sheets if _is_table(sheet.values)] or sheets[:1]
        if tables[1:]:
            distributed.say(f"{path} has several tables; reading the sheet {tables[0].title!r}")
        yield from tables[0].values


def _parquet_rows(path: Path) -> Iterator[Sequence[Any]]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        names = file.schema_arrow.names
        yield [ROW_NAMES if name == "__index_level_0__" else name for name in names]
        for batch in file.iter_batches(max(1, _BATCH_CELLS // len(names))):
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


READERS = {".xlsx": _excel_rows, ".xlsm": _excel_rows, ".parquet": _parquet_rows}


def _texts(row: Iterable[Any]) -> list[str]:
    """Floats keep every digit. A row stays on one line, so that lines count as rows do."""
    texts = ["" if cell is None else " ".join(str(cell).splitlines()) for cell in row]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def as_csv(path: Path) -> IO[str]:
    """A temporary file with the rows of a file whose suffix is in `READERS`."""
    text = tempfile.SpooledTemporaryFile(_IN_MEMORY, "w+", encoding="utf-8")  # noqa: SIM115
    rows = map(_texts, READERS[path.suffix.lower()](path))
    try:
        csv.writer(text, lineterminator="\n").writerows(rows)
    except Exception as error:  # on a damaged file, these libraries raise errors of many kinds
        text.close()
        if isinstance(error, ImportError | MemoryError) or getattr(error, "errno", None):
            raise
        raise InputError(f"cannot read {path}: {' '.join(str(error).split())[:200]}") from None
    return text
