"""Torch operators that onnxruntime lacks in float64, written in those that it has."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

aten = torch.ops.aten
Sizes = Sequence[int]
_ERF_STEPS, _ERF_END, _ERF_DEGREE = 16, 6, 10


def _windows(
    x: Tensor, counts: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, gaps: Sizes, fill: float
) -> Tensor:
    """[batch, channels, *sizes] -> [batch, channels, *counts, values in a window]."""
    for axis, count in enumerate(counts):
        k, step, before, gap = (each[axis % len(each)] for each in (kernel, stride, padding, gaps))
        index = torch.arange(count)[:, None] * step + torch.arange(k) * gap
        x = x.movedim(2, -1)
        after = max(0, (count - 1) * step + (k - 1) * gap + 1 - before - x.shape[-1])
        x = F.pad(x, (before, after), value=fill) if before or after else x
        x = x.index_select(-1, index.flatten()).unflatten(-1, (count, k))
    last = 2 + 2 * len(counts)
    return x.permute(0, 1, *range(2, last, 2), *range(3, last, 2)).flatten(2 + len(counts))


def _counts(
    x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, gaps: Sizes, ceil: bool
) -> Any:
    """The number of windows along each axis."""
    counts = []
    for axis, size in enumerate(x.shape[2:]):
        k, step, before, gap = (each[axis % len(each)] for each in (kernel, stride, padding, gaps))
        count = (size + 2 * before - (k - 1) * gap - 1 + (step - 1) * ceil) // step + 1
        counts.append(count - (ceil and (count - 1) * step >= size + before))
    return counts


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, gaps, transposed, _, groups = settings
    if transposed:
        return NotImplemented
    shape = weight.shape[2:], stride, padding, gaps
    windows = _windows(x, counts := _counts(x, *shape, False), *shape, 0.0)
    rows = windows.flatten(2, -2).unflatten(1, (groups, -1)).permute(1, 0, 3, 2, 4)
    columns = weight.flatten(1).unflatten(0, (groups, -1)).mT
    y = rows.flatten(3).flatten(1, 2).bmm(columns).unflatten(1, (-1, math.prod(counts)))
    y = y.permute(1, 0, 3, 2).flatten(1, 2)
    return (y if bias is None else y + bias[:, None]).unflatten(2, counts)


def _max_pool(
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    gaps: Sizes = (1,),
    ceil: bool = False,
) -> Tensor:
    shape = kernel, stride or kernel, padding, gaps
    return _windows(x, _counts(x, *shape, ceil), *shape, -math.inf).amax(-1)


def _avg_pool(
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    shape = kernel, stride or kernel, padding, (1,)
    counts, areas = _counts(x, *shape, ceil), x.new_ones(())
    for axis, (count, size) in enumerate(zip(counts, x.shape[2:], strict=True)):
        k, step, before, _ = (each[axis % len(each)] for each in shape)
        starts, rim = torch.arange(count) * step - before, before * count_padding
        areas = areas[..., None] * ((starts + k).clamp_max(size + rim) - starts.clamp_min(-rim))
    return _windows(x, counts, *shape, 0.0).sum(-1) / (divisor or areas)


def _adaptive_avg_pool(x: Tensor, sizes: Sizes) -> Tensor:
    """Along each axis, a window is a row of ones and zeros."""
    if list(sizes) == [1, 1]:
        return x.mean((-2, -1), keepdim=True)
    areas = x.new_ones(())
    for count, size in zip(sizes, x.shape[-2:], strict=True):
        window, place = torch.arange(count), torch.arange(size)[:, None]
        inside = (place >= window * size // count) & (place < -(-(window + 1) * size // count))
        x, areas = x.mT @ inside.to(x.dtype), areas[..., None] * inside.sum(0)
    return x / areas


def _adaptive_max_pool(x: Tensor, sizes: Sizes) -> tuple[Tensor, Tensor]:
    """A short window repeats its last value. Nothing reads the indices, so they are zeros."""
    for count, size in zip(sizes, x.shape[-2:], strict=True):
        window = torch.arange(count)[:, None]
        places = window * size // count + torch.arange(size // count + 2)
        places = places.minimum(((window + 1) * size - 1) // count)
        x = x.mT.index_select(-1, places.flatten()).unflatten(-1, places.shape).amax(-1)
    return x, torch.zeros_like(x, dtype=torch.int64)


def _upsample(x: Tensor, sizes: Sizes | None, factors: Sequence[float] | None) -> Tensor:
    """For whole factors, which are the only ones that a frozen network has."""
    for axis, size in enumerate(x.shape[2:]):
        factor = int(factors[axis]) if factors else (sizes or ())[axis] // size
        x = x.index_select(2 + axis, torch.arange(size * factor) // factor)
    return x


def _pad(x: Tensor, pads: Sizes, mode: str = "constant", value: float | None = None) -> Tensor:
    if mode == "constant":
        return aten.constant_pad_nd(x, pads, value or 0)
    for axis in range(1, len(pads) // 2 + 1):
        size, before, after = x.shape[-axis], pads[2 * axis - 2], pads[2 * axis - 1]
        places = torch.arange(-before, size + after)
        mirrored = size - 1 - (size - 1 - places.abs()).abs()
        ways = {"circular": places % size, "replicate": places.clamp(0, size - 1)}
        x = x.index_select(-axis, ways.get(mode, mirrored))
    return x


def _erf(x: Tensor) -> Tensor:
    """Its Taylor series about the nearest point of a grid, to float64's precision."""
    grid = torch.arange(2 * _ERF_END * _ERF_STEPS + 1, dtype=x.dtype) / _ERF_STEPS - _ERF_END
    series = [grid.sign() * (1 - grid.abs().erfc()), (-grid * grid).exp() * 2 / math.sqrt(math.pi)]
    for n in range(_ERF_DEGREE - 1):  # from erf'' = -2 x erf'
        series.append(-2 * ((n + 1) * grid * series[-1] + n * series[-2]) / ((n + 1) * (n + 2)))
    x = x.clamp(-_ERF_END, _ERF_END)
    nearest = (x * _ERF_STEPS).round().where(~x.isnan(), 0.0)
    rows, offset = (nearest.long() + len(grid) // 2).flatten(), x - nearest / _ERF_STEPS
    total = torch.zeros_like(x)
    for terms in reversed(series):
        total = total * offset + terms.index_select(0, rows).view(x.shape)
    return total


def _expm1(x: Tensor) -> Tensor:
    """Kahan's form, in which the rounding of exp(x) cancels."""
    u = x.exp()
    return x.where(u == 1, (u - 1).where(x.abs() > 1, (u - 1) * x / u.log()))


def _log1p(x: Tensor) -> Tensor:
    u = x + 1
    return x.where(u == 1, u.log() * (x / (u - 1)))


def table() -> dict[Any, Callable[..., Any]]:
    """For `ExportedProgram.run_decompositions`. What it leaves out has a rule in `writing`."""
    found = torch.export.default_decompositions().materialize()
    for kept in aten.index_add, aten.index_copy, aten.unbind:
        for overload in kept.overloads():
            found.pop(getattr(kept, overload), None)
    library = torch._decomp.get_decompositions([aten.elu, aten.gelu, aten.leaky_relu])
    names = ("upsample_nearest", "_upsample_nearest_exact")
    found |= {getattr(aten, f"{name}{n}d").vec: _upsample for name in names for n in (1, 2, 3)}
    return {**found, **library} | {
        aten.adaptive_max_pool2d.default: _adaptive_max_pool,
        aten.convolution.default: _convolution,
        aten.max_pool2d.default: _max_pool,
        aten.avg_pool2d.default: _avg_pool,
        aten.adaptive_avg_pool2d.default: _adaptive_avg_pool,
        aten.pad.default: _pad,
        aten.erf.default: _erf,
        aten.expm1.default: _expm1,
        aten.log1p.default: _log1p,
        # Onnxruntime approximates these two, and fuses a sigmoid into float32-only kernels.
        aten.sigmoid.default: lambda x: (1 + (-x).exp()).reciprocal(),
        aten.tanh.default: lambda x: 1 - 2 / ((2 * x).exp() + 1),
    }
