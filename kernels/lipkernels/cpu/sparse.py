"""Distances over only the inputs that can matter. Vectors run along the batch.

Each neuron lists the inputs whose reach is at least its cut (see `selection`), and computes a block
of samples from those. If a result is under the cut, an input that was left out might have beaten
it: the cut drops below that result, and the block is computed again. So a result stands only when
every input that was left out is smaller, whatever the first cut was.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import prange
from torch import Tensor

from lipkernels.cpu import cost, selection, terms
from lipkernels.cpu import tile as t
from lipkernels.cpu.blocks import (
    HUGE,
    Blocks,
    difference,
    groups,
    transposed,
    workspace,
    write_back,
)
from lipkernels.cpu.machine import FLUSH_TO_ZERO, swap_flushing
from lipkernels.cpu.panels import Array, inline, kernel, launch, leaf, threads
from lipkernels.cpu.tile import BLOCK, LANES, ROWS, WIDTH
from lipkernels.reference import TINY

LARGEST, FARTHEST, INTERVAL, RANKED_SUM, RANKING, NORM = range(6)
_CYCLES = {LARGEST: 0.8, FARTHEST: 1.5, INTERVAL: 2, NORM: 0.5}  # for a vector of pairs, if dense
_FEWEST = 4  # inputs in a first list
_NO_VALUES, _ONE = np.empty(0, np.float32), np.float32(1)
_SLACK = np.float32(0.04)  # a cut drops this share further, so that it seldom drops again


@inline
def _largest(x: Array, kept: Array, weights: Array) -> Any:
    top = t.full(0.0)
    for n in range(len(kept)):
        top = t.larger(top, t.magnitude(t.get(x, kept[n]) - t.full(weights[n])))
    return top


@inline
def _farthest(x: Array, kept: Array, weights: Array) -> tuple[Any, Any]:
    top, place = t.full(0.0), t.full(np.int32(0))
    for n in range(len(kept)):
        gap = t.magnitude(t.get(x, kept[n]) - t.full(weights[n]))
        top, place = t.larger(top, gap), t.if_less(top, gap, t.full(kept[n]), place)
    return top, place


@inline
def _interval(lower: Array, upper: Array, kept: Array, weights: Array) -> tuple[Any, Any]:
    near, far = t.full(0.0), t.full(-0.0)
    for n in range(len(kept)):
        near, far = terms.widen(near, far, t.get(lower, kept[n]) - t.full(weights[n]))
        near, far = terms.widen(near, far, t.full(weights[n]) - t.get(upper, kept[n]))
    return near, t.larger(t.magnitude(far), near)


@inline
def _gap(a: Array, c: Array, i: int, weight: float) -> Any:
    above, below = t.get(a, i) - t.full(weight), t.full(weight) - t.get(c, i)
    return t.larger(t.larger(above, below), t.full(0.0))


@inline
def _stack_gaps(a: Array, c: Array, kept: Array, weights: Array, stack: Array) -> None:
    terms.clear(stack, t.full(0.0))
    for n in range(0, len(kept), 2):
        two = _gap(a, c, kept[n + 1], weights[n + 1]) if n + 1 < len(kept) else t.full(0.0)
        terms.push_pair(stack, _gap(a, c, kept[n], weights[n]), two)


@inline
def _any_norm(
    x: Array, kept: Array, weights: Array, levels: int, masked: bool, reach: float
) -> Any:
    """In units of the largest reach, or of each sample's largest gap where those underflow."""
    unit, total = t.full(reach), t.full(0.0)
    for again in range(levels > 6, 2):
        if again:
            unit = t.full(0.0)
            for n in range(len(kept)):
                unit = t.larger(unit, t.magnitude(difference(x, kept[n], weights[n], masked)))
        scale, total = t.full(1.0) / t.larger(unit, t.full(TINY)), t.full(0.0)
        for n in range(len(kept)):
            term = difference(x, kept[n], weights[n], masked) * scale
            total = terms.add_power(total, term, levels)
        if t.all_less(t.full(terms.LEAST_TOTAL), total):
            break
    return t.if_less(unit, t.full(TINY), unit, unit * terms.root(total, levels))


@leaf
def _norm(x: Array, kept: Array, weights: Array, levels: int, masked: bool, reach: float) -> Any:
    if masked:  # as a constant, the flag costs nothing in the inner loops
        return _any_norm(x, kept, weights, levels, True, reach)
    return _any_norm(x, kept, weights, levels, False, reach)


@inline
def _compute(
    job: Any, a: Array, c: Array, kept: Array, weights: Array, reach: float, work: Any
) -> tuple[float, float]:
    """Put one neuron's results in tiles[:, row]. Return each end's least gap that counts."""
    (kind, coefficients, levels, masked, ratio), (tiles, stack, places, row) = job, work
    if kind == INTERVAL:
        near, far = _interval(a, c, kept, weights)
        t.put(tiles[0], row, near)
        t.put(tiles[1], row, far)
        return t.least(near), t.least(far)
    if kind == LARGEST:
        result = last = _largest(a, kept, weights)
    elif kind == FARTHEST:
        last, result = _farthest(a, kept, weights)
    elif kind == NORM:
        result = _norm(a, kept, weights, levels, masked, reach)
        last = result * t.full(ratio)
        if len(tiles) > 1:
            top = _largest(a, kept, weights)
            t.put(tiles[1], row, top)
            last = t.smaller(last, top)
    elif kind == RANKED_SUM:
        _stack_gaps(a, c, kept, weights, stack)
        result = terms.weighted_sum(stack, coefficients)
        last = t.get(stack, (len(coefficients) - 1) * ROWS)
    else:
        terms.clear(stack, t.full(-1.0))
        for n in range(len(kept)):
            terms.push_with_place(stack, places, _gap(a, c, kept[n], weights[n]), kept[n])
        for rank in range(1, len(tiles)):
            t.put(tiles[rank], row, t.get(places, rank * ROWS))
        result = t.get(places, 0)
        last = t.larger(t.get(stack, (len(tiles) - 1) * ROWS), t.full(0.0))
    t.put(tiles[0], row, result)
    return t.least(last), t.least(last)


@inline
def _lower(cuts: Array, floors: Any, tops: Array, ends: int) -> bool:
    """Drop each cut that is above its floor to below it. Return whether any was."""
    dropped = False
    for end in range(ends):
        if floors[end] < cuts[end]:
            slack = _SLACK * max(tops[end] - floors[end], np.float32(0))
            cuts[end], dropped = max(floors[end] - slack, np.float32(0)), True
    return dropped


@inline
def _pass_on(result: Any, bias: float, values: Array, ends: Array, block: int, j: int) -> None:
    """Store neuron j's outputs as the next layer's input j, and keep its range."""
    t.put(values[block], j, result + t.full(bias))
    low, high = t.least(result) + bias, t.greatest(result) + bias
    if not block or low < ends[0, j]:
        ends[0, j] = low
    if not block or high > ends[1, j]:
        ends[1, j] = high


@leaf
def _sweep(job: Any, data: Any, to: Any, neurons: Any, scratch: Any, first: int, last: int) -> bool:
    """Compute neurons first to last. False if a weight is NaN or not under HUGE.

    Their lists lie end to end in `lists`, and are made again from their cuts once that is full.
    Inside a stack it returns False then, since the dense kernel is faster.
    """
    (a, c, w, lows, highs), (cuts, tops, spans) = data, neurons
    out, offset, bias, onward, onward_ends = to
    reach, lists, weights, tiles, stack, places = scratch
    inputs, ends, used = w.shape[1], len(lows), 0
    fewest = max(len(job[1]), len(tiles), _FEWEST)
    for block in range(len(a)):
        for j in range(first, last):
            span, cut, reached = spans[j], cuts[j], False
            stale = not block or span[0] < 0
            if not block:
                selection.prefetch_weights(w, j + 1, 0, inputs)
            while True:
                if stale:
                    for end in range(0 if reached else ends):
                        if not selection.find_reach(w[j], lows[end], highs[end], reach[end]) < HUGE:
                            return False
                        if not block:
                            cut[end], tops[j, end] = selection.first_cut(reach, end, fewest)
                    if used + inputs + selection.SPARE > len(lists):
                        if len(onward):
                            return False
                        used = 0
                        for other in range(first, last):
                            spans[other, 0] = -1
                    count = selection.select(reach, cut, inputs, lists[used:])
                    if (reached or block) and span[0] >= 0 and count == span[1] - span[0]:
                        break  # the lower cut adds no input
                    span[0], span[1], used, reached = used, used + count, used + count, True
                    for n in range(np.uintp(span[0]), np.uintp(used)):
                        weights[n] = w[j, np.uintp(lists[n])]
                kept, theirs = lists[span[0] : span[1]], weights[span[0] : span[1]]
                work = tiles, stack, places, j % WIDTH
                floors = _compute(job, a[block], c[block], kept, theirs, tops[j, 0], work)
                stale = _lower(cut, floors, tops[j], ends)
                if not stale:
                    break
            for plane in range(len(onward)):
                result = t.get(tiles[plane], j % WIDTH)
                _pass_on(result, bias[j], onward[plane], onward_ends[plane], block, j)
            if j + 1 == last or (j + 1) % WIDTH == 0:
                for plane in range(len(out)):
                    write_back(tiles[plane], out[plane], offset + block * BLOCK, j - j % WIDTH)
    return True


@kernel
def _run(
    kind: int,
    coefficients: Array,
    levels: int,
    masked: bool,
    ratio: float,
    a: Array,
    c: Array,
    w: Array,
    lows: Array,
    highs: Array,
    out: Array,
    offset: int,
    bias: Array,
    onward: Array,
    onward_ends: Array,
    cuts: Array,
    tops: Array,
    spans: Array,
    reach: Array,
    lists: Array,
    weights: Array,
    tiles: Array,
    stacks: Array,
) -> bool:
    count, strips, failed = len(reach), (len(w) + WIDTH - 1) // WIDTH, 0
    for thread in prange(count):
        own, mode = np.intp(thread), swap_flushing(FLUSH_TO_ZERO if levels else 0)
        failed += not _sweep(
            (kind, coefficients, levels, masked, ratio),
            (a, c, w, lows, highs),
            (out, offset, bias, onward, onward_ends),
            (cuts, tops, spans),
            (reach[own], lists[own], weights[own], tiles[own], stacks[own, 0], stacks[own, 1]),
            own * strips // count * WIDTH,
            min((own + 1) * strips // count * WIDTH, len(w)),
        )
        swap_flushing(mode)
    return not failed


class _Job(NamedTuple):
    kind: int
    coefficients: Array = _NO_VALUES
    levels: int = 0
    masked: bool = False
    ratio: np.float32 = _ONE


class _Destination(NamedTuple):
    """Results go to out[:, offset:], or with `bias` added to the next layer of a stack."""

    out: Array
    offset: int = 0
    bias: Array = _NO_VALUES
    onward: Array = np.empty((0, 0, 0, 0), np.float32)  # each result's `Blocks.values`
    onward_ends: Array = np.empty((0, 0, 0), np.float32)  # and its `Blocks.ends`


def _layer(
    job: _Job, ranks: int, first: Blocks, second: Blocks, w: Tensor, to: _Destination
) -> bool:
    (outputs, inputs), count = w.shape, threads()
    lows, highs = second.ends[:1], first.ends[1:]
    if job.kind == INTERVAL:  # the far end swaps the bounds
        lows, highs = np.vstack([lows, first.ends[:1]]), np.vstack([highs, second.ends[1:]])
    neurons = *np.empty((2, outputs, 2), np.float32), np.empty((outputs, 2), np.intp)
    room = (outputs // count + WIDTH) * inputs // 2 + selection.SPARE
    (reach := workspace("reach", count, len(lows), selection.padded(inputs))).fill(-1)
    lists = workspace("kept", count, room, dtype=np.int32), workspace("weights", count, room)
    tiles = workspace("tiles", count, len(to.out) + len(to.onward), WIDTH, BLOCK)
    stacks = workspace("stacks", count, 2, max(ranks, 2) * ROWS, LANES)
    data = first.values, second.values, w, lows, highs
    return launch(_run, *job, *data, *to, *neurons, reach, *lists, tiles, stacks)


def _both(a: Tensor, c: Tensor, rows: slice, mask: Tensor | None = None) -> tuple[Any, Any]:
    first = transposed("a", a, rows, mask)
    return first, first if a.data_ptr() == c.data_ptr() else transposed("c", c, rows)


def compute(
    kind: int,
    a: Tensor,
    c: Tensor,
    w: Tensor,
    *,
    ranks: int = 1,
    coefficients: Tensor | None = None,
    p: float = 1,
    mask: Tensor | None = None,
    tolerance: float = 1,
    with_largest: bool = False,
) -> Tensor | None:
    """[results, batch, out], or None where the dense kernel is faster or meets a NaN.

    A NORM may leave out the terms of its sum of powers that are under `tolerance` times that sum.
    `with_largest` adds the largest gap to it, as a second result.
    """
    levels, ratio = int(math.log2(p)), tolerance ** (1 / p)
    cycles = _CYCLES.get(kind, 3 + ranks) + levels / 2
    if not cost.pays(a, c, w, cycles, ranks, ratio, both_ends=kind == INTERVAL):
        return None
    weights = _NO_VALUES if coefficients is None else coefficients.numpy(force=True)
    job = _Job(kind, weights, levels, mask is not None, np.float32(ratio))
    out = a.new_empty(
        {INTERVAL: 2, RANKING: ranks}.get(kind, 1 + with_largest), a.shape[0], w.shape[0]
    )
    for rows in groups(*a.shape):
        first, second = _both(a, c, rows, mask)
        to = _Destination(out.numpy(), rows.start)
        if not (first and second and _layer(job, ranks, first, second, w, to)):
            return None
    return out


def stack(ends: Sequence[Tensor], layers: Sequence[tuple[Tensor, Tensor]]) -> Tensor | None:
    """[ends, batch, out] from points or boxes, or None where one layer at a time is better.

    Between the layers, which are pairs of weights and biases, the values stay transposed.
    """
    kind, a, c = INTERVAL if len(ends) == 2 else LARGEST, ends[0], ends[-1]
    if not cost.pays(a, c, layers[0][0], _CYCLES[kind], both_ends=kind == INTERVAL):
        return None
    out = a.new_empty(len(ends), len(a), len(layers[-1][0]))
    for rows in groups(len(a), max(w.shape[1] for w, _ in layers)):
        first, second = _both(a, c, rows)
        if not (first and second):
            return None
        for depth, (w, bias) in enumerate(layers[:-1]):
            name = f"layer {depth % 2}"
            values = workspace(name, len(ends), len(first.values), len(w), BLOCK)
            ranges = workspace(name + " ends", len(ends), 2, len(w))
            to = _Destination(out.numpy()[:0], 0, bias.numpy(force=True), values, ranges)
            if not (_layer(_Job(kind), 1, first, second, w, to) and abs(ranges).max() < HUGE):
                return None
            first, second = (Blocks(values[end], ranges[end]) for end in (0, -1))
        to = _Destination(out.numpy(), rows.start)
        if not _layer(_Job(kind), 1, first, second, layers[-1][0], to):
            return None
    return out.add_(layers[-1][1])
