"""SiLU, or swish: x * sigmoid(x)."""

from torch import nn

from lipsense.network.families import Activation
from lipsense.network.registry import function


class SiLU(Activation):
    module, accuracy = nn.SiLU, 16

    def slope(self, layer: nn.SiLU) -> float:
        return 1.09984  # at x = 2.3994

    def curvature(self, layer: nn.SiLU) -> float:
        return 0.5  # at 0

    def offset(self, layer: nn.SiLU) -> float:
        return 0.0

    def turning_points(self, layer: nn.SiLU) -> tuple[float, ...]:
        return (-1.2784645427610737,)


function("silu")(nn.SiLU)
