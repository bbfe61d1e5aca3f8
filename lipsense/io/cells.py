"""What the text of one table cell means: a number, a truth value, or a missing value."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal

from lipsense.errors import InputError

BOOLEANS = ("false", "true")
_NUMBER = re.compile(r"[-+\u2212]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+\u2212]?\d{1,3})?")
_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")
_MISSING = re.compile(r"|NA|na|\?|(?i:n/a|n\.a\.|<na>|-?nan|null|\\n|#n/a|#[a-z/0]+[!?])")
_NO_NUMBER = ("none", "missing", "-", "--", ".", "\u2013", "\u2014")  # also plausible class names
_TOTALS = re.compile(r"(?i)((grand )?totals?|sum|average|mean):?")
_LONGEST = 1100  # characters: enough for any float64, written out in full


def folded(text: str) -> str:
    """For comparing names without regard to letter case, Unicode form or outer spaces."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def _is_numeral(text: str) -> bool:
    return len(text) <= _LONGEST and bool(_NUMBER.fullmatch(text))


def _with_point(numeral: str) -> str:
    return numeral.replace(",", ".").replace("\u2212", "-")


def is_number(text: str) -> bool:
    """With either decimal mark. TRUE and FALSE count."""
    return _is_numeral(text) or text.lower() in BOOLEANS


def is_missing(text: str, among_numbers: bool = False) -> bool:
    return bool(_MISSING.fullmatch(text)) or (among_numbers and text.lower() in _NO_NUMBER)


def may_group_thousands(text: str) -> bool:
    """True of 1.200 and 1,200, which are 1.2 or 1200."""
    return bool(_THOUSANDS.fullmatch(text))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The point or comma of the first number in which it cannot group thousands."""
    for cell in map(str.strip, cells):
        if (
            (mark := re.search("[.,]", cell))
            and _is_numeral(cell)
            and not may_group_thousands(cell)
        ):
            return mark[0]
    return None


def ambiguity(decimal: str | None) -> str:
    """The message for a number with a mark that is not known to be the file's decimal mark."""
    cause = f"the file's decimal mark is {decimal!r}" if decimal else "it may group thousands"
    return f"its mark is ambiguous, as {cause}; write 1200 or 1{decimal or '.'}2 for such a number"


def parse(text: str, decimal: str | None) -> float:
    """Correctly rounded. NaN if it is no number, or has another mark than `decimal`."""
    if not _is_numeral(text) or any(mark in text for mark in ".," if mark != decimal):
        return math.nan
    return float(_with_point(text))


def plain_number(text: str) -> str | None:
    """One exact spelling for each value: 1.5 for 01.50, 1,5 and 15e-1. None if it is no number."""
    if not _is_numeral(text):
        return None
    digits = f"{Decimal(_with_point(text)) or Decimal(0):f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def refuse_totals(column: Sequence[str], where: str) -> None:
    """A last row that alone is called Total, or the like, is no sample."""
    if len(column) > 2 and _TOTALS.fullmatch(column[-1]) and column.count(column[-1]) == 1:
        raise InputError(f"{where}: {column[-1]!r} looks like a row of totals; delete or rename it")
