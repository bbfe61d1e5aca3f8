"""Every kernel in plain torch: the tests' oracle, and the path for other dtypes and devices.

Work is cut into chunks, so memory stays linear in inputs, weights and outputs.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

MASK_ROWS = 32  # consecutive samples that share one row of a subsampling mask
TINY = torch.finfo(torch.float32).tiny
CHUNK_PAIRS = 1 << 22


def _chunks(x: Tensor, w: Tensor) -> Iterator[tuple[slice, slice]]:
    outputs = max(1, min(len(w), CHUNK_PAIRS // x.shape[1]))
    rows = max(1, CHUNK_PAIRS // (outputs * x.shape[1]))
    for b in range(0, len(x), rows):
        for j in range(0, len(w), outputs):
            yield slice(b, b + rows), slice(j, j + outputs)


def _differences(x: Tensor, w: Tensor, mask: Tensor | None, b: slice, j: slice) -> Tensor:
    difference = x[b, None] - w[j]
    if mask is None:
        return difference
    groups = torch.arange(len(x), device=x.device)[b] // MASK_ROWS
    return difference.where(mask[groups, None], 0)


def _gaps(a: Tensor, c: Tensor, w: Tensor, b: slice, j: slice) -> Tensor:
    return torch.maximum(a[b, None] - w[j], w[j] - c[b, None]).clamp_min(0)


def _at_least_single(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def distance(x: Tensor, w: Tensor, p: float, mask: Tensor | None, tolerance: float) -> Tensor:
    """y[b, j] = ||x[b] - w[j]||_p over the inputs that mask[b // MASK_ROWS] keeps.

    A kernel, or its gradient, may leave out terms under `tolerance` times the sum of powers.
    """
    y = x.new_empty(len(x), len(w))
    for b, j in _chunks(x, w):
        size = _at_least_single(_differences(x, w, mask, b, j).abs())
        top = size.amax(-1)
        if math.isfinite(p):
            norm = top * (size / top[..., None]).pow(p).sum(-1).pow(1 / p)
            top = norm.where((top > 0) & top.isfinite(), top)
        y[b, j] = top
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
    """Sum grad * ((x - w) * scale)^(p - 1) over outputs for x, and negated over rows for w.

    `scale` is 1 / distance. A gradient that is not needed may hold anything.
    """
    dx, dw = _at_least_single(torch.zeros_like(x)), _at_least_single(torch.zeros_like(w))
    for b, j in _chunks(x, w):
        ratio = _at_least_single(_differences(x, w, mask, b, j)) * scale[b, j, None]
        if x.dtype.itemsize < 4:  # p-th powers magnify the stored distance's rounding
            ratio = ratio / ratio.abs().amax(-1, keepdim=True).clamp_min(TINY)
            ratio = ratio / ratio.pow(p).sum(-1, keepdim=True).clamp_min(1).pow(1 / p)
        term = ratio.pow(p - 1) * grad[b, j, None]
        dx[b] += term.sum(1)
        dw[j] -= term.sum(0)
    return dx.to(x.dtype), dw.to(w.dtype)


def ranked_sum(a: Tensor, c: Tensor, w: Tensor, coefficients: Tensor) -> Tensor:
    """y[b, j] = sum_r coefficients[r] * (r-th largest of max(a[b] - w[j], w[j] - c[b], 0)).

    (a, c) = (x, x) ranks |x - w|. For a box, (lower, upper) ranks the least value of each
    |x - w| and (upper, lower) the greatest. The sum runs in rank order, so it rounds monotonically.
    """
    y = a.new_zeros(len(a), len(w))
    for b, j in _chunks(a, w):
        top = _gaps(a, c, w, b, j).topk(len(coefficients)).values
        for rank, coefficient in enumerate(coefficients):
            y[b, j] += coefficient * top[..., rank]
    return y


def ranking(a: Tensor, c: Tensor, w: Tensor, k: int) -> Tensor:
    """[k, batch, out]: the inputs that `ranked_sum` picks, the earliest first among equals."""
    index = a.new_empty(k, len(a), len(w), dtype=torch.int32)
    for b, j in _chunks(a, w):
        order = _gaps(a, c, w, b, j).argsort(dim=-1, descending=True, stable=True)
        index[:, b, j] = order[..., :k].permute(2, 0, 1)
    return index


def interval(lower: Tensor, upper: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """The least and greatest l-infinity distance from each w[j] to the box lower[b]..upper[b]."""
    one = w.new_ones(1)
    return ranked_sum(lower, upper, w, one), ranked_sum(upper, lower, w, one)


def permute_groups(x: Tensor, values: Tensor, inverse: bool) -> Tensor:
    """Apply to `values` the stable permutation that sorts x down its dimension 1, or undo it."""
    order = x.argsort(dim=1, descending=True, stable=True)
    if inverse:
        return torch.empty_like(values).scatter_(1, order, values)
    return values.gather(1, order)
