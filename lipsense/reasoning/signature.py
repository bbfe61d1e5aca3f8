"""The domains and predicates that a rule file and its evidence declare, and their atoms."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lipsense.errors import InputError
from lipsense.reasoning.arithmetic import is_integer
from lipsense.reasoning.circuit import Array
from lipsense.reasoning.syntax import (
    Node,
    Source,
    Term,
    atom_name,
    is_variable,
    subtrees,
    terms,
    unquoted,
)

MAX_ATOMS = 1_000_000
MAX_RANGE = 100_000
MAX_CLOSED = 100_000  # a larger closed-world predicate numbers only the atoms that are named
Atom = tuple[str, tuple[str, ...]]  # a predicate and its constants


@dataclass(frozen=True)
class Predicate:
    """`marks` holds "!" (exactly one), "?" (at most one) or "" for each argument."""

    types: tuple[str, ...]
    marks: tuple[str, ...]
    declaration: Node

    @property
    def name(self) -> str:
        return str(self.declaration.children[0])


def _members(source: Source, domain: Node) -> list[str]:
    members = domain.children[1:]
    if "..." not in members:
        return [unquoted(member) for member in members]
    try:
        first, dots, last = members
        span = range(int(first), int(last) + 1)
        if dots == "..." and 0 < len(span) <= MAX_RANGE:
            return [str(n).zfill(len(first) if first[0] == "0" else 0) for n in span]
    except (ValueError, OverflowError):
        pass
    raise source.error(domain, f"a range looks like {{1, ..., 9}}, with at most {MAX_RANGE} values")


class Signature:
    """A type's constants are those declared, those in the evidence and, if it has no declared
    domain, those in the formulas. Atoms are numbered by predicate, then by their constants.
    `stated` has the atom of each line of evidence."""

    def __init__(
        self,
        rules: Source,
        evidence: Source,
        closed: Collection[str] = (),
        sensors: Sequence[Atom] = (),
    ) -> None:
        self.predicates: dict[str, Predicate] = {}
        self.domains: dict[str, dict[str, int]] = {}
        for statement in rules.of_kind("bare"):
            self._declare(rules, statement)
        if not self.predicates:
            raise InputError(f"{rules.name} declares no predicate")
        if missing := sorted(set(closed) - self.predicates.keys()):
            raise InputError(f"the closed-world predicate {missing[0]} is not declared")
        self.closed = [name for name in self.predicates if name in closed]
        for source in rules, evidence:
            for domain in source.of_kind("domain"):
                self._add(str(domain.children[0]), _members(source, domain))
                if sum(map(len, self.domains.values())) > 2 * MAX_RANGE:
                    raise source.error(domain, f"there are over {2 * MAX_RANGE} constants")
        declared = {kind for kind, constants in self.domains.items() if constants}
        self._add_evidence(evidence, declared)
        for formula in rules.of_kind("soft", "hard"):
            for atom in (node for node in formula.iter_subtrees_topdown() if node.data == "atom"):
                for kind, term in self.typed(rules, atom):
                    if is_variable(term) or isinstance(term, Node):
                        continue
                    if kind in declared and unquoted(term) not in self.domains[kind]:
                        raise rules.error(atom, f"{unquoted(term)} is not in the domain {kind}")
                    if re.fullmatch(r"[a-z]\d*", term) and term not in self.domains.get(kind, ()):
                        cause = (
                            f'other variables have a "?"; write ?{term}, or "{term}" for a constant'
                        )
                        raise rules.error(atom, cause)
                    self._add(kind, [unquoted(term)])
        for predicate in self.predicates.values():
            for kind in predicate.types:
                if not self.domains.setdefault(kind, {}) and predicate.name not in rules.closed:
                    cause = f"the type {kind} has no constants; declare them, or give evidence"
                    raise rules.error(predicate.declaration, cause)
        self.constants = {kind: list(domain) for kind, domain in self.domains.items()}
        self.integers = {  # the values of each type whose constants are distinct integers
            kind: np.array(constants, float)
            for kind, constants in self.constants.items()
            if all(map(is_integer, constants)) and len(set(map(int, constants))) == len(constants)
        }
        self._order = {kind: values.argsort() for kind, values in self.integers.items()}
        facts = [fact.children[1] for fact in evidence.of_kind("fact")]
        stated = [(str(atom.children[0]), tuple(map(unquoted, terms(atom)))) for atom in facts]
        self._number_atoms(rules, [*stated, *sensors])
        self.stated = [int(self.number(name, self._places(name, each))) for name, each in stated]

    def _add_evidence(self, evidence: Source, declared: set[str]) -> None:
        """A new constant that differs from another only in letter case is taken for a slip."""
        folded = {(kind, c.casefold()): c for kind in declared for c in self.domains[kind]}
        slips: dict[str, list[tuple[Node, str, str]]] = {}
        for fact in evidence.of_kind("fact"):
            for kind, term in self.typed(evidence, fact.children[1]):
                if (constant := unquoted(term)) in self.domains.get(kind, ()):
                    continue
                if (alike := folded.setdefault((kind, constant.casefold()), constant)) != constant:
                    slips.setdefault(kind, []).append((fact, constant, alike))
                self._add(kind, [constant])
        for kind, found in slips.items():
            fact, constant, alike = found[0]
            names = dict.fromkeys(f'"{name}"' for _, *pair in found for name in pair)
            raise evidence.error(
                fact,
                f"{constant} differs from {alike} only in letter case; if it is new, declare it "
                f"in the rules: {kind} = {{{', '.join(names)}}}",
            )

    def _number_atoms(self, rules: Source, named: list[Atom]) -> None:
        self.numbers: dict[str, range] = {}
        self._listed: dict[str, Array] = {}  # the codes of the atoms that have a number, in order
        self.size = 0
        for name, predicate in self.predicates.items():
            count = math.prod(len(self.domains[kind]) for kind in predicate.types)
            if name in self.closed and MAX_CLOSED < count < 2**62 and not any(predicate.marks):
                places = [self._places(name, each) for other, each in named if other == name]
                codes = {self._code(name, each) for each in places if min(each) >= 0}
                self._listed[name], count = np.array(sorted(codes), np.int64), len(codes)
            self.numbers[name] = range(self.size, self.size + count)
            self.size += count
            if self.size > MAX_ATOMS:
                cause = f"the rules have more than {MAX_ATOMS} ground atoms"
                raise rules.error(predicate.declaration, cause)

    def typed(self, source: Source, atom: Node) -> list[tuple[str, Term]]:
        """Each of the atom's terms, after its type."""
        name, given = str(atom.children[0]), terms(atom)
        if name not in self.predicates:
            raise source.error(atom, f"predicate {name} is not declared")
        if len(types := self.predicates[name].types) != len(given):
            raise source.error(atom, f"{name} takes {len(types)} argument(s)")
        if any(argument.children[1] for argument in subtrees(atom)):
            raise source.error(atom, "'!' or '?' after an argument belongs in the declaration")
        return list(zip(types, given, strict=True))

    def place(self, kind: str, values: Any) -> Any:
        """Where these integers stand among a type's constants, and -1 for those outside it."""
        integers, order = self.integers[kind], self._order[kind]
        if not len(order):
            return np.full(np.shape(values), -1)
        found = order[integers.searchsorted(values, sorter=order).clip(max=len(order) - 1)]
        return np.where(integers[found] == values, found, -1)

    def number(self, name: str, places: Sequence[Any]) -> Any:
        """The atoms with these places in their types, or -1 where a false one has no number."""
        code, first = self._code(name, places), self.numbers[name].start
        if (listed := self._listed.get(name)) is None:
            return first + code
        start, stop = listed.searchsorted(code), listed.searchsorted(code, "right")
        return np.where(start < stop, first + start, -1)

    def places(self, name: str) -> list[Array]:
        """For each argument, its place in each of the predicate's numbered atoms."""
        codes, found = self._listed.get(name, np.arange(len(self.numbers[name]))), list[Array]()
        for kind in reversed(self.predicates[name].types):
            codes, places = np.divmod(codes, max(1, len(self.domains[kind])))
            found.insert(0, places)
        return found

    def groundings(self, name: str) -> Iterator[tuple[str, ...]]:
        domains = [self.constants[kind] for kind in self.predicates[name].types]
        if name not in self._listed:
            return itertools.product(*domains)
        columns = zip(domains, self.places(name), strict=True)
        return zip(*([domain[p] for p in places] for domain, places in columns), strict=True)

    def atoms(self) -> list[str]:
        return [atom_name(name, each) for name in self.predicates for each in self.groundings(name)]

    def _places(self, name: str, constants: Sequence[str]) -> list[int]:
        """A sensor may name an atom that does not exist, which gives -1."""
        if len(types := self.predicates[name].types) != len(constants):
            return [-1]
        return [self.domains[kind].get(c, -1) for kind, c in zip(types, constants, strict=True)]

    def _code(self, name: str, places: Sequence[Any]) -> Any:
        code: Any = np.int64(0)
        for kind, place in zip(self.predicates[name].types, places, strict=True):
            code = code * len(self.domains[kind]) + place
        return code

    def _add(self, kind: str, constants: list[str]) -> None:
        domain = self.domains.setdefault(kind, {})
        for constant in constants:
            domain.setdefault(constant, len(domain))

    def _declare(self, rules: Source, statement: Node) -> None:
        atom = statement.children[0]
        kinds = {str(node.data) for node in atom.iter_subtrees()}
        plain = kinds <= {"atom", "argument"} and not any(map(is_variable, terms(atom)))
        if atom.data == "atom" and plain:
            marks = tuple(str(argument.children[1] or "") for argument in subtrees(atom))
            if {"!", "?"} <= set(marks):
                raise rules.error(atom, "a predicate cannot mix '!' and '?'")
            new = Predicate(tuple(map(unquoted, terms(atom))), marks, atom)
            old = self.predicates.setdefault(str(atom.children[0]), new)
            if old is new or (new.types and old == new):  # joined files may repeat a declaration
                return
        raise rules.error(statement, "a formula needs a weight before it or a '.' after it")
