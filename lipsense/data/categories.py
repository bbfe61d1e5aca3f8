"""A table's columns of names: finding them, and turning their cells into features."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal

import numpy as np

from lipsense import distributed
from lipsense.errors import InputError, listing
from lipsense.io import cells
from lipsense.io.spreadsheet import Rows, Sheet

MAX_NAMES = 1000  # in one column
_FEW = 12  # names that may look like numbers, such as 1, 2 and 3+
_TRUTH_VALUES = {"no": 0.0, "false": 0.0, "yes": 1.0, "true": 1.0}
_QUANTITY = re.compile(r"[\W_]{0,3}\d|[A-Z]{3} \d")  # as in 12%, $1,200, EUR 5 or a date


def _key(text: str) -> str:
    """Equal for the spellings of one name. A single letter keeps its case, as a grade might."""
    text = unicodedata.normalize("NFKC", " ".join(text.split()))
    return cells.plain_number(text) or (text.casefold().rstrip(".") if len(text) > 1 else text)


def _is_word(text: str) -> bool:
    return not (cells.is_number(text) or cells.is_missing(text, among_numbers=True))


def _spellings(sheet: Sheet, headings: Sequence[str]) -> dict[str, Counter[str]]:
    """How often each column has each text. Counting stops once there are far too many."""
    counts: dict[str, Counter[str]] = {heading: Counter() for heading in headings}
    for rows in sheet.chunks(()) if headings else ():
        for heading, count in counts.items():
            if len(count) <= 4 * MAX_NAMES:
                count.update(itertools.filterfalse(cells.is_missing, rows.text(heading)))
    return counts


def _names(count: Counter[str]) -> list[str]:
    """Each name in its commonest spelling, in order."""
    found: dict[str, str] = {}
    for text in sorted(count, key=lambda text: (-count[text], text)):
        found.setdefault(_key(text), cells.plain_number(text) or " ".join(text.split()))
    by_value = all(map(cells.plain_number, found))
    return [found[key] for key in (sorted(found, key=Decimal) if by_value else sorted(found))]


def _holds_numbers(count: Counter[str]) -> bool:
    """Whether the column should be read as numbers, so that any word in it is a mistake."""
    words = [text for text in count if _is_word(text)]
    numbers = [text for text in count if cells.is_number(text)]
    if not words:
        return True
    if not numbers and 2 * sum(bool(_QUANTITY.match(text)) for text in words) <= len(words):
        return False
    is_rare = min(count[text] for text in words) < 2
    return is_rare or len(count) > _FEW or any(re.search("[.,]", text) for text in numbers)


def find(
    sheet: Sheet, headings: Sequence[str], stated: Sequence[str]
) -> tuple[dict[str, list[str]], list[str]]:
    """The names in each categorical column, and the columns to leave out: those that are empty, and
    those whose texts hardly repeat. A column of yes and no has no names, and is read as 1 and 0.

    The `stated` columns are categorical whatever they hold.
    """

    def may_hold_names(heading: str) -> bool:
        known = [text for text in sheet.preview(heading) if not cells.is_missing(text)]
        return heading in stated or not known or not all(map(cells.is_number, known))

    found: dict[str, list[str]] = {}
    unusable = []
    for heading, count in _spellings(sheet, list(filter(may_hold_names, headings))).items():
        names, keys = _names(count), set(map(_key, count))
        if len(names) > MAX_NAMES and heading in stated:
            raise InputError(f"{sheet.path}: {heading!r} has over {MAX_NAMES} categories")
        if keys & _TRUTH_VALUES.keys() and keys <= {*_TRUTH_VALUES, "0", "1"}:
            found[heading] = []
        elif names and heading not in stated and _holds_numbers(count):
            continue
        elif len(names) < 2:
            cause = f"is always {names[0]!r}" if names else "is empty"
            unusable.append((heading, cause))
        elif heading not in stated and len(names) > min(MAX_NAMES, max(_FEW, count.total() / 2)):
            unusable.append((heading, "has too many different texts to be a category"))
        else:
            found[heading] = names
    for heading, cause in unusable:
        distributed.say(f"leaving out the column {heading!r}, which {cause}")
    return found, [heading for heading, _ in unusable]


def one_hot(rows: Rows, heading: str, names: Sequence[str]) -> np.ndarray:
    """Float64 [rows, names], with NaN for a missing cell."""
    places, texts = {_key(name): place for place, name in enumerate(names)}, rows.text(heading)
    codes = {text: -1 if cells.is_missing(text) else places.get(_key(text)) for text in set(texts)}
    for text, line in zip(texts, rows.lines, strict=True) if None in codes.values() else ():
        if codes[text] is None:
            rows.refuse(
                line,
                f"{heading} is {text[:40]!r}, and the model knows only {listing(names)}; "
                "an empty cell stands for any of them",
            )
    values = np.vstack([np.eye(len(names)), np.full(len(names), np.nan)])
    return values[[-1 if (code := codes[text]) is None else code for text in texts]]


def encode(
    rows: Rows,
    headings: Sequence[str],
    categories: Mapping[str, Sequence[str]],
    gaps: bool,
    advice: str,
) -> np.ndarray:
    """Float64 [rows, features]. With `gaps`, a missing cell is NaN."""
    numeric = [heading for heading in headings if not categories.get(heading)]
    words = {heading: _TRUTH_VALUES for heading in numeric if heading in categories}
    values = rows.numbers(numeric, advice=advice, gaps=gaps, words=words)
    if len(numeric) == len(headings):
        return values
    columns = dict(zip(numeric, values.T[:, :, None], strict=True))
    return np.hstack(
        [columns[h] if h in columns else one_hot(rows, h, categories[h]) for h in headings]
    )
