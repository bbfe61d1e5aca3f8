"""Rewrites ground rules as weighted conjunctions of literals, for local bounds."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lipsense.reasoning.circuit import Array
from lipsense.reasoning.formula import Formula, Program
from lipsense.reasoning.instances import MAX_LITERALS, row_ids

MAX_CONJUNCTIONS = 256  # for one rule
_PADDING = np.iinfo(np.int32).max
Conjunction = tuple[int, ...]  # a literal is twice an atom's number, plus 1 if the atom is true
Cover = list[Conjunction] | None  # None where there would be too many


def _both(one: Cover, other: Cover) -> Cover:
    if one is None or other is None or len(one) * len(other) > MAX_CONJUNCTIONS:
        return None
    return [a + b for a in one for b in other]


def _either(one: Cover, other: Cover) -> Cover:
    if one is None or other is None or len(one) + len(other) > MAX_CONJUNCTIONS:
        return None
    return one + other


def _covers(part: Formula | int, disjoint: bool) -> tuple[Cover, Cover]:
    """Conjunctions that cover the worlds where `part` is false, and those where it is true."""
    if isinstance(part, int):
        return [(2 * part,)], [(2 * part + 1,)]
    if len(part.operands) > 2:  # halving keeps long clauses from taking quadratic time
        half = len(part.operands) // 2
        sides = (Formula(part.connective, o) for o in (part.operands[:half], part.operands[half:]))
        part = Formula(part.connective, tuple(sides))
    (false, true), *rest = (_covers(operand, disjoint) for operand in part.operands)
    if not rest:
        return (true, false) if part.connective == "not" else (false, true)
    no, yes = rest[0]
    if part.connective == "and":
        return _either(false, _both(true, no) if disjoint else no), _both(true, yes)
    if part.connective == "or":
        return _both(false, no), _either(true, _both(false, yes) if disjoint else yes)
    return _either(_both(true, no), _both(false, yes)), _either(_both(true, yes), _both(false, no))


def _effects(part: Formula | int, signs: tuple[int, ...] = (1,)) -> Iterator[tuple[int, int]]:
    """Each atom, with each direction in which making it true can change the formula's truth."""
    if isinstance(part, int):
        yield from ((part, sign) for sign in signs)
        return
    signs = {"not": tuple(-sign for sign in signs), "iff": (-1, 1)}.get(part.connective, signs)
    for operand in part.operands:
        yield from _effects(operand, signs)


@dataclass(frozen=True)
class Conjunctions:
    """A world's score, up to a constant. Each weight is a pair (soft, hard) that stands for
    soft + hard * W, where W is what a broken hard rule costs at least.

    A rule that needs too many conjunctions is kept only as the range of its effect on each atom.
    """

    literals: list[Array]  # a [conjunctions, length] matrix for each length above 1
    weights: Array  # [conjunctions, 2]
    effect: Array  # [2, atoms, 2]: the least and the most that a true atom adds by itself
    mass: Array  # [atoms, 2]: the summed sizes of all that was added up for an atom
    terms: Array  # [atoms]: how many numbers that was

    @classmethod
    def of(cls, program: Program) -> "Conjunctions":
        return _Builder(program).merged()


class _Builder:
    def __init__(self, program: Program) -> None:
        atoms, given, room = len(program.atoms), np.array(program.weights), 2 * MAX_LITERALS
        self.effect, self.mass = np.zeros((2, atoms, 2)), np.zeros((atoms, 2))
        self.terms = np.zeros(atoms)
        self.found: dict[int, list[tuple[Array, Array]]] = defaultdict(list)  # by length
        for group in program.groups:
            weights = np.zeros((len(group.atoms), 2))
            if hard := group.weights is None:
                weights[:, 1] = 1
            else:
                weights[:, 0] = given[group.weights]
            false, true = _covers(group.formula, disjoint=not hard)
            options = [(-1, false)] if hard else [(-1, false), (1, true)]
            costs = [math.inf if c is None else len(weights) * sum(map(len, c)) for _, c in options]
            sign, cover = options[costs.index(min(costs))]
            if cover is None or min(costs) > room:
                for column, direction in _effects(group.formula):
                    ends = np.minimum(direction * weights, 0), np.maximum(direction * weights, 0)
                    self.add_effect(group.atoms[:, column], *ends)
                continue
            room -= int(min(costs))
            for literals in map(np.array, cover):
                self.add(2 * group.atoms[:, literals // 2] + literals % 2, sign * weights)

    def count(self, atoms: Array, weights: Array) -> None:
        np.add.at(self.mass, atoms, np.abs(weights))
        np.add.at(self.terms, atoms, 1)

    def add_effect(self, atoms: Array, least: Array, most: Array) -> None:
        np.add.at(self.effect[0], atoms, least)
        np.add.at(self.effect[1], atoms, most)
        self.count(atoms, np.maximum(-least, most))

    def add(self, literals: Array, weights: Array) -> None:
        """Drops the conjunctions that never hold, and repeated literals."""
        literals = np.sort(literals, 1).astype(np.int32)
        possible = (literals[:, 1:] ^ literals[:, :-1] != 1).all(1) & weights.any(1)
        literals, weights = literals[possible], weights[possible]
        literals[:, 1:][literals[:, 1:] == literals[:, :-1]] = _PADDING
        literals, lengths = np.sort(literals, 1), (literals != _PADDING).sum(1)
        for length in np.unique(lengths).tolist():
            self.add_distinct(literals[lengths == length, :length], weights[lengths == length])

    def add_distinct(self, literals: Array, weights: Array) -> None:
        """Writes one or two literals over true atoms, by !a = 1 - a, so that all that the rules
        say about a pair of atoms merges into one weight."""
        atoms, true, length = literals // 2, literals[:, :, None] % 2, literals.shape[1]
        if length == 1:
            weights = weights * (2 * true[:, 0] - 1)
            self.add_effect(atoms[:, 0], weights, weights)
            return
        if length == 2:
            for one, other in itertools.permutations(range(2)):
                self.add_distinct(literals[:, [one]], weights * (1 - true[:, other]))
            literals, weights = literals | 1, weights * (2 * true - 1).prod(1)
        self.count(atoms, weights[:, None])
        self.found[length].append((literals, weights))

    def merged(self) -> Conjunctions:
        tables, totals = list[Array](), list[Array]([np.zeros((0, 2))])
        for parts in self.found.values():
            literals, weights = (np.concatenate(each) for each in zip(*parts, strict=True))
            ids = row_ids(literals)
            total = np.stack([np.bincount(ids, column) for column in weights.T], 1)
            distinct = np.empty((len(total), literals.shape[1]), np.int32)
            distinct[ids] = literals
            tables.append(distinct[total.any(1)])
            totals.append(total[total.any(1)])
        return Conjunctions(tables, np.concatenate(totals), self.effect, self.mass, self.terms)
