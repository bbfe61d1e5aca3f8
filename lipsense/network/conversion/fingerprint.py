"""What a function really computes from its input, as torch's own operators see it."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lipsense.errors import InputError
from lipsense.network.snapshot import contents

_READERS = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__}


class _Escape(BaseException):
    """A value that depends on the input left torch. A module's `except Exception` lets it pass."""


class _Recorder(TorchDispatchMode):
    """Names each buffer that depends on the input by the operation that last wrote to it."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.names = {x.untyped_storage(): "input"}  # holding a buffer keeps it from being reused

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saves importing torch's compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        computes = not func.is_view and any(t.untyped_storage() in self.names for t in _in(given))
        name = _hash(f"{func}{self.describe(given)}".encode()) if computes else None
        result = func(*args, **given[1])
        if computes and isinstance(result, int | float | complex):
            raise _Escape("a Python number")
        for index, tensor in enumerate(_in(result) if name else ()):
            self.names[tensor.untyped_storage()] = f"{name}.{index}"
        return result

    def describe(self, value: Any) -> Any:
        return torch.fx.node.map_aggregate(value, self._describe_one)

    def _describe_one(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if name := self.names.get(value.untyped_storage()):
            return name, value.dtype, value.shape, value.stride(), value.storage_offset()
        return digest_of([value]), value.dtype, value.shape


class _ReaderGuard(TorchFunctionMode):
    """Stops the ways of reading a tensor that call no operator."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READERS and args[0].untyped_storage() in self.recorder.names:
            raise _Escape(f"Python with {func.__name__}")
        return func(*args, **kwargs or {})


def _in(value: Any) -> list[Tensor]:
    leaves: list[Any] = []
    torch.fx.node.map_aggregate(value, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _hash(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of(tensors: list[Tensor]) -> list[str]:
    return [_hash(contents(tensor)) for tensor in tensors]


def fingerprint(
    function: Callable[[Tensor], Any], x: Tensor, grad: bool = False
) -> tuple[Any, Any]:
    """function(x), and a value that is equal for functions which apply the same operators, with
    the same constants, to x. A function that reads values of x into Python is refused."""
    x = x.clone()
    try:
        with torch.set_grad_enabled(grad), _Recorder(x) as recorder, _ReaderGuard(recorder):
            result = function(x)
    except _Escape as way:
        raise InputError(f"it reads its input into {way}, which control flow may use") from None
    return result, recorder.describe(result)
