"""The lp distance, its gradient and the l-infinity interval, on the CPU."""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lipkernels.cpu import direct, sparse, sparse_gradient, terms
from lipkernels.cpu import tile as t
from lipkernels.cpu.machine import FLUSH_TO_ZERO, swap_flushing
from lipkernels.cpu.panels import Array, helper, kernel, launch, load_panel, scratch, tile_range
from lipkernels.cpu.tile import LANES, ROWS
from lipkernels.reference import MASK_ROWS, TINY

_UNSCALED_LEVELS = 4  # up to p = 16, the powers of ordinary distances fit float32


@helper
def _largest(x: Array, panel: Array, kept: Array | range, b: int) -> Any:
    top = t.full(0.0)
    for i in kept:
        top = t.larger(top, t.magnitude(t.column(x, b, i) - t.row(panel, i)))
    return top


@helper
def _powers(x: Array, panel: Array, kept: Array, b: int, levels: int, scale: Any) -> Any:
    """The sum of ((x - w) * scale)^p. The scale may be None."""
    total = t.full(0.0)
    for i in kept:
        term = t.column(x, b, i) - t.row(panel, i)
        if scale is not None:
            term = term * scale
        total = terms.add_power(total, term, levels)
    return total


@helper
def _norm(x: Array, panel: Array, kept: Array, b: int, levels: int, guess: Any) -> Any:
    """One pass if the powers fit float32 in units of `guess`; else a pass finds the right unit."""
    if levels <= _UNSCALED_LEVELS:
        guess, total = t.full(1.0), _powers(x, panel, kept, b, levels, None)
    else:
        total = _powers(x, panel, kept, b, levels, t.full(1.0) / guess)
    least, infinity = t.full(terms.LEAST_TOTAL), t.full(np.inf)
    one_pass = guess * terms.root(total, levels)
    if t.all_less(least, total) and t.all_less(total, infinity):
        return one_pass
    top = _largest(x, panel, kept, b)
    unit = t.larger(top, t.full(TINY))
    # The reciprocal of a huge unit is denormal, and must survive.
    mode = swap_flushing(FLUSH_TO_ZERO if t.all_less(unit, t.full(1 / TINY)) else 0)
    norm = unit * terms.root(_powers(x, panel, kept, b, levels, t.full(1.0) / unit), levels)
    swap_flushing(mode)
    norm = t.if_less(top, infinity, t.if_less(top, t.full(TINY), top, norm), top)
    return t.if_less(least, total, t.if_less(total, infinity, one_pass, norm), norm)


@helper
def _guess_distance(panel: Array, spread: float) -> Any:
    """A guess at each neuron's distances, from its largest weight and the inputs' usual size."""
    top = t.full(0.0)
    for i in range(len(panel)):
        top = t.larger(top, t.magnitude(t.row(panel, i)))
    return top + t.full(spread)


@kernel
def _forward(x: Array, w: Array, mask: Array, y: Array, levels: int, panels: Array) -> None:
    for thread in prange(len(panels)):
        _forward_tiles(x, w, mask, y, levels, panels, np.intp(thread))


@helper
def _forward_tiles(
    x: Array, w: Array, mask: Array, y: Array, levels: int, panels: Array, thread: int
) -> None:
    first, last, per_panel = tile_range(thread, len(panels), len(x), len(w))
    kept, count, listed = np.empty(x.shape[1], np.intp), 0, -1
    panel, guess = panels[thread], t.full(1.0)
    mode = swap_flushing(FLUSH_TO_ZERO if levels else 0)
    for unit in range(first, last):
        b, j = load_panel(unit, first, per_panel, w, panel)
        group = min(b // MASK_ROWS, len(mask) - 1)
        if group != listed:
            count, listed = 0, group
            for i in range(x.shape[1]):
                kept[count] = i
                count += mask[group, i]
        if levels > _UNSCALED_LEVELS and (b == 0 or unit == first):
            guess = _guess_distance(panel, 0.5)
        if levels:
            t.store(y, b, j, _norm(x, panel, kept[:count], b, levels, guess))
        else:
            t.store(y, b, j, _largest(x, panel, range(len(panel)), b))
    swap_flushing(mode)


@helper
def _gradient_tile(
    x: Array,
    strip: Array,
    keep: Any,
    scale: Array,
    grad: Array,
    dx: Array,
    dstrip: Array,
    b: int,
    i: int,
    levels: int,
) -> None:
    inputs, total = t.load(x, b, i), t.full(0.0)
    for j in range(scale.shape[1]):
        power = (inputs - t.row(strip, j)) * t.column(scale, b, j)
        if keep is not None:
            power = t.if_less(t.full(0.0), t.row(keep, 0), power, t.full(0.0))
        power = terms.odd_power(power, levels) * t.column(grad, b, j)
        total = total + power
        t.subtract_rows(dstrip, j, power)
    t.store(dx, b, i, total)


@kernel
def _backward(
    x: Array,
    w: Array,
    mask: Array,
    scale: Array,
    grad: Array,
    dx: Array,
    dw: Array,
    levels: int,
    strips: Array,
    dstrips: Array,
) -> None:
    # Lanes run over inputs here, so each thread owns whole columns of both gradients.
    count, masked = (x.shape[1] + LANES - 1) // LANES, not mask.all()
    for thread in prange(len(strips)):
        strip, dstrip = strips[thread], dstrips[thread]
        keep, mode = np.empty((1, LANES), np.float32), swap_flushing(FLUSH_TO_ZERO)
        for i in range(
            np.intp(thread) * count // len(strips) * LANES,
            (np.intp(thread) + 1) * count // len(strips) * LANES,
            LANES,
        ):
            for j in range(0, len(w), ROWS):
                t.put(strip, j, t.load(w, j, i))
                t.put(dstrip, j, t.full(0.0))
            for b in range(0, len(x), ROWS):
                if not masked:
                    _gradient_tile(x, strip, None, scale, grad, dx, dstrip, b, i, levels)
                    continue
                for lane in range(LANES):
                    keep[0, lane] = mask[b // MASK_ROWS, min(i + lane, x.shape[1] - 1)]
                _gradient_tile(x, strip, keep, scale, grad, dx, dstrip, b, i, levels)
            for j in range(0, len(w), ROWS):
                t.store(dw, j, i, t.get(dstrip, j))
        swap_flushing(mode)


@helper
def _interval_tile(
    lower: Array, upper: Array, panel: Array, low: Array, high: Array, b: int, j: int
) -> None:
    near, far = t.full(0.0), t.full(-0.0)
    for i in range(len(panel)):
        near, far = terms.widen(near, far, t.column(lower, b, i) - t.row(panel, i))
        near, far = terms.widen(near, far, t.row(panel, i) - t.column(upper, b, i))
    # A NaN lands in `near` or in `far` according to its sign bit: give it to both.
    far = t.larger(t.magnitude(far), near)
    t.store(low, b, j, t.if_less(t.full(-1.0), far, near, far))
    t.store(high, b, j, far)


@kernel
def _interval(lower: Array, upper: Array, w: Array, low: Array, high: Array, panels: Array) -> None:
    for thread in prange(len(panels)):
        first, last, per_panel = tile_range(np.intp(thread), len(panels), len(lower), len(w))
        for unit in range(first, last):
            b, j = load_panel(unit, first, per_panel, w, panels[thread])
            _interval_tile(lower, upper, panels[thread], low, high, b, j)


def _or_all(mask: Tensor | None, x: Tensor) -> Tensor:
    return x.new_ones(1, x.shape[1], dtype=torch.bool) if mask is None else mask


def distance(x: Tensor, w: Tensor, p: float, mask: Tensor | None, tolerance: float) -> Tensor:
    if p == math.inf and (y := direct.distance(x, w)) is not None:
        return y
    if p == math.inf:
        y = sparse.compute(sparse.LARGEST, x, x, w)
    else:
        y = sparse.compute(sparse.NORM, x, x, w, p=p, mask=mask, tolerance=tolerance)
    if y is not None:
        return y[0]
    y = x.new_empty(len(x), len(w))
    levels = 0 if math.isinf(p) else int(math.log2(p))
    launch(_forward, x, w, _or_all(mask, x), y, levels, scratch(x.shape[1]))
    return y


def distance_backward(
    x: Tensor,
    w: Tensor,
    scale: Tensor,
    grad: Tensor,
    p: float,
    mask: Tensor | None,
    need_x: bool,
    need_w: bool,
    tolerance: float,
) -> tuple[Tensor, Tensor]:
    if found := sparse_gradient.gradients(x, w, scale, grad, p, mask, need_x, need_w, tolerance):
        return found
    dx, dw = torch.empty_like(x), torch.empty_like(w)  # the second gradient is nearly free here
    if len(x) % ROWS:  # rows past the batch must add nothing to the weights' gradient
        scale, grad = (torch.nn.functional.pad(a, (0, 0, 0, 1)) for a in (scale, grad))
    rows = len(w) + ROWS
    levels, strips = int(math.log2(p)), (scratch(rows), scratch(rows))
    launch(_backward, x, w, _or_all(mask, x), scale, grad, dx, dw, levels, *strips)
    return dx, dw


def interval(lower: Tensor, upper: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    if (ends := sparse.compute(sparse.INTERVAL, lower, upper, w)) is not None:
        return ends[0], ends[1]
    low, high = lower.new_empty(len(lower), len(w)), lower.new_empty(len(lower), len(w))
    launch(_interval, lower, upper, w, low, high, scratch(w.shape[1]))
    return low, high
