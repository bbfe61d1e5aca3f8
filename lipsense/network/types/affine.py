"""Scaling and shifting each channel: `Affine`, and batch normalisation in eval mode."""

from typing import Any

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.layers import Affine
from lipsense.network.gain import Gain, largest
from lipsense.network.registry import Box, LayerType, function, rewrites


class AffineType(LayerType):
    module = Affine

    def build(self, arguments: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
        return Affine(**{name: torch.empty(tensor.shape) for name, tensor in tensors.items()})

    def gain(self, layer: Affine, x: Tensor, outputs: int) -> Gain:
        return Gain.uniform(largest(layer.scale), outputs, largest(_shift_terms(layer)))

    def interval(self, layer: Affine, lower: Tensor, upper: Tensor) -> Box:
        ends = self.run(layer, lower), self.run(layer, upper)
        return torch.minimum(*ends), torch.maximum(*ends)

    def roundings(self, layer: Affine, x: Tensor) -> float:
        return 4 if layer.shift_terms is None else 12

    def terms(self, layer: Affine, size: Tensor) -> Tensor:
        return (size.movedim(1, -1) * layer.scale.abs() + _shift_terms(layer)).movedim(-1, 1)


def _shift_terms(layer: Affine) -> Tensor:
    return layer.shift.abs() if layer.shift_terms is None else layer.shift_terms


def normalisation(
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Affine:
    """(x - mean) / sqrt(variance + eps) * weight + bias."""
    if mean is None or variance is None:
        raise InputError("cannot bound BatchNorm1d or BatchNorm2d without running statistics")
    scale = (variance.double() + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    shift, bias = -mean * scale, torch.zeros_like(scale) if bias is None else bias
    return Affine(scale, shift + bias, shift.abs() + bias.abs())


@rewrites(nn.BatchNorm1d, nn.BatchNorm2d)
def _batch_norm(layer: nn.BatchNorm1d | nn.BatchNorm2d) -> list[nn.Module]:
    parts = layer.running_mean, layer.running_var, layer.weight, layer.bias
    return [normalisation(*parts, layer.eps)]


@function("neg")
def _negation() -> nn.Module:
    return Affine(-1.0)
