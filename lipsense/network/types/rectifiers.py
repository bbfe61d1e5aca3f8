"""Piecewise linear activations."""

from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.network.families import Activation, Selection
from lipsense.network.registry import function, rewrites

_LEAK = 0.1


class ReLU(Selection):
    module = nn.ReLU


class LeakyReLU(Activation):
    module, settings, accuracy = nn.LeakyReLU, ("negative_slope",), 2

    def slope(self, layer: nn.LeakyReLU) -> float:
        return max(1, abs(layer.negative_slope))

    def offset(self, layer: nn.LeakyReLU) -> float:
        return 0.0

    def turning_points(self, layer: nn.LeakyReLU) -> tuple[float, ...]:
        return (0.0,) if layer.negative_slope < 0 else ()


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


function("relu")(nn.ReLU)
function("relu6")(nn.ReLU6)
function("leaky_relu")(nn.LeakyReLU)
function("hardtanh")(nn.Hardtanh)
