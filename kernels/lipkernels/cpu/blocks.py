"""Transposes a batch into blocks of samples, one tile an input, and finds each input's range."""

import itertools
import math
import threading
from typing import Any, NamedTuple

import numpy as np
from numba import prange
from torch import Tensor

from lipkernels.cpu import tile as t
from lipkernels.cpu.panels import Array, inline, kernel, launch
from lipkernels.cpu.tile import BLOCK, LANES, LINE, ROWS, WIDTH
from lipkernels.reference import MASK_ROWS

HUGE = 1e30  # under it no difference overflows, and no reciprocal is denormal
_GROUP_ROWS, _GROUP_VALUES = 1024, 1 << 21  # more would widen the ranges, or leave the cache
_THREAD, _LINE = threading.local(), 64


class Blocks(NamedTuple):
    values: Array  # [blocks, in, BLOCK]; the last sample fills the last block
    ends: Array  # [2, in]: each input's least and greatest value


@inline
def _strip(x: Array, first: int, i: int, block: Array, lows: Array, highs: Array) -> None:
    last = min(first + BLOCK, len(x))
    low, high, nan = t.full(np.inf), t.full(-np.inf), t.full(0.0)
    for b in range(first, last, ROWS):
        for row in range(b, b + ROWS):
            for column in range(i + LANES, i + 2 * LANES, LINE):
                t.prefetch(x, row, column)
        value = t.load(x, min(b, len(x) - ROWS), i)
        low, high = t.if_less(value, low, value, low), t.if_less(high, value, value, high)
        nan = t.larger(nan, t.magnitude(value))
    t.store(lows, 0, i, low)
    t.store(highs, 0, i, t.if_less(nan, t.full(HUGE), high, t.full(np.inf)))
    for column in range(i, min(i + LANES, x.shape[1]), WIDTH):
        for b in range(first, last, WIDTH):
            t.transpose_block(x, b, column, block, column, b - first)
    if last - first < BLOCK:
        for column in range(i, min(i + LANES, x.shape[1])):
            spare, value = block[column, last - first :], x[last - 1, column]
            for lane in range(len(spare)):
                spare[lane] = value


@inline
def _merge(lows: Array, highs: Array, ends: Array) -> bool:
    for i in range(ends.shape[1]):
        ends[0, i], ends[1, i] = np.inf, -np.inf
    for block in range(len(lows)):
        for row in range(ROWS):
            for i in range(ends.shape[1]):
                low, high = lows[block, row, i], highs[block, row, i]
                ends[0, i] = low if low < ends[0, i] else ends[0, i]
                ends[1, i] = high if high > ends[1, i] else ends[1, i]
    ordinary = True
    for i in range(ends.shape[1]):
        ordinary &= ends[1, i] < np.inf
    return ordinary


@inline
def _drop(mask: Array, first: int, i: int, block: Array) -> None:
    for run in range(BLOCK // MASK_ROWS):
        keep = mask[min(first // MASK_ROWS + run, len(mask) - 1)]
        for column in range(i, min(i + LANES, len(block))):
            if not keep[column]:
                for lane in range(MASK_ROWS):
                    block[column, run * MASK_ROWS + lane] = np.nan


@kernel
def _transpose(
    x: Array, mask: Array, values: Array, lows: Array, highs: Array, ends: Array
) -> bool:
    strips = (x.shape[1] + LANES - 1) // LANES
    for unit in prange(len(values) * strips):
        block, strip = divmod(np.intp(unit), strips)
        _strip(x, block * BLOCK, strip * LANES, values[block], lows[block], highs[block])
        if len(mask):
            _drop(mask, block * BLOCK, strip * LANES, values[block])
    return _merge(lows, highs, ends)


def workspace(name: str, *shape: int, dtype: type = np.float32) -> Array:
    """An uninitialised array that starts on a cache line, and is this thread's until it asks for
    the same name again. Fresh memory would cost a page fault for every 4 kB, on every call."""
    size, buffers = math.prod(shape) * np.dtype(dtype).itemsize, vars(_THREAD)
    if len(buffers.get(name, ())) < size:
        fresh = np.empty(size + _LINE, np.uint8)
        buffers[name] = fresh[-fresh.ctypes.data % _LINE :]
    return np.ndarray(shape, dtype, buffers[name])


def groups(batch: int, inputs: int) -> list[slice]:
    """The runs of samples to transpose at once. Each starts at a block, and has ROWS or more."""
    size = min(_GROUP_ROWS, max(_GROUP_VALUES // inputs // BLOCK, 2) * BLOCK)
    starts = range(0, max(batch - BLOCK, 1), size)
    return list(itertools.starmap(slice, itertools.pairwise([*starts, batch])))


def transposed(name: str, x: Tensor, rows: slice, mask: Tensor | None = None) -> Blocks | None:
    """x[rows] in the workspace `name`, with NaN where the mask drops it.

    None if it holds a NaN, or a value that is not under HUGE.
    """
    values = x.numpy(force=True)[rows]
    count, inputs = -(-len(values) // BLOCK), values.shape[1]
    keep = np.empty((0, 0), bool) if mask is None else mask[rows.start // MASK_ROWS :]
    blocks = Blocks(workspace(name, count, inputs, BLOCK), workspace(name + " ends", 2, inputs))
    lows, highs = workspace("ranges", 2, count, ROWS, inputs)
    return (
        blocks
        if launch(_transpose, values, keep, blocks.values, lows, highs, blocks.ends)
        else None
    )


@inline
def difference(block: Array, i: int, weight: float, masked: bool) -> Any:
    """block[i] - weight, or 0 where the mask drops input i."""
    gap = t.get(block, i) - t.full(weight)
    return t.if_less(gap, t.full(np.inf), gap, t.full(0.0)) if masked else gap


@inline
def write_back(tiles: Array, out: Array, first: int, column: int) -> None:
    """out[first:][:BLOCK, column:][:, :len(tiles)] = tiles.T, with zeros up to a whole vector."""
    for row in range(0, len(tiles), WIDTH):
        for b in range(0, min(BLOCK, len(out) - first), WIDTH):
            t.transpose_block(tiles, row, b, out, first + b, column + row)
