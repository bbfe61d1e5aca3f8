"""Variable elimination as a circuit.

`value` holds the inputs, then the nodes. A row's score is its own plus the values that it lists.
A node is the log-sum-exp of its rows or, if `max_product`, their maximum. The last node is
the root.
"""

import functools
import pkgutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

Array = np.ndarray[Any, Any]
_WORTH_THREADS = 100_000  # rows visited


class Circuit(NamedTuple):
    first: Array  # [nodes + 1]: where each node's rows begin
    start: Array  # [rows + 1]: where each row's terms begin
    terms: Array  # positions in `value`
    score: Array  # [rows]

    @classmethod
    def of(cls, first: Array, tables: list[Array], score: Array) -> "Circuit":
        """Each table is [rows, terms]."""
        lengths = [np.full(len(terms), terms.shape[1]) for terms in tables]
        start = np.concatenate([[0], *lengths]).cumsum()
        parts = first, start, np.concatenate([terms.ravel() for terms in tables])
        return cls(*(part.astype(np.uint32) for part in parts), score)  # type: ignore[call-arg]


@functools.cache
def _kernel(name: str) -> Callable[..., Any]:
    return pkgutil.resolve_name(f"lipsense.reasoning.{name}")


def over_samples(name: str, work: int, fixed: tuple, *batched: Array) -> list[Any]:
    """Calls the Numba function "module:function" on a batch, and returns each part's result.

    The batch is split over torch's threads if `work`, the rows visited for one sample, is large.
    """
    kernel = _kernel(name)
    threads = min(torch.get_num_threads(), len(batched[0]))
    if threads < 2 or work * len(batched[0]) < _WORTH_THREADS:
        return [kernel(*fixed, *batched)]
    parts = zip(*(np.array_split(array, threads) for array in batched), strict=True)
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda part: kernel(*fixed, *part), parts))


def used_by_worlds(c: Circuit, allowed: Array) -> tuple[Array, Array]:
    """Boolean arrays: the inputs and the rows that some world of allowed inputs uses."""
    used, rows = np.zeros(len(allowed) + len(c.first) - 1, bool), np.empty(len(c.score), bool)
    used[: len(allowed)] = allowed
    _kernel("passes:support")(c, used, rows)
    return used[: len(allowed)], rows


def settled(c: Circuit, owner: Array, allowed: Array) -> Array:
    """1 for an input that every world uses, -1 where none does, else 0.

    A world uses exactly one of the inputs that share an `owner`.
    """
    used = used_by_worlds(c, allowed)[0]
    return np.where(used, np.bincount(owner, used)[owner] == 1, -1)
