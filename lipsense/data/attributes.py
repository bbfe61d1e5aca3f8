"""Attribute labels for each sample. A value is 1 for true, -1 for false and 0 for unknown."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from lipsense.data.reading import Source
from lipsense.errors import InputError, listing
from lipsense.io import cells
from lipsense.io.spreadsheet import Sheet

MAX_ATTRIBUTES = 1000
_SIGNS = {"1": 1, "true": 1, "yes": 1, "0": -1, "false": -1, "no": -1}
_SEVERAL = re.compile(r"[;|]")


def check_names(names: Sequence[str], source: object) -> list[str]:
    if len(names) > MAX_ATTRIBUTES:
        raise InputError(f"{source} has over {MAX_ATTRIBUTES} attributes: {listing(names)}")
    if len(set(names)) < len(names) or not all(names):
        raise InputError(f"each attribute of {source} needs a name of its own: {listing(names)}")
    return list(names)


def _column(heading: str, texts: Sequence[str], source: object) -> dict[str, dict[str, int]]:
    """For each attribute in a column, the value that each known cell gives it."""
    known = {t: cells.plain_number(t) or cells.folded(t) for t in texts if not cells.is_missing(t)}
    if set(known.values()) <= _SIGNS.keys():
        return {heading: {text: _SIGNS[word] for text, word in known.items()}}
    if odd := [text for text, word in known.items() if cells.is_number(word) and "." in word]:
        raise InputError(
            f"{source}: the attribute {heading!r} is {odd[0]!r}, and must be TRUE, FALSE or a name"
        )
    parts = {t: set(filter(None, map(str.strip, _SEVERAL.split(w)))) for t, w in known.items()}
    values = check_names(sorted(set().union(*parts.values())), f"{source}, {heading!r}")
    return {
        f"{heading}({value})": {text: 1 if value in own else -1 for text, own in parts.items()}
        for value in values
    }


def from_cells(
    columns: Mapping[str, Sequence[str]], source: object
) -> tuple[list[str], np.ndarray]:
    """The names, and int8 [samples, attributes].

    A column of truth values is one attribute. Any other has an attribute such as `colour(red)` for
    each name in it, and a cell may hold several, as in `red; white`. A missing cell is unknown.
    """
    found = [
        (name, signs, texts)
        for heading, texts in columns.items()
        for name, signs in _column(heading, list(dict.fromkeys(texts)), source).items()
    ]
    names = check_names([name for name, *_ in found], source)
    values = [np.fromiter((signs.get(t, 0) for t in texts), np.int8) for _, signs, texts in found]
    return names, np.stack(values, 1)


def from_arrays(
    batches: Iterable[np.ndarray], shape: tuple[int, int], source: object
) -> np.ndarray:
    """Int8 of this shape, from rows of 1, 0 and NaN."""
    found = []
    for batch in batches:
        if batch.shape[1:] != shape[1:] or batch.dtype.kind not in "biuf":
            raise InputError(f"{source} needs a number a sample for its {shape[1]} attribute names")
        if not (np.isin(batch, (0, 1)) | np.isnan(batch)).all():
            raise InputError(f"the attributes of {source} must be 1, 0, or NaN for unknown")
        found.append((batch == 1).astype(np.int8) - (batch == 0))
    if (count := sum(map(len, found))) != shape[0]:
        raise InputError(f"{source} has {shape[0]} samples and {count} rows of attributes")
    return np.concatenate(found)


def _portable(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def attach_file(source: Source, given: Sequence[str], root: Path) -> None:
    """Labels a folder's images from a table whose first column has their paths within it."""
    if len(given) != 1 or not (path := Path(given[0])).is_file():
        raise InputError(f"for a folder of images, --attributes takes one table, not {given[0]!r}")
    sheet = Sheet.read(path, ("file", "image", "path", "id"))
    rows, (first, *headings) = sheet.rows(()), sheet.headings
    if not headings:
        raise InputError(f"{path} needs a column of files, and then one for each attribute")
    source.attributes, values = from_cells({h: rows.text(h) for h in headings}, path)
    places: dict[str, int] = {}
    for place, (name, line) in enumerate(zip(rows.text(first), rows.lines, strict=True)):
        if places.setdefault(_portable(name), place) != place:
            raise InputError(f"{path}, line {line}: {name!r} is there twice")
    values, used = np.pad(values, ((0, 1), (0, 0))), set()  # an unlisted image gets the last row
    for part in source.parts:
        assert part.samples.names is not None
        used.update(names := list(map(_portable, part.samples.names)))
        part.samples.attributes = values[[places.get(name, -1) for name in names]]
    for name in (name for name in places if name not in used and not (root / name).is_file()):
        raise InputError(f"{path}, line {rows.lines[places[name]]}: {root} has no file {name!r}")
