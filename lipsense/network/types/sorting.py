"""GroupSort. Every order statistic rises with every input."""

from torch import Tensor, nn

from lipsense import layers
from lipsense.network.families import Selection
from lipsense.network.registry import rewrites


class GroupSort(Selection):
    module, settings = layers.GroupSort, ("size",)

    def export(self, layer: layers.GroupSort, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, layer.size)).sort(2, descending=True).values.flatten(1, 2)


class Sort(Selection):
    module, settings = layers.Sort, ("size",)


@rewrites(layers.MaxMin)
def _max_min(layer: layers.MaxMin) -> list[nn.Module]:
    return [layers.GroupSort(layer.size)]
