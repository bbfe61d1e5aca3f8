"""Piecewise linear activations."""

import torch
from torch import Tensor, nn

from lipsense import layers
from lipsense.errors import InputError
from lipsense.network import blocks
from lipsense.network.block_patterns import identity, two_relus
from lipsense.network.families import Activation, Selection
from lipsense.network.lipschitz import largest
from lipsense.network.registry import Box, Site, function, rewrites

_LEAK = 0.1


class ReLU(Selection):
    module = nn.ReLU

    def lirpa(self, layer: nn.ReLU, site: Site) -> list[nn.Module]:
        return [nn.ReLU()]


class LeakyReLU(Activation):
    module, settings, accuracy = nn.LeakyReLU, ("negative_slope",), 2

    def slope(self, layer: nn.LeakyReLU) -> float:
        return max(1, abs(layer.negative_slope))

    def offset(self, layer: nn.LeakyReLU) -> float:
        return 0.0

    def turning_points(self, layer: nn.LeakyReLU) -> tuple[float, ...]:
        return (0.0,) if layer.negative_slope < 0 else ()

    def lirpa(self, layer: nn.LeakyReLU, site: Site) -> list[nn.Module]:
        return two_relus(site.x, (1, -1), (0, 0), -layer.negative_slope, 0)


class PReLU(Activation):
    module, settings, accuracy = nn.PReLU, ("num_parameters",), 2

    def run(self, layer: nn.PReLU, x: Tensor) -> Tensor:
        return nn.functional.prelu(x.double(), layer.weight.double())

    def surrogate(self, layer: nn.PReLU, x: Tensor, p: float) -> Tensor:
        return layer(x.to(layer.weight.dtype))

    def slope(self, layer: nn.PReLU) -> float:
        return max(largest(layer.weight), 1)

    def offset(self, layer: nn.PReLU) -> float:
        return 0.0

    def turning_points(self, layer: nn.PReLU) -> tuple[float, ...]:
        return (0.0,)

    def lirpa(self, layer: nn.PReLU, site: Site) -> list[nn.Module]:
        return two_relus(site.x, (1, -1), (0, 0), -layer.weight.double().expand(site.x.shape[1]), 0)


class Abs(Activation):
    module, accuracy = layers.Abs, 0

    def slope(self, layer: layers.Abs) -> float:
        return 1.0

    def offset(self, layer: layers.Abs) -> float:
        return 0.0

    def turning_points(self, layer: layers.Abs) -> tuple[float, ...]:
        return (0.0,)

    def lirpa(self, layer: layers.Abs, site: Site) -> list[nn.Module]:
        return two_relus(site.x, (1, -1), (0, 0), 1, 0)


class ConcatReLU(Selection):
    """An input's two outputs share its change between them, and the second falls as it rises."""

    module = layers.ConcatReLU

    def interval(self, layer: layers.ConcatReLU, lower: Tensor, upper: Tensor) -> Box:
        return torch.cat([lower, -upper], 1).relu(), torch.cat([upper, -lower], 1).relu()

    def lirpa(self, layer: layers.ConcatReLU, site: Site) -> list[nn.Module]:
        both = torch.cat([identity(site.x), -identity(site.x)])
        return [blocks.channel_map(both, None, site.x), nn.ReLU()]


class Hardtanh(Activation):
    module, settings, accuracy = nn.Hardtanh, ("min_val", "max_val"), 1  # its ends are rounded

    def slope(self, layer: nn.Hardtanh) -> float:
        return 1.0

    def offset(self, layer: nn.Hardtanh) -> float:
        return max(layer.min_val, -layer.max_val, 0)

    def turning_points(self, layer: nn.Hardtanh) -> tuple[float, ...]:
        return ()

    def surrogate(self, layer: nn.Hardtanh, x: Tensor, p: float) -> Tensor:
        """A clipped value may still be within reach of its end, so it keeps a small gradient."""
        return layer(x) + _LEAK * (x - x.detach())

    def lirpa(self, layer: nn.Hardtanh, site: Site) -> list[nn.Module]:
        clip = two_relus(site.x, (1, 1), (layer.min_val, layer.max_val), -1, layer.min_val)
        return [blocks.Increasing(layer, clip, site.x)]


@rewrites(nn.ReLU6)
def _relu6(layer: nn.ReLU6) -> list[nn.Module]:
    return [nn.Hardtanh(layer.min_val, layer.max_val)]


@function("clamp")
def _clamp(min: float | None = None, max: float | None = None) -> nn.Module:
    if (min, max) == (0, None):
        return nn.ReLU()
    if not (isinstance(min, int | float) and isinstance(max, int | float)):
        raise InputError("clamp needs two numbers, or only min=0")
    return nn.Hardtanh(min, max)


@function("prelu")
def prelu(weight: Tensor) -> nn.Module:
    layer = nn.PReLU(weight.numel(), device="meta")
    layer.weight = nn.Parameter(weight.detach().flatten())
    return layer


function("abs")(layers.Abs)
function("relu")(nn.ReLU)
function("relu6")(nn.ReLU6)
function("leaky_relu")(nn.LeakyReLU)
function("hardtanh")(nn.Hardtanh)
