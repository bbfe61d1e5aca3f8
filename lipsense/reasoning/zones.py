"""Bounds on thin networks, such as rings and ladders, whose messages have up to four states.

A message is carried as a zone: an upper bound on the log ratio of each pair of its states. A box
of ratios to one reference state forgets which of them move together, and so widens at every table.
A zone does not. Any odds are a ratio of two functions that are linear in each incoming message, so
their extremes lie at the zones' vertices, of which each has at most 20.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from lipsense.reasoning.circuit import Array, over_samples
from lipsense.reasoning.propagation import Propagation

STATES = 4
_VERTICES = {1: 1, 2: 2, 3: 6, 4: 20}  # at most, by the number of states
_MAX_COST = 1 << 18  # rows visited for one message or atom


@functools.cache
def spanning_trees() -> Array:
    """[size, trees, STATES, 3]: steps (i, j, sign) that each set v[i] to v[j] + bound[i, j] or, for
    the sign -1, to v[j] - bound[j, i]. Every vertex of a zone is reached so from v[0] = 0. A sign
    of 0 marks the end."""
    found = np.zeros((STATES + 1, 128, STATES, 3), np.int8)
    for size in range(2, STATES + 1):
        trees = {}
        for order in itertools.permutations(range(1, size)):
            parents = ((0, *order[:place]) for place in range(size - 1))
            for chosen in itertools.product(*(itertools.product(p, (1, -1)) for p in parents)):
                steps = [(i, *how) for i, how in zip(order, chosen, strict=True)]
                trees[frozenset(steps)] = steps
        found[size, : len(trees), : size - 1] = list(trees.values())
    return found


class _Table(NamedTuple):
    """A factor is a variable that is summed out here, or a message. The parent's is the last."""

    score: Array  # [rows]
    states: Array  # [rows, factors]
    factors: list[Array]  # the columns of each one's states. The first of them names the factor


class Zones:
    def __init__(self, propagation: Propagation) -> None:
        self._propagation, self._tables = propagation, list[_Table]()
        for score, terms in propagation.rows()[:-1]:  # the root only joins independent parts
            each = [np.unique(column, return_inverse=True) for column in terms.T]
            states = np.column_stack([inverse for _, inverse in each])
            self._tables.append(_Table(score, states, [columns for columns, _ in each]))
        self.affordable = all(self._cost(table) <= _MAX_COST for table in self._tables)

    def log_odds(self, atoms: Array, lower: Array, upper: Array) -> Array:
        """[batch, atoms, 2]: bounds on the log-odds of these open atoms, over a box of logits."""
        tree, down = self._propagation.tree, self._propagation.down
        inputs, zones = len(tree.owner), dict[int, Array]()
        lower, upper = (np.pad(end, ((0, 0), (0, inputs - tree.atoms))) for end in (lower, upper))
        for columns in (c for table in self._tables for c in table.factors if c[0] < inputs):
            zone = zones[columns[0]] = np.zeros((len(lower), STATES, STATES))
            zone[:, : len(columns), : len(columns)] = np.nextafter(
                upper[:, columns, None] - lower[:, None, columns], np.inf
            )
        for table in (table for table in self._tables if len(table.factors[-1]) > 1):
            zones[table.factors[-1][0] - down] = self._send(table, zones, len(table.factors) - 1)
        for table in reversed(self._tables):
            for factor, columns in enumerate(table.factors[:-1]):
                if columns[0] >= inputs and len(columns) > 1:
                    zones[columns[0] + down] = self._send(table, zones, factor)
        out, places = np.empty((len(lower), len(atoms), 2)), dict[int, tuple[_Table, Array]]()
        for table in self._tables:
            for columns, states in zip(table.factors, table.states.T, strict=True):
                places |= {c: (table, states == state) for state, c in enumerate(columns.tolist())}
        for index, atom in enumerate(atoms.tolist()):
            table, true = places[atom]
            zone = self._ratios(table, zones, true.astype(int), None)
            out[:, index] = np.column_stack([-zone[:, 0, 1], zone[:, 1, 0]])
        return out

    def _cost(self, table: _Table) -> float:
        return len(table.score) * math.prod(_VERTICES.get(len(c), math.inf) for c in table.factors)

    def _send(self, table: _Table, zones: dict[int, Array], factor: int) -> Array:
        return self._ratios(table, zones, table.states[:, factor], factor)

    def _ratios(
        self, table: _Table, zones: dict[int, Array], groups: Array, without: int | None
    ) -> Array:
        """The zone of the sums over each group of the table's rows."""
        used = [f for f, columns in enumerate(table.factors) if f != without and len(columns) > 1]
        given = np.empty((len(next(iter(zones.values()))), len(used), STATES, STATES))
        for place, factor in enumerate(used):
            given[:, place] = zones[table.factors[factor][0]]
        sizes = np.array([len(table.factors[factor]) for factor in used], int)
        arrays = table.score, table.states[:, used], groups, sizes
        fixed = spanning_trees(), *map(np.ascontiguousarray, arrays)
        out = np.zeros((len(given), STATES, STATES))
        over_samples("zone_kernels:ratios", int(self._cost(table)), fixed, given, out)
        return out
