"""Traced operations that are no layer of their own: reshapes, arithmetic and means."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from lipsense import layers
from lipsense.errors import InputError

RESHAPES = {"flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view"}
ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/"}
SHAPES = {"dim", "getattr", "numel", "size"}  # these read no value
SOFTMAXES = {"softmax": "softmax", "Softmax": "softmax"}
SOFTMAXES |= {"log_softmax": "log_softmax", "LogSoftmax": "log_softmax"}


def averages_pixels(args: Sequence[Any], named: dict[str, Any]) -> bool:
    dims = named.get("dim", (*args, None)[0])
    return isinstance(dims, Sequence) and {dim % 4 for dim in dims} == {2, 3}


def affine(
    symbol: str,
    nodes: Sequence[Any],
    values: Sequence[Any],
    source: fx.Node,
    shape: tuple[int, ...],
) -> nn.Module:
    """Arithmetic with one number, or with one for each channel."""
    leads = nodes[0] is source
    if nodes[0] is nodes[1] or (symbol == "/" and not leads):
        raise InputError(f"{symbol} has no known bound here")
    device = values[not leads].device
    given = torch.as_tensor(values[leads], dtype=torch.float64, device=device).broadcast_to(shape)
    constant = given[0].reshape(shape[1], -1)[:, 0]
    if not bool((given.movedim(1, -1) == constant).all()):
        raise InputError(f"{symbol} needs one number, or one for each channel")
    if symbol in "*/":
        return layers.Affine(constant if symbol == "*" else 1 / constant)
    sign = -1.0 if symbol == "-" else 1.0
    return layers.Affine(1.0, sign * constant) if leads else layers.Affine(sign, constant)
