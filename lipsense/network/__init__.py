"""Frozen networks: chains of known layers, with branches that are summed or concatenated."""

import importlib
import pkgutil

from lipsense.network import types
from lipsense.network.frozen import CHUNK, chunk_size, freeze, propagate, refuse_hooks, run
from lipsense.network.registry import pair, run_layer, settings_of

__all__ = [
    "CHUNK",
    "chunk_size",
    "freeze",
    "pair",
    "propagate",
    "refuse_hooks",
    "run",
    "run_layer",
    "settings_of",
]

for _module in pkgutil.iter_modules(types.__path__):  # each registers its layer types
    importlib.import_module(f"{types.__name__}.{_module.name}")
