"""What whole families of layer types share. A new type usually extends one of these."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.layers import Regions, Smoothed
from lipsense.network import blocks
from lipsense.network.frozen import freeze_child, run, run_exported, run_surrogate
from lipsense.network.lipschitz import LipschitzBound, largest
from lipsense.network.registry import Box, LayerType, Site, settings_of
from lipsense.specification import ROUNDOFF


class Selection(LayerType):
    """Moves, picks or sorts values, so that no output falls when an input rises.

    Nothing is rounded. Unless `gain` says otherwise, no input reaches two outputs.
    """

    def run(self, layer: Any, x: Tensor) -> Tensor:
        return layer(x)

    def gain(self, layer: Any, x: Tensor, outputs: int) -> LipschitzBound:
        return LipschitzBound.uniform(1, outputs)

    def interval(self, layer: Any, lower: Tensor, upper: Tensor) -> Box:
        return layer(lower), layer(upper)

    def roundings(self, layer: Any, x: Tensor) -> float:
        return 0


class Rearrangement(Selection):
    """Moves, copies or drops values, whatever they are."""

    def lirpa(self, layer: Any, site: Site) -> list[nn.Module]:
        return [blocks.rearrangement(functools.partial(self.run, layer), site.x)]


def copying_gain(layer: Callable[[Tensor], Tensor], x: Tensor, outputs: int) -> LipschitzBound:
    """For a linear layer whose weights share one sign, such as an average or an upsampling.

    A tensor of ones gives its row sums and, backwards, its column sums.
    """
    with torch.inference_mode(False), torch.enable_grad():
        ones = torch.ones(x.shape, dtype=torch.float64, device=x.device, requires_grad=True)
        row_sums = layer(ones)
        column_sums = torch.autograd.grad(row_sums.sum(), ones)[0]
    l2 = math.sqrt(largest(row_sums) * largest(column_sums))
    return LipschitzBound(largest(row_sums), l2, min(l2, largest(row_sums)), outputs)


class Average(LayerType):
    """Each output is a mean of inputs."""

    def gain(self, layer: Any, x: Tensor, outputs: int) -> LipschitzBound:
        return copying_gain(layer, x, outputs)

    def terms(self, layer: Any, size: Tensor) -> Tensor:
        return layer(size).abs()

    def headroom(self, layer: Any, x: Tensor) -> float:
        """A window is summed before it is divided."""
        return max(self.roundings(layer, x), abs(getattr(layer, "divisor_override", None) or 1))

    def interval(self, layer: Any, lower: Tensor, upper: Tensor) -> Box:
        ends, size = (self.run(layer, lower), self.run(layer, upper)), upper.maximum(-lower)
        # Sums need not keep one order, so rounding need not be monotone.
        slack = self.terms(layer, size.double()) * (2 * self.roundings(layer, lower) * ROUNDOFF)
        return torch.minimum(*ends) - slack, torch.maximum(*ends) + slack


class Activation(LayerType):
    """A function f of each value alone, with |f'| <= `slope` and |f(x)| <= slope |x| + `offset`.

    It is monotone between its `turning_points`, and computed to within `accuracy` roundings of
    that size, or of `bound` if that is less.
    """

    accuracy: ClassVar[float]
    bound: ClassVar[float] = math.inf

    def slope(self, layer: Any) -> float:
        raise self.lacks("bound on its slope")

    def curvature(self, layer: Any) -> float:
        """A bound on |f''|, which is infinite if the slope jumps."""
        raise self.lacks("bound on its curvature")

    def offset(self, layer: Any) -> float:
        raise self.lacks("bound on its size")

    def turning_points(self, layer: Any) -> tuple[float, ...]:
        """Every x at which f' changes sign, to float64's precision."""
        raise self.lacks("interval rule")

    def gain(self, layer: Any, x: Tensor, outputs: int) -> LipschitzBound:
        return LipschitzBound.uniform(self.slope(layer), outputs, self.offset(layer))

    def roundings(self, layer: Any, x: Tensor) -> float:
        return self.accuracy

    def terms(self, layer: Any, size: Tensor) -> Tensor:
        return (size * self.slope(layer) + self.offset(layer)).clamp_max(self.bound)

    def interval(self, layer: Any, lower: Tensor, upper: Tensor) -> Box:
        lower, upper = lower.double(), upper.double()
        inside = (lower.clamp_min(point).minimum(upper) for point in self.turning_points(layer))
        values = [self.run(layer, x) for x in (lower, upper, *inside)]
        low, high = functools.reduce(torch.minimum, values), functools.reduce(torch.maximum, values)
        if self.accuracy <= 2:  # a product or a clip rounds monotonically; a library call may not
            return low, high
        slack = self.terms(layer, upper.maximum(-lower)) * (2 * self.accuracy * ROUNDOFF)
        return low - slack, high + slack

    def lirpa(self, layer: Any, site: Site) -> list[nn.Module]:
        bounds = {"slope": self.slope(layer), "curvature": self.curvature(layer)}
        function, monotone = functools.partial(self.run, layer), not self.turning_points(layer)
        return [blocks.Smooth(function, site.x, self.offset(layer), monotone=monotone, **bounds)]


class Branching(LayerType):
    """Networks side by side. The layer's `join(x, output_of)` combines their outputs."""

    refuses: ClassVar[tuple[type, ...]] = (Regions, Smoothed)

    def freeze(self, layer: Any) -> nn.Module:
        name = self.module.__name__
        for inner in list(layer.modules())[1:]:
            if isinstance(inner, self.refuses):
                raise InputError(f"cannot bound {type(inner).__name__} inside {name}")
            if getattr(inner, "inplace", False):
                raise InputError(f"cannot bound {name}: an in-place layer may change another path")
        return self.module(**self.frozen_branches(layer), **settings_of(layer))

    def frozen_branches(self, layer: Any) -> dict[str, Any]:
        return {"networks": [freeze_child(layer, f"networks.{n}") for n in layer.networks._modules]}

    def run(self, layer: Any, x: Tensor) -> Tensor:
        return layer.join(x, lambda path, part: run(path, part).double())

    def surrogate(self, layer: Any, x: Tensor, p: float) -> Tensor:
        return layer.join(x, functools.partial(run_surrogate, p=p))

    def export(self, layer: Any, x: Tensor) -> Tensor:
        return layer.join(x, lambda path, part: run_exported(path, part).double())
