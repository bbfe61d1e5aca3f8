"""Tanh and the logistic sigmoid."""

from torch import nn

from lipsense.network.families import Activation
from lipsense.network.registry import function


class Tanh(Activation):
    module, accuracy, bound = nn.Tanh, 8, 1.0

    def slope(self, layer: nn.Module) -> float:
        return 1.0

    def curvature(self, layer: nn.Module) -> float:
        return 0.77  # 4 / (3 sqrt 3)

    def offset(self, layer: nn.Module) -> float:
        return 1.0

    def turning_points(self, layer: nn.Module) -> tuple[float, ...]:
        return ()


class Sigmoid(Tanh):
    module = nn.Sigmoid  # type: ignore[assignment]

    def slope(self, layer: nn.Module) -> float:
        return 0.25

    def curvature(self, layer: nn.Module) -> float:
        return 0.0963  # 1 / (6 sqrt 3)


function("tanh")(nn.Tanh)
function("sigmoid")(nn.Sigmoid)
