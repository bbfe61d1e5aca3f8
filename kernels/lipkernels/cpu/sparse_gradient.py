"""The lp distance's gradient, over only the inputs whose terms can matter."""

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lipkernels.cpu import cost, selection, terms
from lipkernels.cpu import tile as t
from lipkernels.cpu.blocks import HUGE, difference, groups, transposed, workspace, write_back
from lipkernels.cpu.machine import FLUSH_TO_ZERO, swap_flushing
from lipkernels.cpu.panels import Array, kernel, launch, leaf, threads
from lipkernels.cpu.tile import BLOCK, WIDTH

_STRIP = 512  # inputs at a time, so that their values and gradients stay in the second-level cache


@leaf
def _strip(
    x: Array,
    ends: Array,
    w: Array,
    scale: Array,
    grad: Array,
    dx: Array,
    dw: Array,
    levels: int,
    ratio: float,
    masked: bool,
    first: int,
    last: int,
    reach: Array,
    kept: Array,
    tiles: Array,
) -> bool:
    """The gradients for inputs first to last. False if a weight is NaN or not under HUGE."""
    lows, highs, cut = ends[0, first:last], ends[1, first:last], reach[1]
    for i in range(last - first, reach.shape[1]):
        reach[0, i] = -1
    for block in range(len(x)):
        values = x[block, first:last]
        for i in range(last - first):
            t.put(tiles, i, t.full(0.0))
        for j in range(len(w)):
            weights = w[j, first:last]
            if not selection.find_reach(weights, lows, highs, reach[0]) < HUGE:
                return False
            cut[0] = ratio / t.greatest(t.get(scale[block], j))
            for i in kept[: selection.select(reach[:1], cut, last - first, kept)]:
                gap = difference(values, i, weights[np.uintp(i)], masked)
                power = terms.odd_power(gap * t.get(scale[block], j), levels) * t.get(
                    grad[block], j
                )
                t.put(tiles, i, t.get(tiles, i) + power)
                if len(dw):
                    dw[j, np.uintp(first + i)] -= t.total(power)
        if len(dx):
            write_back(tiles[: last - first], dx, block * BLOCK, first)
    return True


@kernel
def _backward(
    x: Array,
    ends: Array,
    w: Array,
    scale: Array,
    grad: Array,
    dx: Array,
    dw: Array,
    levels: int,
    ratio: float,
    masked: bool,
    reach: Array,
    kept: Array,
    tiles: Array,
) -> bool:
    # Each thread owns whole columns of both gradients, so their sums have one order.
    count, vectors, failed = len(reach), (w.shape[1] + WIDTH - 1) // WIDTH, 0
    strips = count * ((w.shape[1] + count * _STRIP - 1) // (count * _STRIP))
    for thread in prange(count):
        mode = swap_flushing(FLUSH_TO_ZERO)
        for strip in range(np.intp(thread), strips, count):
            first = strip * vectors // strips * WIDTH
            last = min((strip + 1) * vectors // strips * WIDTH, w.shape[1])
            failed += not _strip(
                x,
                ends,
                w,
                scale,
                grad,
                dx,
                dw,
                levels,
                ratio,
                masked,
                first,
                last,
                reach[thread],
                kept[thread],
                tiles[thread],
            )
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
    scratch = (
        workspace("reach", count, 2, selection.padded(_STRIP)),
        workspace("kept", count, _STRIP + selection.SPARE, dtype=np.int32),
        workspace("tiles", count, _STRIP, BLOCK),
    )
    for rows in groups(x):
        inputs, scales = transposed("a", x, rows, mask), transposed("c", scale, rows)
        if not (inputs and scales and (weights := transposed("grad", grad, rows))):
            return None
        grads = weights.values
        grads[-1, :, (rows.stop - rows.start - 1) % BLOCK + 1 :] = (
            0  # the copies of the last sample
        )
        wanted = dx[rows if need_x else slice(0)], dw[: len(w) * need_w]
        options = levels, np.float32(ratio), mask is not None
        if not launch(_backward, *inputs, w, scales.values, grads, *wanted, *options, *scratch):
            return None
    return dx, dw
