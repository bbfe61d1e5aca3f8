"""The first layers of a network that only scale, shift and reshape its input."""

import itertools

from torch import Tensor, nn

from lipsense.layers import Affine
from lipsense.network.lipschitz import SPARE, largest
from lipsense.network.precision import Precision
from lipsense.network.registry import type_of


def count_scalings(network: nn.Sequential) -> int:
    kinds = Affine | nn.Flatten | nn.Unflatten
    return len(list(itertools.takewhile(lambda layer: isinstance(layer, kinds), network)))


def stretched_unit(scaling: nn.Sequential, units: Tensor) -> float:
    """The most that one unit of any feature becomes in these layers."""
    units = units[None].double()
    for layer in scaling:
        if isinstance(layer, Affine):
            units = (units.movedim(1, -1) * layer.scale.abs()).movedim(-1, 1) * SPARE + 1e-300
        else:
            units = layer(units)
    return largest(units) * SPARE


def scaling_error(scaling: nn.Sequential, x: Tensor, precision: Precision) -> tuple[Tensor, float]:
    """The terms of each scaled value, and the share of them that rounding can move it by.

    It includes the rounding of x itself, and underflow.
    """
    share = precision.relative(1 + sum(type_of(each).roundings(each, x) for each in scaling))
    floor = 16 * precision.underflow / share
    terms = x.double().abs() + floor
    for layer in scaling:
        is_affine = isinstance(layer, Affine)
        terms = type_of(layer).terms(layer, terms) + floor if is_affine else layer(terms)
    return terms, share
