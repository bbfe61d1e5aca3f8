"""The building blocks of a lowered network, besides Linear, plain Conv2d, ReLU and `Residual`.

Everything is float64. An argument x is a batch, usually empty, that gives a shape and a device.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lipsense import layers
from lipsense.errors import InputError
from lipsense.layers.linear import filled

Function = Callable[[Tensor], Tensor]
_MAX_WEIGHTS = 1 << 25  # of one block that lowering makes
_GRID = 32  # cells in which a smooth activation is compared with a line
TRACED: "weakref.WeakValueDictionary[str, Operator]" = weakref.WeakValueDictionary()


def check_size(weights: int) -> None:
    if weights > _MAX_WEIGHTS:
        raise InputError(f"it would need {weights:,} weights, and the limit is {_MAX_WEIGHTS:,}")


class _Placeholder(torch.autograd.Function):
    """What auto_LiRPA's tracer sees of an `Operator`: its inputs, and its key in `TRACED`."""

    @staticmethod
    def forward(ctx: Any, key: str, *inputs: Tensor) -> Tensor:
        return inputs[0].new_zeros(inputs[0].shape[0], *TRACED[key].shape)

    @staticmethod
    def symbolic(graph: Any, key: str, *inputs: Any) -> Any:
        output = graph.op(f"lipsense::{TRACED[key].kind}", *inputs, key_s=key)
        return output.setType(inputs[0].type().with_sizes([None, *TRACED[key].shape]))


class Operator(nn.Module):
    """A block that auto_LiRPA treats as one custom operator. `shape` is one output sample's."""

    kind = "Map"

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def forward(self, *inputs: Tensor) -> Tensor:
        if not torch.jit.is_tracing():
            return self.compute(inputs[0])
        TRACED[key := str(id(self))] = self
        return _Placeholder.apply(key, *inputs)

    def compute(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def interval(self, *boxes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Bounds on the output, before rounding. This default suits increasing functions."""
        return self.compute(boxes[0][0]), self.compute(boxes[0][1])


class Reshape(Operator):
    def __init__(self, x: Tensor, shape: Sequence[int]) -> None:
        super().__init__(shape)
        self.input_shape = x.shape[1:]

    def compute(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape)

    def backward(self, coefficients: Tensor) -> tuple[Tensor, Tensor | float]:
        """A . output as A' . input + offset, for A [rows, batch, *shape]."""
        return coefficients.reshape(*coefficients.shape[:2], *self.input_shape), 0.0


class Sparse(Operator):
    """y = matrix @ x + bias on flattened samples, for a sparse matrix."""

    def __init__(self, matrix: Tensor, bias: Tensor | None, x: Tensor, shape: Sequence[int]):
        super().__init__(shape)
        matrix, self.input_shape = matrix.coalesce(), x.shape[1:]
        (self.rows, self.columns), self.weights = matrix.indices(), matrix.values()
        self.bias = x.new_zeros(len(matrix)) if bias is None else bias.flatten()

    def _apply_to(self, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        terms = x.flatten(1)[:, self.columns] * weights
        return bias.expand(len(x), -1).index_add(1, self.rows, terms).view(len(x), *self.shape)

    def compute(self, x: Tensor) -> Tensor:
        return self._apply_to(x, self.weights, self.bias)

    def magnitude(self, x: Tensor) -> Tensor:
        bias = getattr(self, "bias_magnitude", self.bias.abs())  # if given, one a channel
        return self._apply_to(
            x, self.weights.abs(), bias.repeat_interleave(len(self.bias) // len(bias))
        )

    def interval(self, *boxes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        lower, upper = boxes[0]
        centre = self.compute((lower + upper) / 2)
        reach = self._apply_to((upper - lower) / 2, self.weights.abs(), self.bias * 0)
        return centre - reach, centre + reach

    def backward(self, coefficients: Tensor) -> tuple[Tensor, Tensor | float]:
        leading, flat = coefficients.shape[:2], coefficients.flatten(2).flatten(0, 1)
        terms = flat.gather(1, self.rows.expand(len(flat), -1)) * self.weights
        found = flat.new_zeros(len(flat), math.prod(self.input_shape))
        found.scatter_add_(1, self.columns.expand(len(flat), -1), terms)
        return found.view(*leading, *self.input_shape), (flat @ self.bias).view(leading)


class Increasing(Operator):
    """`blocks`, which compute an increasing `function` that never rounds, such as a maximum.

    CROWN goes through the blocks. Intervals go through the function, which is tighter.
    """

    def __init__(self, function: Function, blocks: list[nn.Module], x: Tensor) -> None:
        super().__init__(function(x).shape[1:])
        self.function, self.blocks = function.__call__, nn.Sequential(*blocks)  # type: ignore[operator]

    def forward(self, *inputs: Tensor) -> Tensor:
        return super().forward(self.blocks(*inputs), *inputs)

    def compute(self, x: Tensor) -> Tensor:
        return x

    def interval(self, *boxes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return self.function(boxes[1][0]), self.function(boxes[1][1])

    def backward(self, coefficients: Any) -> tuple[Any, float]:
        return coefficients, 0.0


class Smooth(Operator):
    """An elementwise function f with |f'| <= slope and |f''| <= curvature, which may be infinite.

    Both |f(z)| and its computed error, divided by the block's `share`, must be at most
    offset + slope |z|.
    """

    kind = "Smooth"

    def __init__(
        self,
        function: Function,
        x: Tensor,
        offset: float = 0.0,
        *,
        slope: float,
        curvature: float,
        monotone: bool,
    ) -> None:
        super().__init__(x.shape[1:])
        self.function = function.__call__  # type: ignore[operator]
        self.slope, self.curvature, self.monotone = slope, curvature, monotone
        self.offset = offset

    def compute(self, x: Tensor) -> Tensor:
        return self.function(x)

    def _on_grid(self, rule: Any, lower: Tensor, upper: Tensor) -> tuple[Tensor, ...]:
        """rule(z, f(z)) for points z [points, neurons] from lower to upper, a chunk at a time."""
        found = []
        for low, high in torch.stack([lower, upper]).flatten(1).split(1 << 14, 1):
            z = torch.stack([low.lerp(high, i / _GRID) for i in range(_GRID)] + [high])
            found.append(torch.stack(rule(z, self.function(z))))
        return torch.cat(found, 1).view(-1, *lower.shape).unbind()

    def _intercept(self, z: Tensor, f: Tensor, k: Tensor) -> Tensor:
        """A lower bound on f - k z, between the grid's points as well as on them."""
        width, line = z.diff(dim=0).abs(), k * z
        dip = (self.curvature / 8 * width**2).fmin((self.slope + k.abs()) / 2 * width)
        gap = f - line
        least = gap[1:].minimum(gap[:-1]) - dip
        if self.monotone:
            least = least.maximum(f[1:].minimum(f[:-1]) - line[1:].maximum(line[:-1]))
        return least.amin(0)

    def _line_under(self, z: Tensor, f: Tensor) -> tuple[Tensor, Tensor]:
        """Of a few slopes, the one whose line is highest in the middle. Any slope is sound."""
        half = _GRID // 2
        tangent = (f[half + 1] - f[half - 1]) / (z[half + 1] - z[half - 1])
        from_left = ((f[1:] - f[0]) / (z[1:] - z[0])).amin(0)
        from_right = ((f[:-1] - f[-1]) / (z[:-1] - z[-1])).amax(0)
        slopes = torch.stack([tangent, from_left, from_right])
        slopes = slopes.nan_to_num(0).clamp(-self.slope, self.slope)
        intercepts = torch.stack([self._intercept(z, f, k) for k in slopes])
        best = (slopes * z[half] + intercepts).argmax(0, keepdim=True)
        return slopes.gather(0, best)[0], intercepts.gather(0, best)[0]

    def _lines(self, z: Tensor, f: Tensor) -> tuple[Tensor, ...]:
        slope, intercept = self._line_under(z, -f)
        return *self._line_under(z, f), -slope, -intercept

    def _range(self, z: Tensor, f: Tensor) -> tuple[Tensor, ...]:
        flat = torch.zeros_like(z[0])
        return self._intercept(z, f, flat), -self._intercept(z, -f, flat)

    @torch.no_grad()
    def lines(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, ...]:
        """The slope and intercept of a line under f on [lower, upper], then of one over it."""
        return self._on_grid(self._lines, lower, upper)

    def interval(self, *boxes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        one, other = (
            super().interval(*boxes) if self.monotone else self._on_grid(self._range, *boxes[0])
        )
        return one.minimum(other), one.maximum(other)


def convolution(weight: Tensor, bias: Tensor | None, stride: Any = 1, padding: Any = 0) -> Any:
    outputs, inputs, *size = weight.shape
    layer = nn.Conv2d(inputs, outputs, tuple(size), stride, padding, device="meta")  # type: ignore[arg-type]
    return filled(layer, weight, weight.new_zeros(outputs) if bias is None else bias)


def dense(weight: Tensor, bias: Tensor | None) -> nn.Module:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    return filled(layer, weight, weight.new_zeros(len(weight)) if bias is None else bias)


def picking(index: Tensor, inputs: int) -> Tensor:
    """The sparse matrix whose row i picks entry index[i], or nothing where that is negative."""
    index = index.flatten()
    rows = (index >= 0).nonzero()[:, 0]
    ones = torch.ones_like(rows, dtype=torch.float64)
    places = torch.stack([rows, index[rows]])
    return torch.sparse_coo_tensor(places, ones, (len(index), inputs), check_invariants=True)


def along(
    matrix: Tensor, bias: Tensor | None, x: Tensor, axes: slice, shape: Sequence[int]
) -> Sparse:
    """A dense or sparse matrix, applied to some adjacent axes of x, which take the `shape`."""
    before, after = x.shape[1 : axes.start], x.shape[axes.stop :]
    outer, inner, matrix = math.prod(before), math.prod(after), matrix.to_sparse().coalesce()
    check_size(outer * inner * len(matrix.values()))
    sizes = torch.tensor(matrix.shape, device=x.device)[:, None, None]
    places = matrix.indices()[:, None] + sizes * torch.arange(outer, device=x.device)[:, None]
    places = places[..., None] * inner + torch.arange(inner, device=x.device)
    weights = matrix.values()[:, None].expand(outer, -1, inner).flatten()
    whole = [n * outer * inner for n in matrix.shape]
    matrix = torch.sparse_coo_tensor(places.flatten(1), weights, whole, check_invariants=True)
    bias = None if bias is None else bias[:, None].expand(outer, -1, inner)
    return Sparse(matrix, bias, x, (*before, *shape, *after))


def channel_map(matrix: Tensor, bias: Tensor | None, x: Tensor) -> nn.Module:
    """A linear map of axis 1. On images it is a convolution, which keeps CROWN's patches."""
    if x.ndim != 4:
        return along(matrix, bias, x, slice(1, 2), [len(matrix)])
    check_size(math.prod(matrix.shape))
    return convolution(matrix.to_dense()[..., None, None], bias)


def linear_map(function: Function, x: Tensor, axis: int = 1) -> Sparse:
    """Any linear function without a bias that treats each index before `axis` alike and alone."""
    shape, inputs = function(x).shape[axis:], math.prod(x.shape[axis:])
    outputs = math.prod(shape)
    check_size(outputs * max(inputs, outputs))
    probe = x.new_zeros(outputs, *[1] * (axis - 1), *x.shape[axis:])
    y, transposed, *_ = torch.func.vjp(function, probe)
    matrix = transposed(torch.eye(outputs).to(x).view_as(y))[0].flatten(1)
    return along(matrix, None, x, slice(axis, x.ndim), shape)


def positions(function: Function, x: Tensor) -> Tensor:
    """Where in a flattened sample each output of `function` comes from, or -1 for a zero."""
    numbers = torch.arange(1, math.prod(x.shape[1:]) + 1, dtype=x.dtype, device=x.device)
    return function(numbers.view(1, *x.shape[1:]))[0].long() - 1


def rearrangement(function: Function, x: Tensor) -> Sparse:
    """Any function that only moves, copies or drops values, or adds zeros."""
    check_size(math.prod(function(x).shape[1:]))
    index = positions(function, x)
    return Sparse(picking(index, math.prod(x.shape[1:])), None, x, index.shape)


def larger(excess: nn.Module, base: nn.Module) -> nn.Module:
    """max(a, b) = relu(a - b) + b, from the linear maps a - b and b."""
    return layers.Residual(nn.Sequential(excess, nn.ReLU()), nn.Sequential(base))


def maximum(windows: Tensor, x: Tensor) -> list[nn.Module]:
    """The maximum over each window. `windows` [places, *shape] indexes a flattened sample."""
    check_size(2 * windows.numel())
    rounds: list[nn.Module] = []
    while not rounds or len(windows) > 1:
        half = (len(windows) + 1) // 2
        a, b = (picking(part, math.prod(x.shape[1:])) for part in (windows[:half], windows[-half:]))
        shape = windows.shape[1:] if half == 1 else [len(a)]
        rounds.append(larger(Sparse(a - b, None, x, shape), Sparse(b, None, x, shape)))
        x = x.new_zeros(0, len(a))
        windows = torch.arange(len(a), device=x.device).view(half, *windows.shape[1:])
    return rounds


def concatenation(branches: Sequence[nn.Sequential], x: Tensor, axis: int = 1) -> nn.Module:
    """Lowered branches joined along `axis`: each is padded with zeros, and they are summed."""
    outputs = [branch(x) for branch in branches]
    total, start, placed = sum(y.shape[axis] for y in outputs), 0, []
    for branch, y in zip(branches, outputs, strict=True):
        index = torch.arange(total, device=x.device) - start
        matrix = picking(index.where(index < y.shape[axis], -1), y.shape[axis])
        placed.append(
            nn.Sequential(*branch, along(matrix, None, y, slice(axis, axis + 1), [total]))
        )
        start += y.shape[axis]
    joined = placed[0]
    for other in placed[1:]:
        joined = nn.Sequential(layers.Residual(joined, other))
    return joined
