"""Chooses the order in which variables are summed out, and so the tables of inference."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class Clique:
    """A junction tree's node. `owned` variables are summed out in it; `shared` is its separator."""

    owned: list[int]
    shared: frozenset[int] = frozenset()
    children: list["Clique"] = field(default_factory=list)

    @property
    def variables(self) -> frozenset[int]:
        return self.shared.union(self.owned)


def eliminate(
    sizes: Sequence[int], scopes: Iterable[frozenset[int]]
) -> Iterator[tuple[int, frozenset[int]]]:
    """Yields each variable with its remaining neighbours, in greedy min-weight elimination order.

    A step is yielded before it links those neighbours, so the caller can stop at a large one.
    """
    costs = [round(1000 * math.log(size)) for size in sizes]
    near: list[set[int]] = [{variable} for variable in range(len(sizes))]
    load = list(costs)

    def link(scope: frozenset[int]) -> None:
        for variable in scope:
            added = scope - near[variable]
            near[variable] |= added
            load[variable] += sum(costs[other] for other in added)

    for scope in scopes:
        link(scope)
    heap = sorted((cost, variable) for variable, cost in enumerate(load))
    while heap:
        cost, variable = heapq.heappop(heap)
        if cost != load[variable] or not near[variable]:
            continue
        neighbours = frozenset(near[variable] - {variable})
        yield variable, neighbours
        near[variable].clear()
        link(neighbours)
        for other in neighbours:
            near[other].remove(variable)
            load[other] -= costs[variable]
            heapq.heappush(heap, (load[other], other))


def cliques_of(steps: Sequence[tuple[int, frozenset[int]]]) -> list[Clique]:
    """The junction tree's maximal cliques, children first. The root, last, has no variables."""
    turn = {variable: index for index, (variable, _) in enumerate(steps)}
    waiting: dict[int | None, list[Clique]] = {}
    ordered: dict[Clique, None] = {}
    for variable, neighbours in steps:
        children = waiting.pop(variable, [])
        clique = next((c for c in children if len(c.shared) > len(neighbours)), None) or Clique([])
        clique.owned.append(variable)
        clique.shared = neighbours
        clique.children += [child for child in children if child is not clique]
        ordered[clique] = ordered.pop(clique, None)
        waiting.setdefault(min(neighbours, key=turn.__getitem__, default=None), []).append(clique)
    return [*ordered, Clique([], children=waiting.get(None, []))]
