"""Layers that only move values, or do nothing in eval mode."""

from typing import ClassVar

from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.network import block_patterns, blocks
from lipsense.network.families import Rearrangement, Selection
from lipsense.network.registry import Site, function, rewrites


class Flatten(Selection):
    module: ClassVar[type[nn.Module]] = nn.Flatten
    settings = ("start_dim", "end_dim")

    def lirpa(self, layer: nn.Module, site: Site) -> list[nn.Module]:
        shape = layer(site.x).shape[1:]
        return [] if shape == site.x.shape[1:] else [blocks.Reshape(site.x, shape)]


class Unflatten(Flatten):
    module, settings = nn.Unflatten, ("dim", "unflattened_size")


class PixelUnshuffle(Rearrangement):
    module, settings = nn.PixelUnshuffle, ("downscale_factor",)

    def run(self, layer: nn.PixelUnshuffle, x: Tensor) -> Tensor:
        """c (h y) (w x) -> (c y x) h w. Torch's own leaves an empty batch in the wrong shape."""
        split = -1, layer.downscale_factor
        return (
            x.unflatten(-1, split).unflatten(-3, split).movedim((-4, -2), (-2, -1)).flatten(-5, -3)
        )

    def lirpa(self, layer: nn.PixelUnshuffle, site: Site) -> list[nn.Module]:
        if not block_patterns.is_small_window(size := layer.downscale_factor, site.x):
            return super().lirpa(layer, site)
        taps = block_patterns.taps(size, site.x).transpose(0, 1).flatten(0, 1)
        return [blocks.convolution(taps, None, size)]


class PixelShuffle(Rearrangement):
    module, settings = nn.PixelShuffle, ("upscale_factor",)

    def run(self, layer: nn.PixelShuffle, x: Tensor) -> Tensor:
        """(c y x) h w -> c (h y) (w x)."""
        split = -1, layer.upscale_factor, layer.upscale_factor
        return x.unflatten(-3, split).movedim((-2, -1), (-4, -2)).flatten(-2).flatten(-3, -2)


@rewrites(nn.AlphaDropout, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Identity)
def _nothing(layer: nn.Module) -> list[nn.Module]:
    return []


@function("dropout", "dropout1d", "dropout2d")
def _dropout(p: float = 0.5, training: bool = True, inplace: bool = False) -> nn.Module:
    if training and p:
        raise InputError("dropout is on even in eval mode; pass training=self.training")
    return nn.Identity()


function("contiguous", "float")(nn.Identity)
function("pixel_shuffle")(nn.PixelShuffle)
function("pixel_unshuffle")(nn.PixelUnshuffle)
