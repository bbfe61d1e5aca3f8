"""Chooses the implementation that serves a tensor."""

import functools
import importlib
import importlib.util
from types import ModuleType

import torch
from torch import _C, Tensor

from lipkernels import reference

MAX_RANKS = 32  # the kernels hold the k largest gaps, or a whole group, in registers or L1
_PLAIN = Tensor, torch.nn.Parameter


def require_cupy() -> None:
    """Raise ImportError if torch is built for CUDA and CuPy is not installed."""
    if torch.version.cuda and not importlib.util.find_spec("cupy"):
        package = f"cupy-cuda{torch.version.cuda.split('.')[0]}x"
        raise ImportError(f"the CUDA kernels need CuPy; install it with: pip install {package}")


@functools.cache
def for_device(kind: str) -> ModuleType:
    if kind == "cuda":
        require_cupy()
    if kind == "cpu" or (kind == "cuda" and torch.version.cuda):
        return importlib.import_module(f"lipkernels.{kind}")
    return reference


def skipping_on_cpu() -> ModuleType:
    """The CPU kernels that have no counterpart on other devices."""
    return importlib.import_module("lipkernels.cpu.sparse")


def can_skip_dispatcher(x: Tensor, w: Tensor) -> bool:
    """Whether these are plain CPU float32 matrices that no autograd, tracer or transform follows.

    Torch's dispatcher takes longer than a small layer's arithmetic.
    """
    return (
        not torch.compiler.is_compiling()
        and type(x) in _PLAIN
        and type(w) in _PLAIN
        and x.dtype is w.dtype is torch.float32
        and x.is_cpu
        and w.is_cpu
        and x.is_contiguous()
        and w.is_contiguous()
        and not (x.is_neg() or w.is_neg())
        and not ((x.requires_grad or w.requires_grad) and torch.is_grad_enabled())
        and not (_C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active())
        and not _C._is_tracing()
    )


def implementation(x: Tensor, *others: Tensor, ranks: int = 1, sorts: bool = False) -> ModuleType:
    """Numba for float32 on the CPU, CuPy for float32 on CUDA, else the reference.

    An operator that `sorts` also has kernels for float64, in which models are certified.
    """
    served = x.dtype == torch.float32 or (sorts and x.dtype == torch.float64)
    empty = any(tensor.numel() == 0 for tensor in (x, *others))
    if empty or not served or ranks > MAX_RANKS:
        return reference
    return for_device(x.device.type)
