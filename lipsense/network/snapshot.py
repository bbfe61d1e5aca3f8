"""Notices that a module has changed, however it was edited."""

import argparse
import dis
import functools
import gc
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LIBRARIES = {"lipkernels", "lipsense", "numpy", "torch", *sys.stdlib_module_names}
_HOLDERS = (  # the standard types whose contents are followed
    *(Mapping, deque, list, set, tuple, SimpleNamespace, argparse.Namespace),
    *(CellType, MethodType, classmethod, functools.partial, property, staticmethod),
)
_BOOKKEEPING = set(vars(nn.Module())) - {  # nn.Module's own, which no forward pass reads
    *("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"),
}


def contents(tensor: Tensor) -> np.ndarray:
    """A tensor's bytes, in the order of its indices."""
    flat = (
        tensor.detach()
        .to_dense()
        .resolve_conj()
        .resolve_neg()
        .cpu()
        .contiguous()
        .as_strided([tensor.numel()], [1])
    )
    return flat.view(torch.uint8).numpy()


def _is_users(value: Any) -> bool:
    """Whether a class, function or Python module is the user's, so that they may edit it."""
    if isinstance(value, ModuleType) and "-packages" in str(getattr(value, "__file__", "")):
        return False
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(name).partition(".")[0] not in _LIBRARIES


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _instructions(inner)


def _function_reader(function: FunctionType) -> Callable[[], Iterable[Any]]:
    """What a function can read: its closure, defaults and globals, and `module.name` elsewhere."""
    steps = list(_instructions(function.__code__))
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    places = [(function.__globals__, name) for name in names]
    for each in map(function.__globals__.get, names):
        if isinstance(each, ModuleType) and _is_users(each):
            places += [(vars(each), name) for name in attributes & vars(each).keys()]
    own = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__", "__closure__")
    return lambda: [*own(function), *(space.get(name) for space, name in places)]


def _settings_of(module: ModuleType) -> list[Any]:
    """The values in a Python module that are not code, and the modules that it imports."""
    return [v for name, v in vars(module).items() if not (name.startswith("__") or callable(v))]


def _reader(value: Any) -> Callable[[], Iterable[Any]] | None:
    """A function that lists what `value` holds now, or None if there is nothing to follow."""
    if type(value) in (dict, OrderedDict):
        return lambda: [*value, *value.values()]
    if isinstance(value, ModuleType):
        return (lambda: _settings_of(value)) if _is_users(value) else None
    if isinstance(value, FunctionType):
        return _function_reader(value) if _is_users(value) else None
    if isinstance(value, type):
        return (lambda: [*vars(value).values(), *value.__bases__]) if _is_users(value) else None
    if isinstance(value, nn.Module):
        return lambda: [*vars(value).values(), type(value)]
    if isinstance(value, _HOLDERS) or _is_users(type(value)):
        getattr(value, "__dict__", None)  # Python builds it on first use, which would seem a change
        return lambda: [*gc.get_referents(value), *(value if isinstance(value, dict) else ())]
    return None


def _torch_settings() -> tuple[Any, ...]:
    """Those that decide how a module rounds, and the hooks that every module shares."""
    backends: Any = torch.backends
    products = backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv
    hooks = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    switches = backends.cudnn.enabled, backends.mkldnn.enabled
    return *(each.fp32_precision for each in products), *switches, *map(len, hooks)


class Snapshot:
    """A copy of the tensors and arrays that a module can read, and the identity of all else: its
    parts, hooks and attributes at any depth, its class, and the globals that its code names.

    Tensors are compared by content, since fused optimisers and `.data` write without a trace.
    """

    def __init__(self, module: nn.Module) -> None:
        self._settings, self._readers = _torch_settings(), []
        self._copies: list[tuple[Any, _Copy]] = []
        waiting: list[Any] = [module]
        seen = {id(module): module}
        for value in waiting:
            if isinstance(value, Tensor | np.ndarray):
                self._copies.append((value, _Copy(value)))
            elif read := _reader(value):
                self._readers.append(read)
                if isinstance(value, nn.Module):
                    unread = [each for name, each in vars(value).items() if name in _BOOKKEEPING]
                    seen |= {id(each): each for each in unread}
                new = {id(each): each for each in read() if id(each) not in seen}
                seen |= new
                waiting += new.values()
        self._values = self._current_values()

    def _current_values(self) -> list[Any]:
        return [value for read in self._readers for value in read()]

    def is_current(self) -> bool:
        values = self._current_values()
        same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        same = same and self._settings == _torch_settings()
        return same and all(copy.equals(value) for value, copy in self._copies)


class _Copy:
    """On the CPU, comparing bytes is several times quicker than `torch.equal`."""

    def __init__(self, value: Tensor | np.ndarray) -> None:
        self.form = value.shape, value.dtype, getattr(value, "device", None)
        if isinstance(value, np.ndarray):
            self.values: Any = value.tobytes()
        else:
            self.values = bytearray(contents(value)) if value.is_cpu else value.detach().clone()

    def equals(self, value: Tensor | np.ndarray) -> bool:
        if (value.shape, value.dtype, getattr(value, "device", None)) != self.form:
            return False
        if isinstance(value, np.ndarray):
            return self.values == value.tobytes()
        if isinstance(self.values, Tensor):
            return value.is_meta or torch.equal(self.values, value)
        return self.values == contents(value).data
