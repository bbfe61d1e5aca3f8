"""GELU: x times the normal distribution function of x, or times its tanh approximation."""

from torch import nn

from lipsense.network.families import Activation
from lipsense.network.registry import function

_MINIMA = {"none": -0.7517915246935645, "tanh": -0.7524614220710163}


class GELU(Activation):
    module, settings, accuracy = nn.GELU, ("approximate",), 32

    def slope(self, layer: nn.GELU) -> float:
        return 1.129  # 1.128904 and, with tanh, 1.128993

    def curvature(self, layer: nn.GELU) -> float:
        return 0.7979  # sqrt(2 / pi), at 0

    def offset(self, layer: nn.GELU) -> float:
        return 0.0

    def turning_points(self, layer: nn.GELU) -> tuple[float, ...]:
        return (_MINIMA[layer.approximate],)


function("gelu")(nn.GELU)
