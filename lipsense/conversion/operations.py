"""The known layer for each torch function and tensor method."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from lipsense import layers
from lipsense.errors import InputError


def _pooling(kind: type) -> Callable[..., nn.Module]:
    def make(kernel_size: Any, stride: Any = None, *rest: Any, **named: Any) -> nn.Module:
        if kind is nn.MaxPool2d:  # the function's arguments come in another order
            named |= dict(zip(("padding", "dilation", "ceil_mode"), rest, strict=False))
            rest = ()
        return kind(kernel_size, stride or None, *rest, **named)

    return make


def _dropout(p: float = 0.5, training: bool = True, inplace: bool = False) -> nn.Module:
    if training and p:
        raise InputError("dropout is on even in eval mode; pass training=self.training")
    return nn.Identity()


def _clamp(min: float | None = None, max: float | None = None) -> nn.Module:
    if (min, max) == (0, None):
        return nn.ReLU()
    if not (isinstance(min, int | float) and isinstance(max, int | float)):
        raise InputError("clamp needs two numbers, or only min=0")
    return nn.Hardtanh(min, max)


# By the name of a torch function or a tensor method: the layer, from the remaining arguments.
LAYERS: dict[str, Callable[..., nn.Module]] = {
    "adaptive_avg_pool2d": nn.AdaptiveAvgPool2d,
    "avg_pool2d": _pooling(nn.AvgPool2d),
    "clamp": _clamp,
    "contiguous": nn.Identity,
    "dropout": _dropout,
    "dropout2d": _dropout,
    "float": nn.Identity,
    "hardtanh": nn.Hardtanh,
    "leaky_relu": nn.LeakyReLU,
    "max_pool2d": _pooling(nn.MaxPool2d),
    "neg": lambda: layers.Affine(-1.0),
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
}
RESHAPES = {"flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view"}
ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/"}
SHAPES = {"dim", "getattr", "numel", "size"}  # these read no value
SOFTMAXES = {"softmax", "log_softmax", "Softmax", "LogSoftmax"}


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
    given = torch.as_tensor(values[leads], dtype=torch.float64).broadcast_to(shape)
    constant = given[0].reshape(shape[1], -1)[:, 0]
    if not bool((given.movedim(1, -1) == constant).all()):
        raise InputError(f"{symbol} needs one number, or one for each channel")
    if symbol in "*/":
        return layers.Affine(constant if symbol == "*" else 1 / constant)
    sign = -1.0 if symbol == "-" else 1.0
    return layers.Affine(1.0, sign * constant) if leads else layers.Affine(sign, constant)
