"""The lp distance, its gradient and the l-infinity interval, on the CPU."""

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lipkernels.cpu import tile as t
from lipkernels.cpu.panels import Array, enter, helper, kernel, launch, scratch, share
from lipkernels.cpu.tile import LANES, ROWS
from lipkernels.reference import MASK_ROWS, TINY, negligible_ratio


@helper
def _norm_tile(
    x: Array, panel: Array, kept: Array, y: Array, b: int, j: int, levels: int, floor: float
) -> None:
    top = t.full(0.0)
    for i in kept:
        top = t.larger(top, t.magnitude(t.column(x, b, i) - t.row(panel, i)))
    if levels:
        # Dividing by the largest term prevents overflow, and the floor prevents slow denormals.
        unit = t.larger(top, t.full(TINY))
        scale, total = t.full(1.0) / unit, t.full(0.0)
        for i in kept:
            term = t.magnitude((t.column(x, b, i) - t.row(panel, i)) * scale)
            term = t.larger(term, t.full(floor))
            for _ in range(levels - 1):
                term = term * term
            total = t.multiply_add(term, term, total)
        for _ in range(levels):
            total = t.sqrt(total)
        norm = t.if_less(top, t.full(TINY), top, unit * total)
        top = t.if_less(top, t.full(np.inf), norm, top)
    t.store(y, b, j, top)


@kernel
def _forward(
    x: Array, w: Array, mask: Array, y: Array, levels: int, floor: float, panels: Array
) -> None:
    for thread in prange(len(panels)):
        first, last, per_panel = share(np.intp(thread), len(panels), len(x), len(w))
        kept, count, listed = np.empty(x.shape[1], np.intp), 0, -1
        for unit in range(first, last):
            b, j = enter(unit, first, per_panel, w, panels[thread])
            group = min(b // MASK_ROWS, len(mask) - 1)
            if group != listed:
                count, listed = 0, group
                for i in range(x.shape[1]):
                    kept[count] = i
                    count += mask[group, i]
            _norm_tile(x, panels[thread], kept[:count], y, b, j, levels, floor)


@helper
def _gradient_tile(
    x: Array,
    strip: Array,
    floors: Array,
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
        ratio = (inputs - t.row(strip, j)) * t.column(scale, b, j)
        power = t.if_less(t.magnitude(ratio), t.row(floors, 0), t.full(0.0), ratio)
        if levels > 1:  # exponents 3 or 7, then e -> 4e + 3, reach p - 1 in few products
            square = power * power
            power = cube = square * power
            if levels % 2:
                power = square * square * cube
            for _ in range(levels // 2 - 1):
                power = power * power
                power = power * power * cube
        power = power * t.column(grad, b, j)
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
    floor: float,
    strips: Array,
    dstrips: Array,
) -> None:
    # Lanes run over inputs here, so each thread owns whole columns of both gradients.
    count = (x.shape[1] + LANES - 1) // LANES
    for thread in prange(len(strips)):
        strip, dstrip = strips[thread], dstrips[thread]
        floors = np.empty((1, LANES), np.float32)
        for i in range(
            np.intp(thread) * count // len(strips) * LANES,
            (np.intp(thread) + 1) * count // len(strips) * LANES,
            LANES,
        ):
            for j in range(0, len(w), ROWS):
                t.put(strip, j, t.load(w, j, i))
                t.put(dstrip, j, t.full(0.0))
            for b in range(0, len(x), ROWS):
                if b % MASK_ROWS == 0:
                    keep = mask[min(b // MASK_ROWS, len(mask) - 1)]
                    for lane in range(LANES):
                        floors[0, lane] = floor if keep[min(i + lane, len(keep) - 1)] else np.inf
                _gradient_tile(x, strip, floors, scale, grad, dx, dstrip, b, i, levels)
            for j in range(0, len(w), ROWS):
                t.store(dw, j, i, t.get(dstrip, j))


@helper
def _interval_tile(
    lower: Array, upper: Array, panel: Array, low: Array, high: Array, b: int, j: int
) -> None:
    near, far = t.full(0.0), t.full(-0.0)
    for i in range(len(panel)):
        above = t.column(lower, b, i) - t.row(panel, i)
        below = t.row(panel, i) - t.column(upper, b, i)
        near = t.larger(near, t.larger(above, below))
        far = t.most_negative(far, t.most_negative(above, below))
    # A NaN lands in `near` or in `far` according to its sign bit: give it to both.
    far = t.larger(t.magnitude(far), near)
    t.store(low, b, j, t.if_less(t.full(-1.0), far, near, far))
    t.store(high, b, j, far)


@kernel
def _interval(lower: Array, upper: Array, w: Array, low: Array, high: Array, panels: Array) -> None:
    for thread in prange(len(panels)):
        first, last, per_panel = share(np.intp(thread), len(panels), len(lower), len(w))
        for unit in range(first, last):
            b, j = enter(unit, first, per_panel, w, panels[thread])
            _interval_tile(lower, upper, panels[thread], low, high, b, j)


def _or_all(mask: Tensor | None, x: Tensor) -> Tensor:
    return x.new_ones(1, x.shape[1], dtype=torch.bool) if mask is None else mask


def distance(x: Tensor, w: Tensor, p: float, mask: Tensor | None) -> Tensor:
    y = x.new_empty(len(x), len(w))
    levels = 0 if math.isinf(p) else int(math.log2(p))
    launch(_forward, x, w, _or_all(mask, x), y, levels, negligible_ratio(p), scratch(x.shape[1]))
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
) -> tuple[Tensor, Tensor]:
    dx, dw = torch.empty_like(x), torch.empty_like(w)  # the second gradient is nearly free here
    if len(x) % ROWS:  # rows past the batch must add nothing to the weights' gradient
        scale, grad = (torch.nn.functional.pad(a, (0, 0, 0, 1)) for a in (scale, grad))
    rows = len(w) + ROWS
    launch(
        _backward,
        x,
        w,
        _or_all(mask, x),
        scale,
        grad,
        dx,
        dw,
        int(math.log2(p)),
        negligible_ratio(p),
        scratch(rows),
        scratch(rows),
    )
    return dx, dw


def interval(lower: Tensor, upper: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    low, high = lower.new_empty(len(lower), len(w)), lower.new_empty(len(lower), len(w))
    launch(_interval, lower, upper, w, low, high, scratch(w.shape[1]))
    return low, high
