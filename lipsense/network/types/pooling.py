"""Maxima and means over windows of an image."""

import math
from typing import Any

from torch import Tensor, nn

from lipsense import layers
from lipsense.errors import InputError
from lipsense.network import block_patterns, blocks
from lipsense.network.families import Average, Selection
from lipsense.network.lipschitz import SPARE, LipschitzBound
from lipsense.network.registry import Site, function, pair


class MaxPool2d(Selection):
    module, limits = nn.MaxPool2d, {"padding": 256, "dilation": 4096}
    settings = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")

    def freeze(self, layer: nn.MaxPool2d) -> nn.Module:
        if layer.return_indices:
            raise InputError("cannot bound a MaxPool2d that returns its indices")
        return layer

    def gain(self, layer: nn.MaxPool2d, x: Tensor, outputs: int) -> LipschitzBound:
        """One pixel may be the maximum of every window that it is in."""
        axes = zip(*map(pair, (layer.kernel_size, layer.stride, layer.dilation)), strict=True)
        windows = (min(size, -(-((size - 1) * gap + 1) // stride)) for size, stride, gap in axes)
        return LipschitzBound(1, math.sqrt(math.prod(windows)), 1, outputs)

    def lirpa(self, layer: nn.MaxPool2d, site: Site) -> list[nn.Module]:
        if (x := site.x).ndim != 4:
            raise self.lacks("linear bounds without a channel axis")
        return [blocks.Increasing(layer, block_patterns.max_pool(layer, x, site.rectified), x)]


class AdaptiveMaxPool2d(Selection):
    module, settings = nn.AdaptiveMaxPool2d, ("output_size",)
    limits = {"output_size": 1024}  # noqa: RUF012

    def freeze(self, layer: nn.AdaptiveMaxPool2d) -> nn.Module:
        if layer.return_indices:
            raise InputError("cannot bound an AdaptiveMaxPool2d that returns its indices")
        return layer

    def gain(self, layer: nn.AdaptiveMaxPool2d, x: Tensor, outputs: int) -> LipschitzBound:
        """Of m windows over n pixels, pixel i is in those from floor(i m / n) to before
        ceil((i + 1) m / n)."""
        axes = zip(x.shape[-2:], layer(x).shape[-2:], strict=True)
        windows = (max(-(-(i + 1) * m // n) - i * m // n for i in range(n)) for n, m in axes)
        return LipschitzBound(1, math.sqrt(math.prod(windows)), 1, outputs)


class AvgPool2d(Average):
    module, limits = nn.AvgPool2d, {"padding": 256}
    settings = (
        *("kernel_size", "stride", "padding"),
        *("ceil_mode", "count_include_pad", "divisor_override"),
    )

    def roundings(self, layer: nn.AvgPool2d, x: Tensor) -> float:
        return math.prod(pair(layer.kernel_size)) + 2

    def lirpa(self, layer: nn.AvgPool2d, site: Site) -> list[nn.Module]:
        x, whole_windows = site.x, layer.count_include_pad or not any(pair(layer.padding))
        plain = whole_windows and not (layer.ceil_mode or layer.divisor_override)
        if plain and block_patterns.is_small_window(layer.kernel_size, x):
            mean = block_patterns.taps(layer.kernel_size, x).mean(0)
            return [blocks.convolution(mean, None, layer.stride, layer.padding)]
        return [blocks.linear_map(layer, x, x.ndim - 2)]


class AdaptiveAvgPool2d(Average):
    module, settings = nn.AdaptiveAvgPool2d, ("output_size",)
    limits = {"output_size": 1024}  # noqa: RUF012

    def roundings(self, layer: nn.AdaptiveAvgPool2d, x: Tensor) -> float:
        return x.shape[-2] * x.shape[-1] + 2

    def lirpa(self, layer: nn.Module, site: Site) -> list[nn.Module]:
        return [blocks.linear_map(layer, site.x, site.x.ndim - 2)]


class Summaries(Average):
    module, settings = layers.Summaries, ("size",)

    def gain(self, layer: layers.Summaries, x: Tensor, outputs: int) -> LipschitzBound:
        """A pixel is in one square and four blocks of each of the three pools."""
        return LipschitzBound(1, math.sqrt(15) * SPARE, 1, outputs)

    def roundings(self, layer: layers.Summaries, x: Tensor) -> float:
        return layer.size**2 + 8


@function("max_pool2d")
def _max_pool(kernel_size: Any, stride: Any = None, *rest: Any, **named: Any) -> nn.Module:
    named |= dict(zip(("padding", "dilation", "ceil_mode"), rest, strict=False))
    return nn.MaxPool2d(kernel_size, stride or None, **named)


@function("avg_pool2d")
def _avg_pool(kernel_size: Any, stride: Any = None, *rest: Any, **named: Any) -> nn.Module:
    return nn.AvgPool2d(kernel_size, stride or None, *rest, **named)


function("adaptive_avg_pool2d")(nn.AdaptiveAvgPool2d)
function("adaptive_max_pool2d")(nn.AdaptiveMaxPool2d)
