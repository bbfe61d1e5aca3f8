"""Bounds each log-odds on the full junction tree, or on one clique with interval messages."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.reasoning.odds import Method, Odds
from lipsense.reasoning.propagation import MAX_STATES, Event, Propagation
from lipsense.reasoning.tree import JunctionTree, as_array
from lipsense.reasoning.zones import Zones

# Costs count the table rows that are visited for one sample.
AFFORDABLE_COST = 1 << 17
MAX_EXACT_COST = 1 << 28
_WHOLE_TREE_COST = 1 << 16  # in one Lagrangian step of every odds
_LAGRANGIAN_PASSES = 400  # over all rows, for bounds through messages
_MESSAGE_COST = 1 << 21  # in one Lagrangian step of every message
Pair = tuple[Event, Event]


class Bounder:
    """Bounds log(P(a) / P(b)) for pairs of events (a, b). The hard rules must allow each event."""

    def __init__(
        self, tree: JunctionTree, sensors: Sequence[int], max_product: bool = False
    ) -> None:
        self.tree, self.max_product = tree, max_product
        self._sensed = np.zeros(len(tree.owner), bool)
        self._sensed[list(sensors)] = True
        self._local: dict[Pair, Odds | None] = {}

    @functools.cached_property
    def _propagation(self) -> Propagation:
        return Propagation(self.tree, self._sensed, self.max_product)

    @property
    def lossless(self) -> bool:
        """Whether the intervals of the tree's messages lose nothing."""
        return self._propagation.lossless

    @property
    def messages_affordable(self) -> bool:
        """Whether the messages have few enough states for each to be bounded."""
        return sum(len(t.slots) * len(t.keys) for t in self.tree.tables[:-1]) <= _MESSAGE_COST

    @functools.cached_property
    def zones(self) -> Zones:
        return Zones(self._propagation)

    def exact_cost(self, pairs: Sequence[Pair]) -> int:
        """The table rows that exact bounds visit for one sample. Counting stops past the limit."""
        local = self._locals(pairs) if self._propagation.lossless else [None] * len(pairs)
        cost = 0
        if any(local):
            messages = self._propagation.schedule.messages
            cost = sum(message.rise.exact_cost + message.fall.exact_cost for message in messages)
        for pair, odds in zip(pairs, local, strict=True):
            if cost <= MAX_EXACT_COST:
                cost += (odds or self._whole(pair)).exact_cost
        return cost

    def best_method(self, pairs: Sequence[Pair]) -> str:
        limit = min(max(AFFORDABLE_COST, _LAGRANGIAN_PASSES * self.tree.rows), MAX_EXACT_COST)
        return "exact" if self.exact_cost(pairs) <= limit else "lagrangian"

    def lower_bounds(
        self, pairs: Sequence[Pair], lower: Tensor, upper: Tensor, method: Method
    ) -> Tensor:
        """Lower bounds [batch, pairs] on the log-odds, over a box of logits [batch, atoms]."""
        exact, propagation, tree = method.name == "exact", self._propagation, self.tree
        if exact and self.exact_cost(pairs) > MAX_EXACT_COST:
            raise InputError(
                f"exact bounds would visit more than {MAX_EXACT_COST} table rows a sample; "
                "use the method 'lagrangian'"
            )
        extra = (0, 0), (0, len(tree.owner) - tree.atoms)
        low, high = (np.pad(as_array(end), extra) for end in (lower, upper))
        local = self._locals(pairs) if propagation.lossless or not exact else [None] * len(pairs)
        shared = propagation.propagate(low, high, method) if any(local) else (low, high)
        cheap = len(tree.tables) > 1 and len(pairs) * tree.rows <= _WHOLE_TREE_COST
        also_whole = not exact and (cheap or (method.branches and not propagation.lossless))
        found = np.full((len(pairs), len(low)), -np.inf)
        for best, pair, odds in zip(found, pairs, local, strict=True):
            if odds:
                columns = propagation.columns(pair[0][0])
                best[:] = odds.lower_bound(shared[0][:, columns], shared[1][:, columns], method)
            if also_whole or not odds:
                np.maximum(best, self._whole(pair).lower_bound(low, high, method), out=best)
        return torch.from_numpy(found.T).to(lower.device)

    def _locals(self, pairs: Sequence[Pair]) -> list[Odds | None]:
        if sum(len(self._propagation.columns(a[0])) for a, _ in pairs) > MAX_STATES:
            raise InputError("that is too many bounds on tables this wide; ask for fewer atoms")
        self._local |= {p: self._propagation.odds(*p) for p in pairs if p not in self._local}
        return [self._local[pair] for pair in pairs]

    def _whole(self, pair: Pair) -> Odds:
        tree = self.tree
        a, b = (tree.given(*event) for event in pair)
        return Odds(tree.circuit, tree.owner, tree.span, self.max_product, a, b, self._sensed)
