"""How far the first layers stretch a budget that has a unit for each feature."""

from torch import Tensor, nn

from lipsense import layers
from lipsense.network.gain import SPARE, largest


def leading_scaling(network: nn.Sequential, units: Tensor) -> tuple[int, float]:
    """How many first layers only scale and reshape, and the most that one unit becomes in them."""
    count, units = 0, units[None]
    for layer in network:
        if isinstance(layer, layers.Affine):
            units = (units.movedim(1, -1) * layer.scale.double().abs()).movedim(-1, 1)
        elif isinstance(layer, nn.Flatten | nn.Unflatten):
            units = layer(units)
        else:
            break
        count, units = count + 1, units * SPARE + 1e-300
    return count, largest(units) * SPARE
