"""What a model file's header may claim. A few bytes could otherwise ask for terabytes."""

import json
import math
from typing import Any

from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.network import run
from lipsense.network.registry import type_of

MAX_LAYERS, MAX_VALUES = 10_000, 1 << 24  # the values of one sample, at any layer


def check_header(header: dict[str, Any]) -> None:
    shape = header["input_shape"] or [1]
    if not all(type(n) is int and n > 0 for n in shape) or math.prod(shape) > MAX_VALUES:
        raise InputError(f"its input shape must be sizes with a product of at most {MAX_VALUES}")
    if json.dumps(header["layers"]).count('"type"') > MAX_LAYERS:
        raise InputError(f"it has more than {MAX_LAYERS} layers")


def check_layer(arguments: dict[str, Any], limits: dict[str, int]) -> None:
    for key, limit in limits.items():
        sizes = arguments[key] if isinstance(arguments[key], tuple) else [arguments[key]]
        if any(not isinstance(size, str | None) and size > limit for size in sizes):
            raise InputError(f"a layer's {key} is past the limit of {limit}")


def check_activations(network: nn.Module, empty: Tensor) -> None:
    """A batch of no samples finds every shape, and takes no memory."""
    for layer in network.children():
        for path in type_of(layer).paths(layer, empty):
            check_activations(*path)
        if math.prod((empty := run(nn.Sequential(layer), empty)).shape[1:]) > MAX_VALUES:
            raise InputError(f"a layer would give more than {MAX_VALUES} values a sample")
