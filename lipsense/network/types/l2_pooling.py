"""Pooling and centring that keep the l2 norm."""

import math
from typing import Any

from torch import Tensor, nn

from lipsense import layers
from lipsense.errors import InputError
from lipsense.network import blocks
from lipsense.network.families import Average, copying_gain
from lipsense.network.lipschitz import SPARE, LipschitzBound
from lipsense.network.precision import Precision
from lipsense.network.registry import Box, LayerType, Site, function, rewrites
from lipsense.specification import ROUNDOFF

_UNDERFLOW = 1e-11  # the rounding of this much covers what float32 squares lose near 0


class L2Pool2d(LayerType):
    module, settings = layers.L2Pool2d, ("kernel_size", "stride", "ceil_mode")

    def gain(self, layer: layers.L2Pool2d, x: Tensor, outputs: int) -> LipschitzBound:
        """By the triangle inequality, an output moves by at most the pool of the change."""
        linf = math.sqrt(math.prod(layer.window(x))) * SPARE
        l2 = linf * copying_gain(layer.average, x, outputs).l2
        return LipschitzBound(linf, l2, min(linf, l2), outputs, _UNDERFLOW)

    def interval(self, layer: layers.L2Pool2d, lower: Tensor, upper: Tensor) -> Box:
        nearest, farthest = lower.maximum(-upper).clamp_min(0), upper.maximum(-lower).double()
        slack = self.terms(layer, farthest) * (2 * self.roundings(layer, lower) * ROUNDOFF)
        return self.run(layer, nearest) - slack, self.run(layer, farthest) + slack

    def roundings(self, layer: layers.L2Pool2d, x: Tensor) -> float:
        return math.prod(layer.window(x)) + 8

    def terms(self, layer: layers.L2Pool2d, size: Tensor) -> Tensor:
        return layer(size) + _UNDERFLOW

    def headroom(self, layer: layers.L2Pool2d, x: Tensor) -> float:
        return 2.0**80  # while this times a value fits in float32, so does any sum of squares

    def relative_error(self, layer: layers.L2Pool2d, x: Tensor, precision: Precision) -> float:
        if precision.dtype == "float16":
            raise InputError("cannot bound l2 pooling in float16, whose squares overflow")
        return super().relative_error(layer, x, precision)


class ScaledGlobalAvgPool2d(Average):
    module = layers.ScaledGlobalAvgPool2d

    def roundings(self, layer: nn.Module, x: Tensor) -> float:
        return x.shape[2] * x.shape[3] + 4

    def lirpa(self, layer: nn.Module, site: Site) -> list[nn.Module]:
        return [blocks.linear_map(layer, site.x, 2)]


class Centering2d(LayerType):
    module = layers.Centering2d

    def gain(self, layer: nn.Module, x: Tensor, outputs: int) -> LipschitzBound:
        return LipschitzBound(2, 1, 1, outputs, terms=LipschitzBound.uniform(2, outputs))

    def interval(self, layer: nn.Module, lower: Tensor, upper: Tensor) -> Box:
        centre, reach = (lower.double() + upper) / 2, (upper.double() - lower) / 2
        reach = reach + (centre.abs() + reach) * (2 * self.roundings(layer, lower) * ROUNDOFF)
        centre, reach = layer(centre), self.terms(layer, reach)
        return centre - reach, centre + reach

    def roundings(self, layer: nn.Module, x: Tensor) -> float:
        return x.shape[2] * x.shape[3] + 4

    def terms(self, layer: nn.Module, size: Tensor) -> Tensor:
        return size + size.mean((2, 3), keepdim=True)

    def headroom(self, layer: nn.Module, x: Tensor) -> float:
        return x.shape[2] * x.shape[3]


@function("lp_pool2d")
def l2_pool(norm_type: float, *sizes: Any, **named: Any) -> nn.Module:
    if norm_type != 2:
        raise InputError(f"cannot bound LPPool2d with the power {norm_type}, only 2")
    return layers.L2Pool2d(*sizes, **named)


@rewrites(nn.LPPool2d)
def _lp_pool(layer: nn.LPPool2d) -> list[nn.Module]:
    return [l2_pool(layer.norm_type, layer.kernel_size, layer.stride, layer.ceil_mode)]
