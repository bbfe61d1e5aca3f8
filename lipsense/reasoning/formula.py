"""Ground formulas, and their truth in worlds that are only partly known."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

FALSE, TRUE = -1, 1  # and 0 is unknown
Truth = NDArray[np.int8]


@dataclass(frozen=True)
class Formula:
    """A connective ("not", "and", "or", "iff") over formulas and atom numbers."""

    connective: str
    operands: tuple["Formula | int", ...]

    @cached_property
    def atoms(self) -> frozenset[int]:
        parts = ({part} if isinstance(part, int) else part.atoms for part in self.operands)
        return frozenset().union(*parts)

    @cached_property
    def size(self) -> int:
        return sum(1 if isinstance(part, int) else part.size for part in self.operands)

    def truth(self, of_atom: Callable[[int], Truth]) -> Truth:
        """Kleene's three-valued truth in each world."""
        values = (of_atom(p) if isinstance(p, int) else p.truth(of_atom) for p in self.operands)
        result = next(values)
        for value in values:
            result = _JOIN[self.connective](result, value)
        return -result if self.connective == "not" else result


_JOIN: dict[str, np.ufunc] = {"and": np.minimum, "or": np.maximum, "iff": np.multiply}
Ground = Formula | int | bool  # a bool where the evidence settles it


def negated(part: Ground) -> Ground:
    return not part if isinstance(part, bool) else Formula("not", (part,))


def joined(connective: str, parts: Iterable[Ground]) -> Ground:
    """The "and" or the "or" of the parts, without those that are settled."""
    decisive, kept = connective == "or", []
    for part in parts:
        if part is decisive:
            return decisive
        if not isinstance(part, bool):
            kept.append(part)
    return Formula(connective, tuple(kept)) if len(kept) > 1 else kept[0] if kept else not decisive


def equivalent(one: Ground, other: Ground) -> Ground:
    for settled, rest in (one, other), (other, one):
        if isinstance(settled, bool):
            return rest if settled else negated(rest)
    return Formula("iff", (one, other))


@dataclass(frozen=True)
class Rule:
    """`weight` is the number of the soft formula that this grounds, and None for a hard one."""

    formula: Formula
    weight: int | None
    line: int  # of the rule file


@dataclass(frozen=True)
class Variable:
    """At most one of `atoms` is true, and exactly one unless `optional`.

    A plain atom is an optional variable of its own.
    """

    name: str
    atoms: tuple[int, ...]
    optional: bool

    def __len__(self) -> int:
        """Its states: the atoms in order, then none of them."""
        return len(self.atoms) + self.optional


@dataclass(frozen=True)
class Program:
    """Each atom is `known` from the evidence, or in one variable. Rules hold no known one."""

    atoms: list[str]
    known: dict[int, bool]
    variables: list[Variable]
    rules: list[Rule]
    weights: list[float]
