"""Sorting within groups, and its gradient, on the CPU. Tensors are [blocks, size, inner]."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lipkernels.cpu.panels import Array, helper, kernel, launch, threads

_RUN = 256  # groups that are sorted together


@helper
def _before(a: float, b: float) -> bool:
    """Whether a sorts strictly before b: descending, with NaN first."""
    return (a > b) | ((a != a) & (b == b))


@helper
def _swap_neighbours(keys: Array, source: Array, target: Array) -> None:
    for pair in range(len(keys) // 2):
        swap = _before(keys[2 * pair + 1], keys[2 * pair])
        one, two = source[2 * pair], source[2 * pair + 1]
        target[2 * pair] = two if swap else one
        target[2 * pair + 1] = one if swap else two


@kernel
def _permute_pairs(x: Array, values: Array, out: Array) -> None:
    # A swap is its own inverse, so this serves both directions.
    inner = x.shape[2]
    keys, source, target = x.ravel(), values.ravel(), out.ravel()
    if inner == 1:
        for run in prange((len(x) + _RUN - 1) // _RUN):  # a parallel loop itself is not vectorised
            part = slice(2 * _RUN * np.intp(run), 2 * _RUN * (np.intp(run) + 1))
            _swap_neighbours(keys[part], source[part], target[part])
    else:
        for block in prange(len(x)):
            for i in range(inner):
                swap = _before(x[block, 1, i], x[block, 0, i])
                one, two = values[block, 0, i], values[block, 1, i]
                out[block, 0, i] = two if swap else one
                out[block, 1, i] = one if swap else two


@helper
def _permute_run(x: Array, values: Array, out: Array, inverse: bool, work: Array) -> None:
    """[size, groups] at any strides. Working on a copy lets each loop over groups vectorise."""
    size, count = x.shape
    keys, source, ranks, result = work[0], work[1], work[2], work[3]
    for member in range(size):
        for g in range(count):
            keys[member, g], source[member, g], ranks[member, g] = (
                x[member, g],
                values[member, g],
                member,
            )
    for member in range(size):
        for earlier in range(member):
            for g in range(count):
                passes = np.float32(_before(keys[member, g], keys[earlier, g]))
                ranks[member, g] -= passes
                ranks[earlier, g] += passes
    for member in range(size):
        for rank in range(size):
            to, origin = (
                (result[member], source[rank]) if inverse else (result[rank], source[member])
            )
            for g in range(count):
                moved, kept = origin[g], to[g]
                to[g] = moved if ranks[member, g] == np.float32(rank) else kept
    for member in range(size):
        for g in range(count):
            out[member, g] = result[member, g]


@kernel
def _permute(x: Array, values: Array, out: Array, inverse: bool, work: Array) -> None:
    per_block = (x.shape[2] + _RUN - 1) // _RUN
    for thread in prange(len(work)):
        for run in range(np.intp(thread), len(x) * per_block, len(work)):
            block, start = run // per_block, run % per_block * _RUN
            part = slice(start, start + _RUN)
            _permute_run(
                x[block, :, part],
                values[block, :, part],
                out[block, :, part],
                inverse,
                work[thread],
            )


def permute_groups(x: Tensor, values: Tensor, inverse: bool) -> Tensor:
    out, size = torch.empty_like(values), x.shape[1]
    if size == 2:
        launch(_permute_pairs, x, values, out)
    else:  # run along the blocks where `inner` is too short to vectorise
        views = (t.transpose(0, 2) if x.shape[2] < 16 else t for t in (x, values, out))
        launch(_permute, *views, inverse, x.new_empty(threads(), 4, size, _RUN))
    return out
