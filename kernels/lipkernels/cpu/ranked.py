"""The k largest gaps between a box and each weight vector, on the CPU."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lipkernels.cpu import sparse, terms
from lipkernels.cpu import tile as t
from lipkernels.cpu.panels import Array, helper, kernel, launch, load_panel, scratch, tile_range
from lipkernels.cpu.tile import ROWS


@helper
def _gap(a: Array, c: Array, panel: Array, b: int, i: int) -> Any:
    above, below = t.column(a, b, i) - t.row(panel, i), t.row(panel, i) - t.column(c, b, i)
    gap = t.larger(t.larger(above, below), t.full(0.0))
    # Either difference may be a NaN with its sign bit set, which `larger` would drop.
    either = t.magnitude(t.most_negative(above, below))
    return t.if_less(t.full(-1.0), either, gap, either)


@helper
def _sum_tile(
    a: Array, c: Array, panel: Array, coefficients: Array, stack: Array, y: Array, b: int, j: int
) -> None:
    terms.clear(stack, t.full(0.0))
    for i in range(0, len(panel), 2):
        one = _gap(a, c, panel, b, i)
        two = _gap(a, c, panel, b, i + 1) if i + 1 < len(panel) else t.full(0.0)
        terms.push_pair(stack, one, two)
    t.store(y, b, j, terms.weighted_sum(stack, coefficients))


@kernel
def _ranked_sum(
    a: Array, c: Array, w: Array, coefficients: Array, y: Array, panels: Array, stacks: Array
) -> None:
    for thread in prange(len(panels)):
        first, last, per_panel = tile_range(np.intp(thread), len(panels), len(a), len(w))
        for unit in range(first, last):
            b, j = load_panel(unit, first, per_panel, w, panels[thread])
            _sum_tile(a, c, panels[thread], coefficients, stacks[thread], y, b, j)


@helper
def _ranking_tile(
    a: Array, c: Array, panel: Array, stack: Array, places: Array, index: Array, b: int, j: int
) -> None:
    terms.clear(stack, t.full(-1.0))
    terms.clear(places, t.full(np.int32(0)))
    for i in range(len(panel)):
        terms.push_with_place(stack, places, _gap(a, c, panel, b, i), i)
    for rank in range(len(index)):
        t.store(index[rank], b, j, t.get(places, rank * ROWS))


@helper
def _farthest_tile(x: Array, panel: Array, index: Array, b: int, j: int) -> None:
    """The ranking of a point with k = 1, which fits in registers."""
    top, place = t.full(0.0), t.full(np.int32(0))
    for i in range(len(panel)):
        gap = t.magnitude(t.column(x, b, i) - t.row(panel, i))
        top, place = t.larger(top, gap), t.if_less(top, gap, t.full(np.int32(i)), place)
    t.store(index, b, j, place)


@kernel
def _ranking(
    a: Array, c: Array, w: Array, index: Array, panels: Array, stacks: Array, places: Array
) -> None:
    farthest = len(index) == 1 and a.ctypes.data == c.ctypes.data
    for thread in prange(len(panels)):
        first, last, per_panel = tile_range(np.intp(thread), len(panels), len(a), len(w))
        for unit in range(first, last):
            b, j = load_panel(unit, first, per_panel, w, panels[thread])
            if farthest:
                _farthest_tile(a, panels[thread], index[0], b, j)
            else:
                _ranking_tile(a, c, panels[thread], stacks[thread], places[thread], index, b, j)


def ranked_sum(a: Tensor, c: Tensor, w: Tensor, coefficients: Tensor) -> Tensor:
    ranks = len(coefficients)
    y = sparse.compute(sparse.RANKED_SUM, a, c, w, ranks=ranks, coefficients=coefficients)
    if y is not None:
        return y[0]
    y = a.new_empty(len(a), len(w))
    stacks = scratch(max(ranks, 2) * ROWS)
    launch(_ranked_sum, a, c, w, coefficients, y, scratch(w.shape[1]), stacks)
    return y


def ranking(a: Tensor, c: Tensor, w: Tensor, k: int) -> Tensor:
    kind = sparse.FARTHEST if k == 1 and a.data_ptr() == c.data_ptr() else sparse.RANKING
    if (index := sparse.compute(kind, a, c, w, ranks=k)) is not None:
        return index.view(torch.int32)
    index = a.new_empty(k, len(a), len(w), dtype=torch.int32)
    launch(_ranking, a, c, w, index, scratch(w.shape[1]), scratch(k * ROWS), scratch(k * ROWS))
    return index
