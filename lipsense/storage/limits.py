"""What a model file's header may claim. A few bytes could otherwise ask for terabytes."""

import json
import math
from typing import Any

from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.network import run
from lipsense.network.registry import type_of

MAX_LAYERS, MAX_VALUES = 10_000, 1 << 24  # the values of one sample, at any layer


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1e300


def _is_layout(layout: Any) -> bool:
    texts = [*(layout.get("features") or ())]
    texts += [layout.get(key) or "" for key in ("label", "mode", "training_samples")]
    return (
        all(isinstance(text, str) for text in texts)
        and all(type(side) is int and side > 0 for side in layout.get("size") or ())
        and layout.get("unit") in (None, "std", "budgets")
    )


_SETTINGS = {
    **dict.fromkeys(["dataset", "norm", "certifier"], lambda value: isinstance(value, str)),
    **dict.fromkeys(["eps", "train_seconds"], _is_number),
    "units": lambda value: value is None or all(map(_is_number, value)),
    "layout": _is_layout,
}


def check_header(header: dict[str, Any]) -> None:
    shape, settings = header["input_shape"] or [1], header["settings"]
    if not all(type(n) is int and n > 0 for n in shape) or math.prod(shape) > MAX_VALUES:
        raise InputError(f"its input shape must be sizes with a product of at most {MAX_VALUES}")
    if json.dumps(header["layers"]).count('"type"') > MAX_LAYERS:
        raise InputError(f"it has more than {MAX_LAYERS} layers")
    for key in _SETTINGS.keys() & settings.keys():
        if not _SETTINGS[key](settings[key]):
            raise InputError(f"its setting {key} is {settings[key]!r}")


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
