"""Ground formulas, and their truth in worlds that are only partly known."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipsense.errors import InputError

MAX_LISTED = 2_000_000  # literals in rules that are handled one by one
FALSE, TRUE = -1, 1  # and 0 is unknown
Truth = NDArray[np.int8]


class TooWideError(InputError):
    """Exact inference is out of reach. Bounds are not."""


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

    def renamed(self, atoms: Mapping[int, int] | Sequence[int]) -> "Formula":
        parts = [atoms[p] if isinstance(p, int) else p.renamed(atoms) for p in self.operands]
        return Formula(self.connective, tuple(parts))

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


def substituted(part: Ground, values: Mapping[int, bool]) -> Ground:
    """What remains once these atoms are known."""
    if not isinstance(part, Formula):
        return part if isinstance(part, bool) else values.get(part, part)
    parts = (substituted(operand, values) for operand in part.operands)
    if part.connective in ("and", "or"):
        return joined(part.connective, parts)
    return negated(*parts) if part.connective == "not" else equivalent(*parts)


@dataclass(frozen=True)
class Rule:
    """`weight` is the number of the soft formula that this grounds, and None for a hard one."""

    formula: Formula
    weight: int | None
    line: int  # of the rule file


@dataclass(frozen=True)
class RuleGroup:
    """Rules of one shape. The formula is over the columns of `atoms`, and names each once."""

    formula: Formula
    atoms: NDArray[np.int32]  # [rules, columns]
    weights: NDArray[np.int64] | None  # each rule's `weight`
    line: int

    def __iter__(self) -> Iterator[Rule]:
        weights = [None] * len(self.atoms) if self.weights is None else self.weights.tolist()
        for atoms, weight in zip(self.atoms.tolist(), weights, strict=True):
            yield Rule(self.formula.renamed(atoms), weight, self.line)


class GroundRules(Sequence[Rule]):
    """The groups' rules one by one. They are built on first use, since bounds do without them."""

    def __init__(self, groups: Sequence[RuleGroup]) -> None:
        self._groups = groups

    def __len__(self) -> int:
        return sum(len(group.atoms) for group in self._groups)

    def __getitem__(self, index: Any) -> Any:
        return self._rules[index]

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)

    @cached_property
    def _rules(self) -> list[Rule]:
        if sum(group.atoms.size for group in self._groups) > MAX_LISTED:
            raise TooWideError(f"the rules leave over {MAX_LISTED} literals open")
        return [rule for group in self._groups for rule in group]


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
    """Each atom is `known` from the evidence, or in one variable. Rules hold no known one.

    `groups` holds the same rules as arrays. `fixed` numbers the weights that are not learned, and
    `copies` has, for each soft formula and each of its weights, the constants of its '+' variables.
    """

    atoms: list[str]
    known: dict[int, bool]
    variables: list[Variable]
    rules: Sequence[Rule]
    weights: list[float]
    groups: Sequence[RuleGroup] = ()
    fixed: Sequence[int] = ()
    copies: Sequence[list[dict[str, str]]] = ()

    def contradiction(self, source: str) -> InputError:
        cause = "each other or the evidence" if self.known else "each other"
        return InputError(f"{source}: the hard rules contradict {cause}")
