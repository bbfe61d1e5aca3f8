"""Scaling and shifting each channel: `Affine`, and batch normalisation in eval mode."""

from typing import Any

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.layers import Affine, BatchCentering
from lipsense.network import block_patterns, blocks
from lipsense.network.lipschitz import LipschitzBound, largest
from lipsense.network.precision import Precision
from lipsense.network.registry import Box, LayerType, Site, function, rewrites


class AffineType(LayerType):
    module = Affine

    def build(self, arguments: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
        return Affine(**{name: torch.empty(tensor.shape) for name, tensor in tensors.items()})

    def gain(self, layer: Affine, x: Tensor, outputs: int) -> LipschitzBound:
        return LipschitzBound.uniform(largest(layer.scale), outputs, largest(_shift_terms(layer)))

    def interval(self, layer: Affine, lower: Tensor, upper: Tensor) -> Box:
        ends = self.run(layer, lower), self.run(layer, upper)
        rises = lower.is_cpu and bool((layer.scale > 0).all())  # asking a GPU would stall it
        return ends if rises else (torch.minimum(*ends), torch.maximum(*ends))

    def roundings(self, layer: Affine, x: Tensor) -> float:
        return 4 if layer.shift_terms is None else 12

    def terms(self, layer: Affine, size: Tensor) -> Tensor:
        return (size.movedim(1, -1) * layer.scale.abs() + _shift_terms(layer)).movedim(-1, 1)

    def headroom(self, layer: Affine, x: Tensor) -> float:
        """A normalisation subtracts its mean before it scales."""
        return 1.0 if layer.shift_terms is None else max(1.0, 1 / _smallest(layer.scale))

    def relative_error(self, layer: Affine, x: Tensor, precision: Precision) -> float:
        """A scale, or the divisor that it stands for, must not underflow or overflow."""
        if precision.dtype:
            extreme = max(largest(layer.scale), 1 / _smallest(layer.scale))
            if extreme * precision.underflow > 1:
                raise InputError(
                    f"cannot bound scaling by a factor of {extreme:.3g} in {precision.dtype}; "
                    "wrap the module in lipsense.Classifier"
                )
        return super().relative_error(layer, x, precision)

    def lirpa(self, layer: Affine, site: Site) -> list[nn.Module]:
        x = site.x
        scale, shift = (values.double().expand(x.shape[1]) for values in (layer.scale, layer.shift))
        block = blocks.channel_map(block_patterns.identity(x) * scale, shift, x)
        block.bias_magnitude = _shift_terms(layer).double().expand(x.shape[1])
        return [block]


def _smallest(scale: Tensor) -> float:
    """The least magnitude, other than 0."""
    return scale.abs().where(scale != 0, torch.inf).min().item()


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


@rewrites(BatchCentering)
def _batch_centering(layer: BatchCentering) -> list[nn.Module]:
    return [Affine(1.0, -layer.running_mean)]


@function("neg")
def _negation() -> nn.Module:
    return Affine(-1.0)


@function("batch_norm")
def _functional_batch_norm(
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> nn.Module:
    if training:
        raise InputError("batch_norm uses the batch's statistics; pass training=self.training")
    return normalisation(running_mean, running_var, weight, bias, eps)


@rewrites(
    "torchvision.transforms.transforms.Normalize", "torchvision.transforms.v2._misc.Normalize"
)
def _normalize(layer: Any) -> list[nn.Module]:
    mean, std = (torch.as_tensor(v, dtype=torch.float64) for v in (layer.mean, layer.std))
    shift = (-mean / std).flatten()
    # Its channels are third from last. This Flatten changes nothing, but takes only 4 dimensions.
    images_only = [nn.Flatten(-1, 3)] * (len(shift) > 1)
    return [*images_only, Affine(1 / std.flatten(), shift, shift.abs())]
