"""The public functions. They check their arguments, because the kernels trust theirs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lipkernels import dispatch
from lipkernels.operators import SmoothedDistance, ops
from lipkernels.reference import MASK_ROWS

Layers = Sequence[tuple[Tensor, Tensor]]  # weights [out, in] and biases [out]
POWERS = (*(2.0**level for level in range(1, 11)), math.inf)


def _check(w: Tensor, *inputs: Tensor) -> None:
    for x in inputs:
        if x.ndim != 2 or w.ndim != 2 or x.shape[1] != w.shape[1] or x.shape != inputs[0].shape:
            shapes = " and ".join(str(list(tensor.shape)) for tensor in (*inputs, w))
            raise ValueError(f"expected inputs [batch, in] and weights [out, in], got {shapes}")
        if x.dtype != w.dtype or x.device != w.device or not x.is_floating_point():
            raise ValueError(
                "inputs and weights must share one floating dtype and one device, "
                f"got {x.dtype} on {x.device} and {w.dtype} on {w.device}"
            )
    if w.shape[1] == 0:
        raise ValueError("a distance needs at least one input feature")


def _check_power(p: float, tolerance: float) -> None:
    if p not in POWERS:
        raise ValueError(f"p must be a power of two from 2 to 1024, or infinity, got {p}")
    if not 0 <= tolerance < 1:
        raise ValueError(f"the tolerance must be at least 0 and under 1, got {tolerance}")


def _kernels(w: Tensor, *inputs: Tensor, ranks: int = 1) -> Any:
    """The torch operators or, where nothing needs torch's dispatcher, the functions behind them."""
    if all(dispatch.can_skip_dispatcher(x, w) for x in inputs):
        return dispatch.implementation(inputs[0], w, ranks=ranks)
    return ops


def _any_above(lower: Tensor, upper: Tensor) -> bool:
    if dispatch.can_skip_dispatcher(lower, upper):  # NumPy compares several times faster
        return bool((lower.numpy(force=True) > upper.numpy(force=True)).any())
    return bool((lower > upper).any())


def _ordered(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """The two bounds. Raising on lower > upper would stall a GPU, so there they become NaN."""
    if lower.shape != upper.shape or (lower.is_cpu and _any_above(lower, upper)):
        raise ValueError("an interval needs two bounds of one shape, with lower <= upper")
    if lower.is_cpu:
        return lower, upper
    crossed = lower > upper
    return lower.masked_fill(crossed, math.nan), upper.masked_fill(crossed, math.nan)


def _coefficients(values: Sequence[float], w: Tensor) -> Tensor:
    if not 1 <= len(values) <= w.shape[1] or not all(0 <= value < math.inf for value in values):
        raise ValueError(f"expected 1 to {w.shape[1]} finite coefficients, none negative")
    return torch.tensor(values, dtype=w.dtype, device="cpu").to(w.device, non_blocking=w.is_cuda)


def distance(
    x: Tensor, w: Tensor, p: float = math.inf, *, mask: Tensor | None = None, tolerance: float = 0.0
) -> Tensor:
    """y[b, j] = ||x[b] - w[j]||_p, from [batch, in] and [out, in] to [batch, out]. Differentiable.

    p is a power of two from 2 to 1,024, or infinity. At finite p, a Boolean `mask` of shape
    [ceil(batch / 32), in] says which inputs each run of 32 samples keeps. Where it saves time,
    the value and the gradient leave out terms under `tolerance` times the sum of powers.
    """
    if p == math.inf and mask is None and dispatch.can_skip_dispatcher(x, w):
        ours, theirs = x.shape, w.shape
        if len(ours) == len(theirs) == 2 and ours[1] == theirs[1] and 0 not in ours + theirs:
            return dispatch.for_device("cpu").distance(x, w, p, None, 0.0)
    _check(w, x)
    _check_power(p, tolerance)
    if mask is not None:
        shape = (-(-len(x) // MASK_ROWS), x.shape[1])
        if math.isinf(p) or (mask.shape, mask.dtype, mask.device) != (shape, torch.bool, x.device):
            raise ValueError(f"a mask needs finite p, and must be Boolean {shape} on {x.device}")
    return ops.distance(x, w, float(p), mask, float(tolerance))


def smoothed_distance(x: Tensor, w: Tensor, p: float, *, tolerance: float = 0.0) -> Tensor:
    """The value of `distance(x, w)`, with the gradient of `distance(x, w, p, tolerance=...)`.

    A maximum passes its gradient to one input only, which misleads an attack.
    """
    _check(w, x)
    _check_power(p, tolerance)
    if math.isinf(p):
        return distance(x, w)
    return SmoothedDistance.apply(x, w, float(p), float(tolerance))


def distance_interval(lower: Tensor, upper: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """The least and greatest `distance(x, w)` over lower <= x <= upper, rounding included."""
    _check(w, lower, upper)
    lower, upper = _ordered(lower, upper)
    return _kernels(w, lower, upper).interval(lower, upper, w)


def _stack_at_once(ends: Sequence[Tensor], layers: Layers) -> Tensor | None:
    """Only the CPU has a kernel for several layers, and it has no gradient."""
    shapes = ends[0].shape, *(w.shape for w, _ in layers)
    if len(layers) < 2 or any(len(shape) != 2 or 0 in shape for shape in shapes):
        return None
    widths = [shapes[0][1], *(len(w) for w, _ in layers)]
    fits = all(
        w.shape[1] == width and bias.shape == w.shape[:1] and dispatch.can_skip_dispatcher(w, bias)
        for (w, bias), width in zip(layers, widths, strict=False)
    )
    if not (fits and dispatch.can_skip_dispatcher(ends[0], ends[-1])):
        return None
    return dispatch.skipping_on_cpu().stack(ends, layers)


def _plus(y: Tensor, bias: Tensor) -> Tensor:
    return y + bias if y.requires_grad or y.dtype != bias.dtype else y.add_(bias)


def distance_stack(x: Tensor, layers: Layers) -> Tensor:
    """x = distance(x, w) + bias for each (w, bias) in turn: the same bits, and often faster."""
    if (y := _stack_at_once([x], layers)) is not None:
        return y[0]
    for w, bias in layers:
        x = _plus(distance(x, w), bias)
    return x


def distance_stack_interval(lower: Tensor, upper: Tensor, layers: Layers) -> tuple[Tensor, Tensor]:
    """A box around `distance_stack` over lower <= x <= upper, by each layer's exact interval."""
    lower, upper = _ordered(lower, upper)
    if (y := _stack_at_once([lower, upper], layers)) is not None:
        return y[0], y[1]
    for w, bias in layers:
        _check(w, lower, upper)
        lower, upper = (_plus(end, bias) for end in ops.interval(lower, upper, w))
    return lower, upper


def topk_distance(x: Tensor, w: Tensor, coefficients: Sequence[float]) -> Tensor:
    """y[b, j] = sum_r coefficients[r] * (r-th largest |x[b] - w[j]|). Differentiable in x and w."""
    _check(w, x)
    weights = _coefficients(coefficients, w)
    return _kernels(w, x, ranks=len(weights)).ranked_sum(x, x, w, weights)


def topk_distance_interval(
    lower: Tensor, upper: Tensor, w: Tensor, coefficients: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """The least and greatest `topk_distance` over lower <= x <= upper, rounding included."""
    _check(w, lower, upper)
    lower, upper = _ordered(lower, upper)
    weights = _coefficients(coefficients, w)
    ranked_sum = _kernels(w, lower, upper, ranks=len(weights)).ranked_sum
    return ranked_sum(lower, upper, w, weights), ranked_sum(upper, lower, w, weights)


def group_sort(x: Tensor, size: int = 2) -> Tensor:
    """Sort each run of `size` channels of [batch, channels, ...], largest first. Differentiable."""
    if x.ndim < 2 or size < 1 or x.shape[1] % size:
        raise ValueError(f"groups of {size} do not divide the channels of {list(x.shape)}")
    blocks = x.reshape(x.shape[0] * (x.shape[1] // size), size, math.prod(x.shape[2:]))
    return ops.permute_groups(blocks.detach(), blocks, False).view(x.shape)


def group_sort_interval(lower: Tensor, upper: Tensor, size: int = 2) -> tuple[Tensor, Tensor]:
    """The range of `group_sort` over a box: every order statistic rises with every input."""
    lower, upper = _ordered(lower, upper)
    return group_sort(lower, size), group_sort(upper, size)
