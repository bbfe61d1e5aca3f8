"""Randomised smoothing, whose only bounds are those of the `smoothing` certifier."""

from torch import Tensor, nn

from lipsense import layers
from lipsense.errors import InputError
from lipsense.layers.smoothed import MAX_DRAWS, Untraced
from lipsense.network.frozen import freeze_child
from lipsense.network.registry import LayerType, settings_of


class Smoothed(LayerType):
    module, branches = layers.Smoothed, ("base",)
    settings = ("sigma", "votes", "samples", "confidence")
    limits = {"votes": MAX_DRAWS, "samples": MAX_DRAWS}  # noqa: RUF012

    def freeze(self, layer: layers.Smoothed) -> nn.Module:
        return layers.Smoothed(freeze_child(layer, "base"), **settings_of(layer))

    def paths(self, layer: layers.Smoothed, x: Tensor) -> list[tuple[nn.Sequential, Tensor]]:
        return [(layer.base, x)]  # type: ignore[list-item]

    def run(self, layer: layers.Smoothed, x: Tensor) -> Tensor:
        return layer(x)

    def surrogate(self, layer: layers.Smoothed, x: Tensor, p: float) -> Tensor:
        return layer.surrogate(x)

    def export(self, layer: layers.Smoothed, x: Tensor) -> Tensor:
        raise InputError("a smoothed model is a vote over noise, which cannot be exported")


class MajorityVote(Smoothed):
    module = layers.MajorityVote

    def freeze(self, layer: layers.Smoothed) -> nn.Module:
        base = layer.base if isinstance(layer.base, Untraced) else freeze_child(layer, "base")
        return layers.MajorityVote(base, **settings_of(layer))

    def paths(self, layer: layers.Smoothed, x: Tensor) -> list[tuple[nn.Sequential, Tensor]]:
        return [] if isinstance(layer.base, Untraced) else super().paths(layer, x)
