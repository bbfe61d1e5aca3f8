"""Chooses the implementation that serves a tensor."""

import functools
import importlib
import importlib.util
from types import ModuleType

import torch
from torch import Tensor

from lipkernels import reference

MAX_RANKS = 32  # the kernels hold the k largest gaps, or a whole group, in registers or L1


@functools.cache
def _for_device(kind: str) -> ModuleType:
    if kind == "cpu" or (
        kind == "cuda" and torch.version.cuda and importlib.util.find_spec("cupy")
    ):
        return importlib.import_module(f"lipkernels.{kind}")
    return reference


def implementation(x: Tensor, *others: Tensor, ranks: int = 1) -> ModuleType:
    """Numba for float32 on the CPU, CuPy (if installed) for float32 on CUDA, else the reference."""
    empty = any(tensor.numel() == 0 for tensor in (x, *others))
    if empty or x.dtype != torch.float32 or ranks > MAX_RANKS:
        return reference
    return _for_device(x.device.type)
