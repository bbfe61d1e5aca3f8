"""Carries a box of logits through the junction tree, so that each bound needs only one table.

A message matters only up to a constant, so its log ratios to one reference state are bounded, and
join the receiving table as if they were sensors. Messages from different sides depend on different
sensors. So where a message has two states, its interval loses nothing.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lipsense.errors import InputError
from lipsense.reasoning.circuit import Array, Circuit, used_by_worlds
from lipsense.reasoning.odds import Method, Odds
from lipsense.reasoning.tree import JunctionTree, given

MAX_STATES = 1 << 24  # the inputs of all the odds that are held at once
Event = tuple[int, bool]  # an atom and its value


@dataclass(frozen=True)
class _CliqueCircuit:
    """One table's possible rows as a circuit. `columns` places its inputs in the shared box."""

    circuit: Circuit
    columns: Array
    owner: Array


class Message(NamedTuple):
    """One log ratio of a message: the column that it fills and the table that it comes from.

    A lower bound on `rise` is its lower end, and one on `fall` its negated upper end.
    """

    column: int
    table: int
    rise: Odds
    fall: Odds


class Schedule(NamedTuple):
    """The messages in the order that they are computed, and which columns depend on a sensor."""

    messages: list[Message]
    varies: Array


class Propagation:
    """Interval message passing. All cliques read one box, whose columns are the tree's inputs,
    then the upward messages, then the downward ones. If `lossless`, the intervals are exact."""

    def __init__(self, tree: JunctionTree, sensed: Array, max_product: bool) -> None:
        self.tree, self.max_product = tree, max_product
        self.down = tree.tables[-1].slots.stop - len(tree.owner)
        self._sensed = np.pad(sensed, (0, 2 * self.down))
        alive = used_by_worlds(tree.circuit, tree.everything)[1]
        cuts = np.cumsum([len(table.keys) for table in tree.tables])[:-1]
        parts = zip(
            tree.tables, *(np.split(v, cuts) for v in (alive, tree.circuit.score)), strict=True
        )
        self._tables: list[_CliqueCircuit] = []
        self._reader = np.full(len(self._sensed), -1)  # the table that has each column
        for table, kept, score in parts:
            terms = np.column_stack([table.terms, table.keys + self.down])[kept]
            columns, where, local = np.unique(terms, return_index=True, return_inverse=True)
            flat = Circuit.of(np.array([0, len(terms)]), [local.reshape(terms.shape)], score[kept])
            self._reader[columns] = len(self._tables)
            self._tables.append(_CliqueCircuit(flat, columns, where % terms.shape[1]))
        self._keys = [
            [key for key in table.slots if self._reader[key] >= 0] for table in tree.tables[:-1]
        ]
        self.lossless = all(len(keys) <= 2 for keys in self._keys)

    def odds(self, a: Event, b: Event) -> Odds | None:
        """The log-odds of a against b within the clique that holds both atoms, or None."""
        if not self._reader[a[0]] == self._reader[b[0]] >= 0:
            return None
        return self._local_odds(a, b, self.schedule.varies, [])

    @cached_property
    def schedule(self) -> Schedule:
        """Built on first use, because exact bounds on the whole tree never need it."""
        upward = [([key + self.down for key in keys], keys) for keys in self._keys]
        widths = (len(self.columns(keys[0])) * (len(keys) - 1) for both in upward for keys in both)
        if sum(widths) > MAX_STATES:
            raise InputError("the rules share too many states between their tables to be bounded")
        downward = [(written, read) for read, written in reversed(upward)]
        messages, varies = [], self._sensed.copy()
        for read, written in upward + downward:
            for state, column in zip(read[1:], written[1:], strict=True):
                a, b = (state, True), (read[0], True)
                rise, fall = (self._local_odds(*pair, varies, read) for pair in ((a, b), (b, a)))
                varies[column] = rise.sensed.any()
                messages.append(Message(column, self._reader[state], rise, fall))
        return Schedule(messages, varies)

    def propagate(self, lower: Array, upper: Array, method: Method) -> tuple[Array, Array]:
        """Extends a box over the tree's inputs with an interval for each message's columns."""
        limit = np.maximum(-lower, upper).sum(1) + 2 * self.tree.span  # no log ratio is larger
        lower, upper = (np.pad(end, ((0, 0), (0, 2 * self.down))) for end in (lower, upper))
        for column, table, rise, fall in self.schedule.messages:
            columns = self._tables[table].columns
            others = rise.a & rise.b  # a message leaves out the one that it answers
            box = lower[:, columns] * others, upper[:, columns] * others
            lower[:, column] = np.maximum(rise.lower_bound(*box, method), -limit)
            upper[:, column] = np.minimum(-fall.lower_bound(*box, method), limit)
        return lower, upper

    def rows(self) -> list[tuple[Array, Array]]:
        """Each table's possible rows: their scores, and the columns that each one adds up. The last
        is the parent's message, which is `down` columns after the one that the table sends."""
        flat = ((table.circuit.score, table.columns[table.circuit.terms]) for table in self._tables)
        return [(score, terms.reshape(len(score), -1)) for score, terms in flat]

    def columns(self, atom: int) -> Array:
        return self._tables[self._reader[atom]].columns

    def _local_odds(self, a: Event, b: Event, varies: Array, ignored: list[int]) -> Odds:
        table = self._tables[self._reader[a[0]]]
        sets = [given(table.owner, table.columns.searchsorted(s), value) for s, value in (a, b)]
        sensed = varies[table.columns]
        sensed[table.columns.searchsorted(ignored)] = False
        span = float(np.abs(table.circuit.score).max()) + len(table.columns)
        return Odds(table.circuit, table.owner, span, self.max_product, sets[0], sets[1], sensed)
