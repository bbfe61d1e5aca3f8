"""Structures for the common cases. Each has one sensor, and inputs that are named "0", "1", ..."""

import textwrap
from collections.abc import Iterable, Sequence

from lipsense import rules
from lipsense.errors import InputError
from lipsense.structured.structure import Structure
from lipsense.structured.word_lists import Word

SENSOR = "symbol"


def _wires(atoms: Iterable[str]) -> list[tuple[str, str, str]]:
    return [(str(number), SENSOR, pattern) for number, pattern in enumerate(atoms)]


def string(text: str, length: int, words: Sequence[Word] | None = None) -> Structure:
    """One input for each place of `Symbol(place, value!)`, which the rule text declares."""
    return Structure(text, _wires(f"Symbol({n}, *)" for n in range(length)), words=words)


def word(length: int, alphabet: Iterable[object], words: Sequence[Word] | None) -> Structure:
    """A string of this length over the alphabet that is one of `words`, or with None any string."""
    return string(rules.symbols(length, alphabet), length, words)


def addition(terms: int, places: int = 1) -> Structure:
    """The digits of several numbers, number by number, each from its highest digit to its units.

    `Sum` is the total of single digits. With more `places` it has one value for each column, the
    highest first, and only the first can pass 9.
    """
    if terms < 2 or places < 1:
        raise InputError("a sum needs at least two numbers, of at least one digit")
    last, final, top = places - 1, terms - 1, 9 * terms + (terms - 1) * (places > 1)
    text = f"""
        term = {{0, ..., {final}}}
        place = {{0, ..., {last}}}
        digit = {{0, ..., 9}}
        total = {{0, ..., {top}}}
        Digit(term, place, digit!)
        Part(term, place, total!)  // a column's carry, plus its digits up to this term
        Sum(place, total!)

        Digit(0, {last}, d) => Part(0, {last}, d).
        Part(t - 1, p, s) ^ Digit(t, p, d) ^ t > 0 ^ s + d <= {top} => Part(t, p, s + d).
        Part({final}, 0, s) => Sum(0, s).
    """
    if places > 1:
        text += f"""
        Part({final}, p, s) ^ p > 0 => Sum(p, s % 10).
        Part({final}, p, s) ^ p > 0 ^ Digit(0, p - 1, d) => Part(0, p - 1, s / 10 + d).
        """
    atoms = (f"Digit({t}, {p}, *)" for t in range(terms) for p in range(places))
    return Structure(textwrap.dedent(text), _wires(atoms))


def track(frames: int, classes: Iterable[object], limit: float | None = None) -> Structure:
    """Several views of one object. Each gives evidence, up to `limit`, for its `Class`."""
    return Structure(rules.one_of(classes), _wires(["Class(*)"] * frames), limit=limit)
