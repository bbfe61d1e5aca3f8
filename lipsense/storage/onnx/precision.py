"""The rounding of an ONNX runtime, which merges layers and approximates the sigmoid."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.layers import Affine
from lipsense.network.precision import Precision
from lipsense.specification import LogitBounds


@dataclass(frozen=True)
class RuntimePrecision(Precision):
    """A runtime may start a product's sum from a later shift or shortcut, which is then rounded
    once for each of up to `longest_sum` terms. It may also fold up to `scalings` factors into the
    weights, each of which rounds every weight once.
    """

    longest_sum: int = 0
    scalings: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(type(n) is int and n >= 0 for n in (self.longest_sum, self.scalings)):
            raise InputError(f"cannot bound the rounding of {self}")

    @classmethod
    def of_network(cls, network: nn.Module, precision: Precision) -> "RuntimePrecision":
        longest = max((math.prod(weight.shape[1:]) for weight in network.parameters()), default=0)
        scalings = sum(isinstance(layer, Affine) for layer in network.modules())
        return cls(precision.dtype, precision.ending, longest_sum=longest, scalings=scalings)

    def relative(self, roundings: float, products: bool = False) -> float:
        """A product counts twice, since a merged shortcut is at most the product plus the total."""
        merged = roundings + self.scalings if products else self.longest_sum
        return super().relative(roundings + merged, products)

    def least_margin(self, bounds: LogitBounds, winner: Tensor, rivals: Tensor) -> Tensor | float:
        """A runtime's sigmoid has an absolute error c, so it ties very low logits too.

        sigmoid(w) - sigmoid(u) = sigmoid(w) sigmoid(-u) (1 - exp(u - w)) must pass 2 c.
        """
        if self.ending != "sigmoid":
            return super().least_margin(bounds, winner, rivals)
        ends = bounds.lower(torch.cat([winner[None], -rivals])).sigmoid()
        return -(-super().relative(32) / (ends[:, :1] * ends[:, 1:])).log1p()
