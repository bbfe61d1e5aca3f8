"""Sorting within groups, and its gradient, on the CPU. Tensors are [blocks, size, inner]."""

import torch
from numba import prange
from torch import Tensor

from lipkernels.cpu.panels import Array, helper, kernel, launch


@helper
def _before(a: float, b: float) -> bool:
    """Whether a sorts strictly before b: descending, with NaN first."""
    return (a > b) | ((a != a) & (b == b))


@kernel
def _permute_pairs(x: Array, values: Array, out: Array) -> None:
    # A swap is its own inverse, so this serves both directions.
    inner = x.shape[2]
    keys, source, target = x.ravel(), values.ravel(), out.ravel()
    if inner == 1:
        for block in prange(len(x)):
            swap = _before(keys[2 * block + 1], keys[2 * block])
            one, two = source[2 * block], source[2 * block + 1]
            target[2 * block] = two if swap else one
            target[2 * block + 1] = one if swap else two
    else:
        for block in prange(len(x)):
            for i in range(inner):
                swap = _before(x[block, 1, i], x[block, 0, i])
                one, two = values[block, 0, i], values[block, 1, i]
                out[block, 0, i] = two if swap else one
                out[block, 1, i] = one if swap else two


@kernel
def _permute(x: Array, values: Array, out: Array, inverse: bool) -> None:
    size = x.shape[1]
    for block in prange(len(x)):
        for i in range(x.shape[2]):
            for member in range(size):
                key, rank = x[block, member, i], 0
                for other in range(member):
                    rank += not _before(key, x[block, other, i])
                for other in range(member + 1, size):
                    rank += _before(x[block, other, i], key)
                if inverse:
                    out[block, member, i] = values[block, rank, i]
                else:
                    out[block, rank, i] = values[block, member, i]


def permute_groups(x: Tensor, values: Tensor, inverse: bool) -> Tensor:
    out = torch.empty_like(values)
    if x.shape[1] == 2:
        launch(_permute_pairs, x, values, out)
    else:
        launch(_permute, x, values, out, inverse)
    return out
