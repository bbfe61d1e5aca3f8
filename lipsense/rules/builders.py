"""Rule text for the common cases. Pieces join with `+`."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lipsense.errors import InputError
from lipsense.reasoning.syntax import atom_name, spelled, split_atom

MAX_ENTRIES = 100_000


def _constant(name: object) -> str:
    if set(text := str(name)) & set('"\r\n'):
        raise InputError(f"a name in a rule cannot hold a quote or a line break: {text!r}")
    return spelled(text)


def declared(kind: str, names: Iterable[object], predicate: str) -> str:
    """A type with these constants, and a predicate on it."""
    if isinstance(names, str):
        raise InputError(f"expected a list of names, not the text {names!r}")
    return f"{kind} = {{{', '.join(map(_constant, names))}}}\n{predicate}\n"


def _rule(formula: str, weight: float | None) -> str:
    return f"{formula}.\n" if weight is None else f"{float(weight)!r} {formula}\n"


def _means(atom: str, members: Sequence[str], weight: float | None) -> str:
    return _rule(f"{atom} <=> {' v '.join(members)}" if members else f"!{atom}", weight)


def one_of(classes: Iterable[object]) -> str:
    """Exactly one `Class(c)` is true."""
    return declared("label", classes, "Class(label!)")


def class_attributes(table: Mapping[Any, Iterable[object]], weight: float | None = None) -> str:
    """From each class's attributes: one `Class(c)` is true, and `Has(a)` holds for just the classes
    that list a. The links are hard unless they get a `weight`."""
    holders: dict[object, list[str]] = {}
    for label, attributes in table.items():
        if isinstance(attributes, str):
            raise InputError(
                f"the attributes of {label} must be a list, not the text {attributes!r}"
            )
        for attribute in attributes:
            holders.setdefault(attribute, []).append(f"Class({_constant(label)})")
    links = (_means(f"Has({_constant(a)})", members, weight) for a, members in holders.items())
    traits = declared("trait", holders, "Has(trait)") if holders else ""
    return one_of(table) + traits + "".join(links)


def hierarchy(children: Mapping[Any, Sequence[object]], weight: float | None = None) -> str:
    """From each group's members: the names that are no group are the classes, and `Kind(g)` holds
    where one of g's members does."""
    leaves = dict.fromkeys(n for names in children.values() for n in names if n not in children)
    placed, waiting = set(leaves), dict(children)
    while ready := [group for group, names in waiting.items() if placed.issuperset(names)]:
        placed.update(ready)
        waiting = {group: names for group, names in waiting.items() if group not in placed}
    if waiting or any(isinstance(names, str) for names in children.values()):
        raise InputError("a hierarchy maps each group to a list of members, with no cycle")

    def atom(name: object) -> str:
        return f"{'Kind' if name in children else 'Class'}({_constant(name)})"

    links = (_means(atom(g), list(map(atom, names)), weight) for g, names in children.items())
    return one_of(leaves) + declared("group", children, "Kind(group)") + "".join(links)


def table_factor(variables: Sequence[str | Sequence[str]], values: Any) -> str:
    """Multiplies each world's probability by an entry of `values`. A zero forbids the world.

    A variable is an atom, with the states false and true, or a list of atoms of which exactly one
    is true. `values` has one axis for each, or is flat with the last varying fastest. The atoms
    must be declared elsewhere.
    """
    states = []
    for variable in variables:
        atoms = [
            atom_name(*split_atom(a))
            for a in ([variable] if isinstance(variable, str) else variable)
        ]
        states.append([f"!{atoms[0]}", atoms[0]] if isinstance(variable, str) else atoms)
    try:
        shape, table = tuple(map(len, states)), np.asarray(values, float)
    except ValueError:
        raise InputError("a table must be a rectangular array of numbers") from None
    if not states or table.shape not in (shape, (math.prod(shape),)) or table.size > MAX_ENTRIES:
        raise InputError(
            f"the table must have the shape {shape}, and at most {MAX_ENTRIES} entries"
        )
    if not (np.isfinite(table) & (table >= 0)).all():
        raise InputError("a table's entries must be finite and not negative")
    cells = zip(map(" ^ ".join, itertools.product(*states)), table.flat, strict=True)
    return "".join(
        _rule(cell, math.log(value)) if value else _rule(f"!({cell})", None)
        for cell, value in cells
        if value != 1
    )


def symbols(length: int, values: Iterable[object] = range(10)) -> str:
    """A string: at each place from 0, exactly one `Symbol(place, value)` is true."""
    return declared("value", values, declared("place", range(length), "Symbol(place, value!)"))


def luhn_term(digit: Any, place: int, length: int) -> Any:
    """What a digit adds to the Luhn sum: every second one from the right is doubled."""
    return digit if (length - place) % 2 else 2 * digit - 9 * (digit > 4)


def luhn(length: int) -> str:
    """A string of digits whose last is its Luhn check digit. `Sum` is the running sum modulo 10."""
    lines = [symbols(length), "Sum(place, value!)\n", f"Sum({length - 1}, 0).\n"]
    for place, digit in itertools.product(range(length), range(10)):
        for before in range(10 if place else 1):
            known = f"Sum({place - 1}, {before}) ^ " * bool(place) + f"Symbol({place}, {digit})"
            after = (before + luhn_term(digit, place, length)) % 10
            lines.append(f"{known} => Sum({place}, {after}).\n")
    return "".join(lines)
