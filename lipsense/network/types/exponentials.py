"""ELU and Softplus: linear far to the right, and exponential to the left."""

import math

from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.network.families import Activation
from lipsense.network.precision import Precision
from lipsense.network.registry import function


class ELU(Activation):
    module, settings, accuracy = nn.ELU, ("alpha",), 16

    def slope(self, layer: nn.ELU) -> float:
        return max(1, abs(layer.alpha))

    def curvature(self, layer: nn.ELU) -> float:
        return 1.0 if layer.alpha == 1 else math.inf

    def offset(self, layer: nn.ELU) -> float:
        return abs(layer.alpha)  # some kernels subtract 1 from exp(x)

    def turning_points(self, layer: nn.ELU) -> tuple[float, ...]:
        return (0.0,) if layer.alpha < 0 else ()


class Softplus(Activation):
    """Torch jumps to x where beta x passes the threshold, by at most exp(-threshold) / beta.

    We run the smooth function, and count the jump as rounding in a user's module.
    """

    module, settings, accuracy = nn.Softplus, ("beta", "threshold"), 16

    def freeze(self, layer: nn.Softplus) -> nn.Module:
        if not (1e-3 <= layer.beta <= 1e6 and 20 <= layer.threshold <= 80):  # exp(89) overflows
            raise InputError("Softplus needs a beta from 0.001 to 1e6, and a threshold of 20 to 80")
        return layer

    def run(self, layer: nn.Softplus, x: Tensor) -> Tensor:
        return nn.functional.softplus(x.double(), layer.beta, 40)  # float64 cannot show this jump

    def relative_error(self, layer: nn.Softplus, x: Tensor, precision: Precision) -> float:
        jump = math.exp(-layer.threshold) / layer.threshold if precision.dtype else 0.0
        return super().relative_error(layer, x, precision) + jump

    def slope(self, layer: nn.Softplus) -> float:
        return 1.0

    def curvature(self, layer: nn.Softplus) -> float:
        return layer.beta / 4

    def offset(self, layer: nn.Softplus) -> float:
        return 0.7 / layer.beta  # log 2

    def turning_points(self, layer: nn.Softplus) -> tuple[float, ...]:
        return ()


function("elu")(nn.ELU)
function("softplus")(nn.Softplus)
