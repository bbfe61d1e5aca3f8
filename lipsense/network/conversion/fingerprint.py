"""What a function really computes from its input, as torch's own operators see it."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lipsense.network.snapshot import contents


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


def _in(value: Any) -> list[Tensor]:
    leaves: list[Any] = []
    torch.fx.node.map_aggregate(value, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _hash(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of(tensors: list[Tensor]) -> list[str]:
    return [_hash(contents(tensor)) for tensor in tensors]


def fingerprint(function: Callable[[Tensor], Any], x: Tensor) -> tuple[Any, Any]:
    """function(x), and a value that is equal for functions which apply the same operators, with
    the same constants, to x."""
    x = x.clone()
    with _Recorder(x) as recorder:
        result = function(x)
    return result, recorder.describe(result)
