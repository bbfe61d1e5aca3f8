"""Networks side by side: summed, concatenated, or each on its own region of the input."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lipsense import layers
from lipsense.network import blocks
from lipsense.network.families import Branching
from lipsense.network.frozen import freeze_child, gains_along, propagate
from lipsense.network.lipschitz import SPARE, LipschitzBound
from lipsense.network.precision import Precision
from lipsense.network.registry import Box, Site


def _path_gain(path: nn.Sequential, x: Tensor) -> tuple[float, float, float]:
    """The constants linf, l2 and l2_to_linf of layers in a row."""
    linf, unit = 1.0, torch.ones((), dtype=torch.float64)
    change = unit, unit
    for gain in gains_along(path, x):
        linf, change = linf * gain.linf * SPARE, gain.stretch(*change)
    return linf, change[1].item(), change[0].item()


class Residual(Branching):
    module, branches = layers.Residual, ("branch", "shortcut")

    def frozen_branches(self, layer: layers.Residual) -> dict[str, Any]:
        return {name: freeze_child(layer, name) for name in self.branches}

    def paths(self, layer: layers.Residual, x: Tensor) -> list[tuple[nn.Sequential, Tensor]]:
        return [(layer.branch, x), (layer.shortcut, x)]

    def gain(self, layer: layers.Residual, x: Tensor, outputs: int) -> LipschitzBound:
        columns = zip(*(_path_gain(*path) for path in self.paths(layer, x)), strict=True)
        linf, l2, l2_to_linf = (sum(column) * SPARE for column in columns)
        return LipschitzBound(linf, l2, l2_to_linf, outputs)

    def roundings(self, layer: layers.Residual, x: Tensor) -> float:
        return 1

    def terms(self, layer: layers.Residual, size: Tensor) -> Tensor:
        """The one addition rounds relative to its result, so here `size` bounds the output."""
        return size

    def enclose(self, layer: Any, lower: Tensor, upper: Tensor, precision: Precision) -> Box:
        one, other = (propagate(*path, upper, precision) for path in self.paths(layer, lower))
        low, high = one[0].double() + other[0], one[1].double() + other[1]
        if precision.dtype is None:
            return low, high
        error = self.rounding_error(layer, high.maximum(-low), precision)
        return low - error, high + error  # type: ignore[operator]

    def lirpa(self, layer: layers.Residual, site: Site) -> list[nn.Module]:
        return [layers.Residual(*site.paths)]


class Concat(Branching):
    module, settings, branches = layers.Concat, ("dim",), ("networks",)

    def paths(self, layer: layers.Concat, x: Tensor) -> list[tuple[nn.Sequential, Tensor]]:
        return [(network, x) for network in layer.networks]  # type: ignore[misc]

    def gain(self, layer: layers.Concat, x: Tensor, outputs: int) -> LipschitzBound:
        linf, l2, l2_to_linf = zip(*(_path_gain(*p) for p in self.paths(layer, x)), strict=True)
        return LipschitzBound(max(linf), math.hypot(*l2) * SPARE, max(l2_to_linf), outputs)

    def roundings(self, layer: layers.Concat, x: Tensor) -> float:
        return 0

    def enclose(self, layer: Any, lower: Tensor, upper: Tensor, precision: Precision) -> Box:
        boxes = [propagate(*path, upper, precision) for path in self.paths(layer, lower)]
        low, high = (torch.cat(ends, layer.dim) for ends in zip(*boxes, strict=True))
        return low, high

    def lirpa(self, layer: layers.Concat, site: Site) -> list[nn.Module]:
        return [blocks.concatenation(site.paths, site.x, layer.dim)]


class Regions(Branching):
    """It has no bounds of its own: `lipsense.bounds.regional` gives each region a certifier."""

    module, settings, branches = layers.Regions, ("windows", "summed"), ("networks",)

    def paths(self, layer: layers.Regions, x: Tensor) -> list[tuple[nn.Sequential, Tensor]]:
        return list(zip(layer.networks, layer.crops(x), strict=True))  # type: ignore[arg-type]
