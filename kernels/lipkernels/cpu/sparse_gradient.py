"""The lp distance's gradient, over only the inputs whose terms can matter."""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lipkernels.cpu import cost, selection, terms
from lipkernels.cpu import tile as t
from lipkernels.cpu.blocks import HUGE, difference, groups, transposed, workspace, write_back
from lipkernels.cpu.machine import FLUSH_TO_ZERO, swap_flushing
from lipkernels.cpu.panels import Array, inline, kernel, launch, leaf, threads
from lipkernels.cpu.tile import BLOCK, WIDTH

_STRIP = 512  # inputs at a time, so that their values and gradients stay in the second-level cache


@leaf
def _select(
    w: Array, ends: Array, cuts: Array, first: int, last: int, reach: Array, lists: Any
) -> bool:
    """List each neuron's inputs among first to last. False if a weight is NaN or not under HUGE."""
    starts, kept, weights, sums = lists
    lows, highs, starts[0] = ends[0, first:last], ends[1, first:last], 0
    for i in range(last - first, reach.shape[1]):
        reach[0, i] = -1
    for j in range(len(w)):
        selection.prefetch_weights(w, j + 2, first, last)
        own = w[j, first:last]
        if not selection.find_reach(own, lows, highs, reach[0]) < HUGE:
            return False
        count = selection.select(reach, cuts[j:], last - first, kept[starts[j] :])
        starts[j + 1] = starts[j] + count
        for n in range(np.uintp(starts[j]), np.uintp(starts[j + 1])):
            weights[n], sums[n] = own[np.uintp(kept[n])], 0
    return True


@inline
def _add_terms(
    x: Array, scale: Array, grad: Array, job: Any, masked: bool, lists: Any, work: Any
) -> None:
    """One block's terms, added to `tiles` by input, and to `sums` by weight."""
    (levels, need_w), (starts, kept, weights, sums), (tiles, parts) = job, lists, work
    for j in range(len(scale)):
        start, stop, unit = np.uintp(starts[j]), np.uintp(starts[j + 1]), t.get(scale, j)
        for n in range(start, stop):
            gap = difference(x, kept[n], weights[n], masked)
            term = terms.odd_power(gap * unit, levels) * t.get(grad, j)
            t.put(tiles, kept[n], t.get(tiles, kept[n]) + term)
            if need_w:
                t.put_sum(parts, n - start, term)
        for n in range(start, stop if need_w else start):  # in a loop of their own, these overlap
            sums[n] += t.row_sum(parts, n - start)


@leaf
def _strip(job: Any, data: Any, first: int, last: int, lists: Any, work: Any) -> None:
    """The gradients for inputs first to last."""
    (levels, masked), (x, scale, grad, dx, dw), tiles = job, data, work[0]
    for block in range(len(x)):
        for i in range(last - first):
            t.put(tiles, i, t.full(0.0))
        values, task = x[block, first:last], (levels, len(dw) > 0)
        if masked:  # as a constant, the flag costs nothing in the inner loop
            _add_terms(values, scale[block], grad[block], task, True, lists, work)
        else:
            _add_terms(values, scale[block], grad[block], task, False, lists, work)
        if len(dx):
            write_back(tiles[: last - first], dx, block * BLOCK, first)
    starts, kept, _, sums = lists
    for j in range(len(dw)):
        selection.prefetch_weights(dw, j + 2, first, last)
        for n in range(np.uintp(starts[j]), np.uintp(starts[j + 1])):
            dw[j, np.uintp(first + kept[n])] -= sums[n]


@kernel
def _backward(
    levels: int,
    masked: bool,
    x: Array,
    ends: Array,
    w: Array,
    cuts: Array,
    scale: Array,
    grad: Array,
    dx: Array,
    dw: Array,
    reach: Array,
    starts: Array,
    kept: Array,
    listed: Array,
    tiles: Array,
    parts: Array,
) -> bool:
    # Each thread owns whole columns of both gradients, so their sums have one order.
    count, vectors, failed = len(reach), (w.shape[1] + WIDTH - 1) // WIDTH, 0
    strips = count * ((w.shape[1] + count * _STRIP - 1) // (count * _STRIP))
    for thread in prange(count):
        own, mode = np.intp(thread), swap_flushing(FLUSH_TO_ZERO)
        for strip in range(own, strips, count):
            first = strip * vectors // strips * WIDTH
            last = min((strip + 1) * vectors // strips * WIDTH, w.shape[1])
            lists = starts[own], kept[own], listed[own, 0], listed[own, 1]
            if _select(w, ends, cuts, first, last, reach[own], lists):
                work = tiles[own], parts[own]
                _strip((levels, masked), (x, scale, grad, dx, dw), first, last, lists, work)
            else:
                failed += 1
        swap_flushing(mode)
    return not failed


def gradients(
    x: Tensor,
    w: Tensor,
    scale: Tensor,
    grad: Tensor,
    p: float,
    mask: Tensor | None,
    need_x: bool,
    need_w: bool,
    tolerance: float,
) -> tuple[Tensor, Tensor] | None:
    """`reference.distance_backward`, or None where the dense kernel is faster or meets a NaN."""
    levels, ratio, count = int(math.log2(p)), tolerance ** (1 / p), threads()
    if not cost.pays(x, x, w, 1 + 0.7 * levels, ratio=ratio):
        return None
    dx, dw = torch.empty_like(x), torch.zeros_like(w) if need_w else torch.empty_like(w)
    room = len(w) * min(_STRIP, x.shape[1] // count + 2 * WIDTH) + selection.SPARE
    scratch = (
        workspace("reach", count, 1, selection.padded(_STRIP)),
        workspace("starts", count, len(w) + 1, dtype=np.intp),
        workspace("kept", count, room, dtype=np.int32),
        workspace("weights", count, 2, room),
        workspace("tiles", count, _STRIP, BLOCK),
        workspace("stacks", count, _STRIP, WIDTH),
    )
    for rows in groups(*x.shape):
        inputs, scales = transposed("a", x, rows, mask), transposed("c", scale, rows)
        if not (inputs and scales and (weights := transposed("grad", grad, rows))):
            return None
        grads, samples = weights.values, (rows.stop - rows.start - 1) % BLOCK + 1
        grads[-1, :, samples:] = 0  # the copies of the last sample
        with np.errstate(divide="ignore", over="ignore"):
            cuts = np.float32(ratio) / scales.ends[1]
        data = *inputs, w, cuts, scales.values, grads
        wanted = dx[rows if need_x else slice(0)], dw[: len(w) * need_w]
        if not launch(_backward, levels, mask is not None, *data, *wanted, *scratch):
            return None
    return dx, dw
