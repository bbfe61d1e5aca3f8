"""Distance layers. They run in their weights' dtype, in which they round monotonically."""

import copy
import functools
import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.layers import LinfDistance, SortNetLayer
from lipsense.network.lipschitz import LipschitzBound, largest
from lipsense.network.precision import Precision
from lipsense.network.registry import Box, LayerType

_NEURONS = 32  # ranked at once in an exported layer, which bounds its memory


class Distance(LayerType):
    module = LinfDistance
    settings: ClassVar[tuple[str, ...]] = ("in_features", "out_features")

    def freeze(self, layer: LinfDistance) -> nn.Module:
        exact = copy.copy(layer)
        exact.p = math.inf
        return exact

    def run(self, layer: LinfDistance, x: Tensor) -> Tensor:
        return layer.exact(x)

    def surrogate(self, layer: LinfDistance, x: Tensor, p: float) -> Tensor:
        return layer.surrogate(x, p)

    def export(self, layer: LinfDistance, x: Tensor) -> Tensor:
        return torch.cdist(x.to(layer.weight.dtype), layer.weight, math.inf) + layer.bias

    def gain(self, layer: LinfDistance, x: Tensor, outputs: int) -> LipschitzBound:
        if layer.weight.dtype.itemsize < 4:
            raise InputError(f"{type(layer).__name__} in {layer.weight.dtype} is too coarse")
        offset = largest(layer.weight) + largest(layer.bias)
        return LipschitzBound(1, math.sqrt(outputs), 1, outputs, offset)

    def interval(self, layer: LinfDistance, lower: Tensor, upper: Tensor) -> Box:
        return layer.interval(lower, upper)

    def roundings(self, layer: LinfDistance, x: Tensor) -> float:
        return 2

    def relative_error(self, layer: LinfDistance, x: Tensor, precision: Precision) -> float:
        return self.roundings(layer, x) * torch.finfo(layer.weight.dtype).eps

    def rounding_error(self, layer: LinfDistance, size: Tensor, precision: Precision) -> None:
        """A user's module runs the same kernel."""


class SortNet(Distance):
    module, settings = SortNetLayer, (*Distance.settings, "keep", "k")

    def export(self, layer: SortNetLayer, x: Tensor) -> Tensor:  # type: ignore[override]
        def ranked(weight: Tensor) -> Tensor:
            gaps = (x.to(weight.dtype)[:, None] - weight).abs()
            top = gaps.topk(len(layer.coefficients)).values.unbind(2)
            return functools.reduce(torch.add, map(torch.mul, top, layer.coefficients))

        return torch.cat(list(map(ranked, layer.weight.split(_NEURONS))), 1) + layer.bias

    def roundings(self, layer: SortNetLayer, x: Tensor) -> float:  # type: ignore[override]
        return len(layer.coefficients) + 2
