"""Permuting, slicing, padding and nearest upsampling."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lipsense import layers
from lipsense.errors import InputError
from lipsense.network import blocks
from lipsense.network.families import Rearrangement, copying_gain
from lipsense.network.lipschitz import LipschitzBound
from lipsense.network.registry import Box, Site, function, rewrites

# Torch finds a source pixel by multiplying with 1 / factor. Past 40, or for a fraction, rounding
# can make it pick another pixel in float32 than in float64.
_LARGEST_FACTOR = 32


class Permute(Rearrangement):
    module, settings = layers.Permute, ("dims",)


class Slice(Rearrangement):
    module, settings = layers.Slice, ("dim", "start", "stop", "step")


class Pad(Rearrangement):
    """A user's module rounds the constant, and nothing else."""

    module, settings = layers.Pad, ("padding", "mode", "value")
    limits = {"padding": 4096}  # noqa: RUF012

    def run(self, layer: layers.Pad, x: Tensor) -> Tensor:
        return layer(x.double() if layer.value else x)

    def interval(self, layer: layers.Pad, lower: Tensor, upper: Tensor) -> Box:
        return self.run(layer, lower), self.run(layer, upper)

    def gain(self, layer: layers.Pad, x: Tensor, outputs: int) -> LipschitzBound:
        copies = copying_gain(layers.Pad(layer.padding, layer.mode), x, outputs)
        return replace(copies, offset=abs(layer.value))

    def roundings(self, layer: layers.Pad, x: Tensor) -> float:
        return 2 if layer.value else 0

    def terms(self, layer: layers.Pad, size: Tensor) -> Tensor:
        return layer(torch.zeros_like(size)).abs()

    def lirpa(self, layer: layers.Pad, site: Site) -> list[nn.Module]:
        block = blocks.rearrangement(layers.Pad(layer.padding, layer.mode), site.x)
        block.bias = layer(site.x.new_zeros(1, *site.x.shape[1:])).flatten()
        return [block]


class Upsample(Rearrangement):
    module, settings = nn.Upsample, ("size", "scale_factor", "mode")
    limits = {"size": 4096, "scale_factor": _LARGEST_FACTOR}  # noqa: RUF012

    def freeze(self, layer: nn.Upsample) -> nn.Module:
        if layer.mode not in ("nearest", "nearest-exact"):
            raise InputError(f"cannot bound Upsample in the mode {layer.mode}, only nearest")
        factors = torch.tensor(layer.scale_factor or 1, dtype=torch.float64)
        _check_factors(factors.flatten().tolist())
        return layer

    def run(self, layer: nn.Upsample, x: Tensor) -> Tensor:
        y = layer(x)
        _check_factors([new / old for new, old in zip(y.shape[2:], x.shape[2:], strict=True)])
        return y

    def gain(self, layer: nn.Upsample, x: Tensor, outputs: int) -> LipschitzBound:
        return copying_gain(layer, x, outputs)


def _check_factors(factors: list[float]) -> None:
    if not all(factor in range(1, _LARGEST_FACTOR + 1) for factor in factors):
        raise InputError(f"Upsample needs whole factors up to {_LARGEST_FACTOR}, got {factors}")


@rewrites(nn.UpsamplingNearest2d)
def _nearest(layer: nn.Upsample) -> list[nn.Module]:
    return [nn.Upsample(layer.size, layer.scale_factor)]


@rewrites(nn.ConstantPad1d, nn.ConstantPad2d, nn.ZeroPad1d, nn.ZeroPad2d)
def _constant(layer: Any) -> list[nn.Module]:
    return [layers.Pad(layer.padding, value=layer.value)]


rewrites(nn.ReflectionPad1d, nn.ReflectionPad2d)(lambda m: [layers.Pad(m.padding, "reflect")])
rewrites(nn.ReplicationPad1d, nn.ReplicationPad2d)(lambda m: [layers.Pad(m.padding, "replicate")])
rewrites(nn.CircularPad1d, nn.CircularPad2d)(lambda m: [layers.Pad(m.padding, "circular")])


@function("pad")
def _pad(pad: Any, mode: str = "constant", value: float | None = None) -> nn.Module:
    return layers.Pad(pad, mode, value)


@function("interpolate")
def _interpolate(
    size: Any = None, scale_factor: Any = None, mode: str = "nearest", *_: Any, **__: Any
) -> nn.Module:
    """The other arguments change nothing for whole factors in the nearest modes."""
    factor = tuple(scale_factor) if isinstance(scale_factor, list) else scale_factor
    return nn.Upsample(size if isinstance(size, int | None) else tuple(size), factor, mode)


@function("permute")
def _permute(*order: Any, dims: Any = None) -> nn.Module:
    return layers.Permute(dims or (order[0] if len(order) == 1 else order))
