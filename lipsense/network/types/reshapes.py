"""Layers that only move values, or do nothing in eval mode."""

from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.network.families import Selection
from lipsense.network.registry import function, rewrites


class Flatten(Selection):
    module, settings = nn.Flatten, ("start_dim", "end_dim")


class Unflatten(Selection):
    module, settings = nn.Unflatten, ("dim", "unflattened_size")


class PixelUnshuffle(Selection):
    module, settings = nn.PixelUnshuffle, ("downscale_factor",)

    def run(self, layer: nn.PixelUnshuffle, x: Tensor) -> Tensor:
        """c (h y) (w x) -> (c y x) h w. Torch's own leaves an empty batch in the wrong shape."""
        split = -1, layer.downscale_factor
        return (
            x.unflatten(-1, split).unflatten(-3, split).movedim((-4, -2), (-2, -1)).flatten(-5, -3)
        )


class PixelShuffle(Selection):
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
