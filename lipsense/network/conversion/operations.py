"""Traced operations whose layers depend on the shapes: reshapes, slices, means and arithmetic."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lipsense import layers
from lipsense.errors import InputError

RESHAPES = {"flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view"}
COPIES = {"clone", "detach", "to", "type_as"}  # taken where they keep the dtype
JOINS = {"cat", "concat", "concatenate"}
ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/"}
SHAPES = {"dim", "getattr", "len", "numel", "size"}  # these read no value
SOFTMAXES = {"softmax": "softmax", "Softmax": "softmax"}
SOFTMAXES |= {"log_softmax": "log_softmax", "LogSoftmax": "log_softmax"}

Shape = Sequence[int]  # with the batch first


def reshape(after: Shape) -> list[nn.Module]:
    shape = tuple(after[1:]) or (1,)
    return [nn.Flatten(), *[nn.Unflatten(1, shape)] * (len(shape) > 1)]


def arithmetic(symbol: str, constant: Any, x: Tensor, leads: bool) -> list[nn.Module]:
    """`x symbol constant`, or `constant symbol x` unless x `leads`."""
    if symbol == "/" and not leads:
        raise InputError("dividing by a value that depends on the input has no known bound")
    shape = (*x.shape, 1)[: max(x.ndim, 2)]
    given = torch.as_tensor(constant, dtype=torch.float64, device=x.device).broadcast_to(shape)
    if not given.isfinite().all() or (symbol == "/" and not given.all()):
        raise InputError(f"{symbol} needs finite constants, and no divisor of 0")
    if not (given == given[0]).all():
        raise InputError(f"{symbol} needs the same constants for every sample")
    by_channel = given[0].reshape(shape[1], -1)
    per_channel = bool((by_channel == by_channel[:, :1]).all())
    values = by_channel[:, 0] if per_channel else by_channel.flatten()
    sign = -1.0 if symbol == "-" else 1.0
    if symbol in "*/":
        affine = layers.Affine(values if symbol == "*" else 1 / values)
    else:
        affine = layers.Affine(1.0, sign * values) if leads else layers.Affine(sign, values)
    return [affine] if per_channel else [nn.Flatten(), affine, nn.Unflatten(1, shape[1:])]


def _transpose(before: Shape, after: Shape, dim0: int, dim1: int) -> list[nn.Module]:
    dims = list(range(len(before)))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return [layers.Permute(dims)]


def _mean(
    before: Shape, after: Shape, dim: Any = None, keepdim: bool = False, axis: Any = None
) -> list[nn.Module]:
    dim = axis if dim is None else dim
    dims = {d % len(before) for d in ([dim] if isinstance(dim, int) else dim or [0])}
    if 0 in dims:
        raise InputError("a mean over the batch mixes its samples")
    if len(before) == 4 and dims == {2, 3}:
        return [nn.AdaptiveAvgPool2d(1), *[nn.Flatten()] * (not keepdim)]
    order = sorted(range(len(before)), key=dims.__contains__)
    rows = reshape([0, math.prod(after[1:]), 1, math.prod(before[d] for d in dims)])
    moved = [layers.Permute(order)] * (order != sorted(order))
    return [*moved, *rows, nn.AdaptiveAvgPool2d(1), *reshape(after)]


def _index(before: Shape, after: Shape, index: Any) -> list[nn.Module]:
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(type(part) in (int, slice) or part is None or part is ... for part in parts):
        raise InputError("only numbers and slices may index a tensor")
    if ... in parts:
        at, named = parts.index(...), sum(part is not None for part in parts) - 1
        parts[at : at + 1] = [slice(None)] * (len(before) - named)
    if parts[:1] != [slice(None)]:
        raise InputError("an index must keep the whole batch first, as x[:, 0] does")
    cuts = [p if isinstance(p, slice) else slice(p, p + 1 or None) for p in parts if p is not None]
    found: list[nn.Module] = [
        layers.Slice(dim, *cut.indices(before[dim]))
        for dim, cut in enumerate(cuts)
        if cut != slice(None)
    ]
    return found if all(isinstance(part, slice) for part in parts) else found + reshape(after)


# From the shapes before and after it, and its other arguments, to an operation's layers.
SHAPED: dict[str, Callable[..., list[nn.Module]]] = {
    "transpose": _transpose,
    "swapaxes": _transpose,
    "mean": _mean,
    "getitem": _index,
}
