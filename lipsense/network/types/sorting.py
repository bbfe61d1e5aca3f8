"""GroupSort. Every order statistic rises with every input."""

from torch import Tensor, nn

from lipsense import layers
from lipsense.network import block_patterns, blocks
from lipsense.network.families import Selection
from lipsense.network.registry import Site, rewrites


class GroupSort(Selection):
    module, settings = layers.GroupSort, ("size",)

    def export(self, layer: layers.GroupSort, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, layer.size)).sort(2, descending=True).values.flatten(1, 2)

    def lirpa(self, layer: layers.GroupSort, site: Site) -> list[nn.Module]:
        rounds = block_patterns.sorting_network(layer.size, site.x)
        return [blocks.Increasing(layer, rounds, site.x)] if rounds else []


class Sort(Selection):
    module, settings = layers.Sort, ("size",)


@rewrites(layers.MaxMin)
def _max_min(layer: layers.MaxMin) -> list[nn.Module]:
    return [layers.GroupSort(layer.size)]
