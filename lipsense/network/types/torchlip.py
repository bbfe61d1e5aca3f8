"""The layers of deel-torchlip 1.0, as what their `forward` computes. No constant is trusted."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lipsense import layers
from lipsense.errors import InputError
from lipsense.network.frozen import copy_of
from lipsense.network.registry import Rewrite, rewrites, settings_of
from lipsense.network.types.l2_pooling import l2_pool
from lipsense.network.types.linear import Conv2d, dense
from lipsense.network.types.rectifiers import prelu
from lipsense.network.types.signals import plain_conv1d


def _theirs(file: str, *names: str) -> Callable[[Rewrite], Rewrite]:
    return rewrites(*(f"deel.torchlip.modules.{file}.{name}" for name in names))


def _scaled(layer: Any, *parts: nn.Module, factor: float = 1.0) -> list[nn.Module]:
    """These parts, times the layer's `k_coef_lip`."""
    scale = torch.tensor(layer._coefficient_lip * factor, dtype=torch.float64)
    return [*parts, layers.Affine(scale)] if scale != 1 else list(parts)


@_theirs("linear", "SpectralLinear", "FrobeniusLinear")
def _linear(layer: Any) -> list[nn.Module]:
    return [dense(layer.weight, layer.bias)]


@_theirs("conv", "SpectralConv1d", "SpectralConv2d", "FrobeniusConv2d")
@_theirs("unconstrained", "PadConv1d", "PadConv2d")
def _convolution(layer: Any) -> list[nn.Module]:
    plain = plain_conv1d(layer) if isinstance(layer, nn.Conv1d) else [Conv2d().freeze(layer)]
    return [layer.pad, *plain] if isinstance(layer.pad, nn.Module) else list(plain)


@rewrites("deel.torchlip.functional.SymmetricPad")
def _symmetric_pad(layer: Any) -> list[nn.Module]:
    if min(layer.pad) < 1:
        raise InputError("cannot bound a SymmetricPad of 0, which copies the whole input")
    return [layers.Pad(layer.pad, "symmetric")]


@_theirs("activation", "GroupSort", "GroupSort2", "FullSort")
def _sort(layer: Any) -> list[nn.Module]:
    if layer.group_size != 2:
        return _scaled(layer, layers.Sort(layer.group_size))
    # Our GroupSort has a kernel and linear bounds, but puts the largest first.
    return _scaled(layer, layers.Affine(-1.0), layers.GroupSort(2), factor=-1.0)


@_theirs("activation", "MaxMin")
def _max_min(layer: Any) -> list[nn.Module]:
    if layer._dim not in (None, 1):
        raise InputError("cannot bound torchlip's MaxMin along another dim than 1")
    return _scaled(layer, layers.ConcatReLU())


@_theirs("activation", "LPReLU")
def _prelu(layer: Any) -> list[nn.Module]:
    return [prelu(layer.weight.clamp(-layer._coefficient_lip, layer._coefficient_lip))]


@_theirs("pooling", "ScaledAvgPool2d")
def _avg_pool(layer: Any) -> list[nn.Module]:
    pool = nn.AvgPool2d(**settings_of(layer, nn.AvgPool2d))
    return _scaled(layer, pool, factor=layer.scalingFactor)


@_theirs("pooling", "ScaledAdaptiveAvgPool2d")
def _global_avg_pool(layer: Any) -> list[nn.Module]:
    return _scaled(layer, layers.ScaledGlobalAvgPool2d())


@_theirs("pooling", "ScaledL2NormPool2d")
def _l2_pool(layer: Any) -> list[nn.Module]:
    return _scaled(layer, l2_pool(2, layer.kernel_size, layer.stride, layer.ceil_mode))


@_theirs("pooling", "ScaledAdaptativeL2NormPool2d")
def _global_l2_pool(layer: Any) -> list[nn.Module]:
    return _scaled(layer, l2_pool(2))


@_theirs("downsampling", "InvertibleDownSampling")
def _down(layer: Any) -> list[nn.Module]:
    return [nn.PixelUnshuffle(layer.downscale_factor)]


@_theirs("upsampling", "InvertibleUpSampling")
def _up(layer: Any) -> list[nn.Module]:
    return [nn.PixelShuffle(layer.upscale_factor)]


@_theirs("normalization", "BatchCentering", "BatchLipNorm")
def _batch_centering(layer: Any) -> list[nn.Module]:
    layer = copy_of(layer)  # reading its mean changes its buffers
    mean, scale = layer._get_mean_and_update().double(), layer.get_scaling().double()
    bias = torch.zeros_like(mean) if layer.bias is None else layer.bias
    return [layers.Affine(scale, bias - mean * scale, bias.abs() + (mean * scale).abs())]


@_theirs("normalization", "ScaleBiasLayer")
def _scale_and_bias(layer: Any) -> list[nn.Module]:
    scale = torch.as_tensor(layer.scalar, dtype=torch.float64)
    return [layers.Affine(scale, 0.0 if layer.bias is None else layer.bias)]


@_theirs("normalization", "LayerCentering")
def _layer_centering(layer: Any) -> list[nn.Module]:
    if isinstance(layer.dim, int) or {dim % 4 for dim in layer.dim} != {2, 3}:
        raise InputError("cannot bound LayerCentering over other dims than height and width")
    shift = [] if layer.bias is None else [layers.Affine(1.0, layer.bias)]
    return [layers.Centering2d(), *shift]
