"""The element-wise steps of training on boxes, each in one pass over float32 or bfloat16."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lipkernels.cpu.machine import narrowed, widened
from lipkernels.cpu.panels import Array, kernel, launch

_PARTS = 8  # partial sums; their number is fixed, so that threads do not change a result
_RUN = 512  # short rows are joined into runs of about this length, which vectorise
_ZERO, _HALF = np.float32(0), np.float32(0.5)


@kernel
def _sums(c: Array, out: Array) -> None:
    for part in prange(_PARTS):
        first, second = out[part, 0], out[part, 1]
        for n in range(np.intp(part) * len(c) // _PARTS, (np.intp(part) + 1) * len(c) // _PARTS):
            for k in range(c.shape[1]):
                value = widened(c[n, k])
                first[k] += value
                second[k] += value * value


@kernel
def _rectify(c: Array, r: Array, scale: Array, shift: Array, out_c: Array, out_r: Array) -> None:
    for n in prange(len(c)):
        for k in range(c.shape[1]):
            centre = widened(c[n, k]) * scale[k] + shift[k]
            reach = widened(r[n, k]) * abs(scale[k])
            low = _ZERO if centre < reach else centre - reach
            high = _ZERO if centre < -reach else centre + reach
            out_c[n, k] = narrowed((high + low) * _HALF, c[n, k])
            out_r[n, k] = narrowed((high - low) * _HALF, c[n, k])


@kernel
def _radius_gradient(
    c: Array, r: Array, scale: Array, shift: Array, gc: Array, gr: Array, dr: Array, sums: Array
) -> None:
    for part in prange(_PARTS):
        plain, by_centre, by_radius = sums[part, 0], sums[part, 1], sums[part, 2]
        for n in range(np.intp(part) * len(c) // _PARTS, (np.intp(part) + 1) * len(c) // _PARTS):
            for k in range(c.shape[1]):
                x, y = widened(c[n, k]), widened(r[n, k])
                one, two = widened(gc[n, k]) * _HALF, widened(gr[n, k]) * _HALF
                centre, reach = x * scale[k] + shift[k], y * abs(scale[k])
                low = one - two if centre > reach else _ZERO
                high = one + two if centre > -reach else _ZERO
                plain[k] += high + low
                by_centre[k] += (high + low) * x
                by_radius[k] += (high - low) * y
                dr[n, k] = narrowed((high - low) * abs(scale[k]), c[n, k])


@kernel
def _centre_gradient(
    c: Array, r: Array, scale: Array, shift: Array, gc: Array, gr: Array, line: Array, dc: Array
) -> None:
    for n in prange(len(c)):
        for k in range(c.shape[1]):
            x, reach = widened(c[n, k]), widened(r[n, k]) * abs(scale[k])
            one, two = widened(gc[n, k]) * _HALF, widened(gr[n, k]) * _HALF
            centre = x * scale[k] + shift[k]
            low = one - two if centre > reach else _ZERO
            high = one + two if centre > -reach else _ZERO
            dc[n, k] = narrowed((high + low) * scale[k] + line[0, k] + line[1, k] * x, c[n, k])


@kernel
def _square(w: Array, signed: Array, size: Array) -> None:
    for k in prange(len(w)):
        square = w[k] * abs(w[k])
        signed[k], size[k] = narrowed(square, signed[k]), narrowed(abs(square), signed[k])


@kernel
def _square_gradient(w: Array, by_signed: Array, by_size: Array, out: Array) -> None:
    for k in prange(len(w)):
        half = widened(by_signed[k]) * abs(w[k]) + widened(by_size[k]) * w[k]
        out[k] = half + half


def _bits(x: Tensor, *shape: int) -> Tensor:
    """x in this shape, with bfloat16 viewed as int16 because NumPy lacks it."""
    x = x.detach().contiguous().view(shape)
    return x.view(torch.int16) if x.dtype == torch.bfloat16 else x


class Rectify(torch.autograd.Function):
    """`lipkernels.boxes.rectify_box`. `normalise` maps moments to a scale and a shift."""

    @staticmethod
    def forward(
        ctx: Any, c: Tensor, r: Tensor, normalise: Callable[..., Tensor], *parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows, channels = c.shape
        ctx.joined = joined = math.gcd(rows, 1 << max(_RUN // channels, 1).bit_length() - 1)
        sums = torch.zeros(_PARTS, 2, joined * channels)
        boxes = [_bits(end, -1, joined * channels) for end in (c, r)]
        launch(_sums, boxes[0], sums)
        with torch.enable_grad():
            moments = sums.view(_PARTS, 2, joined, channels).sum((0, 2)).div_(rows).requires_grad_()
            ctx.leaves = moments, *(each.detach().requires_grad_() for each in parameters)
            ctx.line = normalise(*ctx.leaves)
        ctx.save_for_backward(*boxes, line := ctx.line.detach().repeat(1, joined))
        out = c.new_empty(c.shape), c.new_empty(c.shape)
        launch(_rectify, *boxes, *line, *(_bits(end, *boxes[0].shape) for end in out))
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gc: Tensor, gr: Tensor) -> tuple[Tensor | None, ...]:
        c, r, line = ctx.saved_tensors
        fixed = c, r, *line, _bits(gc, *c.shape), _bits(gr, *c.shape)
        dc, dr = gc.new_empty(gc.shape), gc.new_empty(gc.shape)
        launch(
            _radius_gradient,
            *fixed,
            _bits(dr, *c.shape),
            sums := torch.zeros(_PARTS, 3, c.shape[1]),
        )
        plain, by_centre, by_radius = sums.view(_PARTS, 3, ctx.joined, -1).sum((0, 2))
        grad_line = torch.stack([by_centre + ctx.line[0].sign() * by_radius, plain])
        moments, *parameters = torch.autograd.grad(ctx.line, ctx.leaves, grad_line)
        through = moments * moments.new_tensor([[1], [2]]) / len(gc)
        launch(_centre_gradient, *fixed, through.repeat(1, ctx.joined), _bits(dc, *c.shape))
        return dc, dr, None, *parameters


class SignedSquare(torch.autograd.Function):
    """`lipkernels.boxes.signed_square`."""

    @staticmethod
    def forward(ctx: Any, w: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(w)
        out = w.new_empty(w.shape, dtype=dtype), w.new_empty(w.shape, dtype=dtype)
        launch(_square, *(_bits(each, -1) for each in (w, *out)))
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        (w,) = ctx.saved_tensors
        out = w.new_empty(w.shape)
        launch(_square_gradient, *(_bits(each, -1) for each in (w, *grads, out)))
        return out, None
