"""Notices that a module has changed, however it was edited."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_BOOKKEEPING = set(vars(nn.Module())) - {  # nn.Module's own, which no forward pass reads
    *("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"),
}


def contents(tensor: Tensor) -> np.ndarray:
    """A tensor's bytes, in the order of its indices."""
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy()


class Snapshot:
    """A copy of a module's tensors, and the identity of its parts, hooks and other attributes.

    Tensors are compared by content, since fused optimisers and `.data` write without a trace.
    """

    def __init__(self, module: nn.Module) -> None:
        self._holders: list[dict[Any, Any] | list[Any]] = []
        for part in module.modules():
            held = [value for name, value in vars(part).items() if name not in _BOOKKEEPING]
            self._holders += [vars(part), *(v for v in held if isinstance(v, dict | list))]
        self._values = list(self._current_values())
        tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._copies = [(tensor, _Copy(tensor)) for tensor in tensors]

    def _current_values(self) -> Iterator[Any]:
        for holder in self._holders:
            yield from holder.values() if isinstance(holder, dict) else holder

    def is_current(self) -> bool:
        values = list(self._current_values())
        same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return same and all(copy.equals(tensor) for tensor, copy in self._copies)


class _Copy:
    """On the CPU, comparing bytes is several times quicker than `torch.equal`."""

    def __init__(self, tensor: Tensor) -> None:
        self.form = tensor.shape, tensor.dtype, tensor.device
        self.values = bytearray(contents(tensor)) if tensor.is_cpu else tensor.detach().clone()

    def equals(self, tensor: Tensor) -> bool:
        if (tensor.shape, tensor.dtype, tensor.device) != self.form:
            return False
        if isinstance(self.values, Tensor):
            return torch.equal(self.values, tensor)
        return self.values == contents(tensor).data
