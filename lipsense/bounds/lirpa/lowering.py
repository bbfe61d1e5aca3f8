"""Rewrites a frozen network in the few blocks whose bounds and rounding are accounted for."""

from typing import Any

import torch
from torch import Tensor, nn

from lipsense import layers
from lipsense.errors import InputError
from lipsense.layers.linear import filled
from lipsense.network import blocks
from lipsense.network.block_patterns import identity
from lipsense.network.precision import OWN, Precision
from lipsense.network.registry import Site, type_of


def _fold(affine: layers.Affine, linear: Any) -> None:
    """The folded bias may cancel, so `bias_magnitude` keeps the size of its terms."""
    linear.bias_magnitude = (linear.bias * affine.scale).abs() + affine.shift.abs()
    weight = (linear.weight.movedim(0, -1) * affine.scale).movedim(-1, 0)
    filled(linear, weight, linear.bias * affine.scale + affine.shift)


def _blocks(layer: nn.Module, x: Tensor, rectified: bool, precision: Precision) -> list[nn.Module]:
    """The layer's blocks. The last notes the `share` of its terms by which the model may err."""
    kind = type_of(layer)
    paths = [_lower(*path, precision) for path in kind.paths(layer, x)]
    found: list[Any] = kind.lirpa(layer, Site(x, rectified, paths))
    if paths or not kind.roundings(layer, x):  # every sum of paths gets its share anyway
        return found
    if isinstance(found[-1], blocks.Increasing):
        if not precision.dtype:
            return found
        found.append(blocks.channel_map(identity(x), None, x))
    # Once for the model, and twice for the values from which a smooth block's lines are drawn.
    ours = kind.relative_error(layer, x, OWN)
    found[-1].share = kind.relative_error(layer, x, precision) * 1.01 + 2 * ours
    return found


def _lower(
    network: nn.Sequential, x: Tensor, precision: Precision, start: int = 0
) -> nn.Sequential:
    result: list[nn.Module] = []
    for index, layer in enumerate(network, start):
        last = result[-1] if result else None
        foldable = isinstance(last, nn.Linear | nn.Conv2d) and not hasattr(last, "bias_magnitude")
        try:
            if isinstance(layer, layers.Affine) and foldable and not precision.dtype:
                _fold(layer, last)
            else:
                found = _blocks(layer, x, isinstance(last, nn.ReLU), precision)
                result, x = result + found, nn.Sequential(*found)(x)
        except InputError as error:
            raise InputError(f"layer {index} ({type(layer).__name__}): {error}") from None
    return nn.Sequential(*result)


def _starts_linearly(path: nn.Sequential) -> bool:
    if len(path) and isinstance(path[0], layers.Residual):
        return _starts_linearly(path[0].branch) and _starts_linearly(path[0].shortcut)
    return len(path) > 0 and isinstance(path[0], nn.Linear | nn.Conv2d | blocks.Sparse)


@torch.no_grad()
def lower(
    network: nn.Sequential, example: Tensor, start: int = 0, precision: Precision = OWN
) -> nn.Sequential:
    """A float64 network that computes the same function, for inputs shaped like `example`.

    It starts with a linear block, as auto_LiRPA forgets an l2 ball at any other, and ends with a
    dense one, which takes in the specification matrix. Refusals count the layers from `start`.
    """
    x = example[:0].double()
    body = _lower(network, x, precision, start)
    if not _starts_linearly(body):
        body.insert(0, blocks.channel_map(identity(x), None, x))
    if not isinstance(body[-1], nn.Linear):
        blocks.check_size((outputs := body(x).shape[1]) ** 2)
        body.append(blocks.dense(torch.eye(outputs).to(x), None))
    return body.requires_grad_(False)
