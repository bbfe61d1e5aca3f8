"""The domains and predicates that a rule file and its evidence declare, and their atoms."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lipsense.errors import InputError
from lipsense.reasoning.arithmetic import is_integer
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

MAX_ATOMS = 100_000


@dataclass(frozen=True)
class Predicate:
    """`marks` holds "!" (exactly one), "?" (at most one) or "" for each argument."""

    types: tuple[str, ...]
    marks: tuple[str, ...]
    declaration: Node


def _members(source: Source, domain: Node) -> list[str]:
    members = domain.children[1:]
    if "..." not in members:
        return [unquoted(member) for member in members]
    try:
        first, dots, last = members
        span = range(int(first), int(last) + 1)
        if dots == "..." and 0 < len(span) <= MAX_ATOMS:
            return [str(n).zfill(len(first) if first[0] == "0" else 0) for n in span]
    except (ValueError, OverflowError):
        pass
    raise source.error(domain, f"a range looks like {{1, ..., 9}}, with at most {MAX_ATOMS} values")


class Signature:
    """A type's constants are those declared, those in the evidence and, if it has no declared
    domain, those in the formulas. Atoms are numbered by predicate, then by their constants."""

    def __init__(self, rules: Source, evidence: Source) -> None:
        self.predicates: dict[str, Predicate] = {}
        self.domains: dict[str, dict[str, int]] = {}
        for statement in rules.of_kind("bare"):
            self._declare(rules, statement)
        if not self.predicates:
            raise InputError(f"{rules.name} declares no predicate")
        for source in rules, evidence:
            for domain in source.of_kind("domain"):
                self._add(str(domain.children[0]), _members(source, domain))
                if sum(map(len, self.domains.values())) > 2 * MAX_ATOMS:
                    raise source.error(domain, f"there are over {2 * MAX_ATOMS} constants")
        declared = {kind for kind, constants in self.domains.items() if constants}
        folded = {(kind, c.casefold()): c for kind in declared for c in self.domains[kind]}
        for fact in evidence.of_kind("fact"):
            for kind, term in self.typed(evidence, fact.children[1]):
                alike = folded.setdefault((kind, unquoted(term).casefold()), unquoted(term))
                if alike != unquoted(term) and unquoted(term) not in self.domains[kind]:
                    cause = (
                        f"{term} differs from {alike} only in letter case; declare it if it is new"
                    )
                    raise evidence.error(fact, cause)
                self._add(kind, [unquoted(term)])
        for formula in rules.of_kind("soft", "hard"):
            for atom in (node for node in formula.iter_subtrees_topdown() if node.data == "atom"):
                for kind, term in self.typed(rules, atom):
                    if is_variable(term) or isinstance(term, Node):
                        continue
                    if kind in declared and unquoted(term) not in self.domains[kind]:
                        raise rules.error(atom, f"{unquoted(term)} is not in the domain {kind}")
                    self._add(kind, [unquoted(term)])
        # For each type whose constants are distinct integers: the constant that spells each value.
        self.integers = {
            kind: values
            for kind, domain in self.domains.items()
            if len(values := {int(c): c for c in domain if is_integer(c)}) == len(domain)
        }
        self.first, total = {}, 0
        for name, predicate in self.predicates.items():
            if empty := [kind for kind in predicate.types if not self.domains.get(kind)]:
                cause = f"the type {empty[0]} has no constants; declare them, or give evidence"
                raise rules.error(predicate.declaration, cause)
            self.first[name] = total
            total += math.prod(len(self.domains[kind]) for kind in predicate.types)
            if total > MAX_ATOMS:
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

    def number(self, name: str, constants: Sequence[str]) -> int:
        place = 0
        for kind, constant in zip(self.predicates[name].types, constants, strict=True):
            place = place * len(self.domains[kind]) + self.domains[kind][constant]
        return self.first[name] + place

    def groundings(self, name: str) -> Iterator[tuple[str, ...]]:
        return itertools.product(*(self.domains[kind] for kind in self.predicates[name].types))

    def atoms(self) -> list[str]:
        return [atom_name(name, each) for name in self.predicates for each in self.groundings(name)]

    def _add(self, kind: str, constants: list[str]) -> None:
        domain = self.domains.setdefault(kind, {})
        for constant in constants:
            domain.setdefault(constant, len(domain))

    def _declare(self, rules: Source, statement: Node) -> None:
        atom = statement.children[0]
        if atom.data == "atom" and not any(atom.find_data("term")):
            marks = tuple(str(argument.children[1] or "") for argument in subtrees(atom))
            if {"!", "?"} <= set(marks):
                raise rules.error(atom, "a predicate cannot mix '!' and '?'")
            new = Predicate(tuple(map(unquoted, terms(atom))), marks, atom)
            old = self.predicates.setdefault(str(atom.children[0]), new)
            if old is new or (new.types and old == new):  # joined files may repeat a declaration
                return
        raise rules.error(statement, "a formula needs a weight before it or a '.' after it")
