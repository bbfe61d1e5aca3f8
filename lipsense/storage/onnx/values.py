"""The values of a graph that is being read: constants, and those that depend on the input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.storage.limits import MAX_VALUES
from lipsense.storage.onnx.module import Call, Steps

ANY_BATCH = -(2**62) - 12345  # stands for a dynamic batch size in the result of a Shape node


def require(condition: object, cause: str) -> None:
    if not condition:
        raise InputError(cause)


@dataclass
class Builder:
    """The module so far. `budget` counts the values that the file may still make us hold."""

    budget: int
    batch: int = ANY_BATCH
    node: str = ""  # a plain label for the node that is being read
    steps: Steps = field(default_factory=Steps)

    def spend(self, shape: Sequence[int]) -> None:
        require(all(size >= 0 for size in shape), f"the shape {list(shape)} has a negative size")
        self.budget -= math.prod(max(size, 1) for size in shape)
        require(self.budget >= 0, "it needs far more memory than the file's size explains")


@dataclass(eq=False)
class Variable:
    """A value that depends on the input. `empty` is that value for a batch of no samples."""

    builder: Builder
    index: int
    empty: Tensor
    sigmoid_of: "Variable | None" = None  # these two let later nodes recognise a whole activation
    softplus_of: "Variable | None" = None

    def __post_init__(self) -> None:
        size = math.prod(self.shape[1:])
        require(0 < size <= MAX_VALUES, f"a sample must have 1 to {MAX_VALUES} values, not {size}")
        self.builder.spend(self.shape[1:])

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.builder.batch, *self.empty.shape[1:])

    @property
    def ndim(self) -> int:
        return self.empty.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self.empty.dtype

    def then(self, step: Callable[..., Tensor], *others: "Variable") -> "Variable":
        """The result of a module or function of this value and the others."""
        steps, inputs = self.builder.steps, (self, *others)
        empty = step(*(each.empty for each in inputs))
        require(empty.ndim and not len(empty), "it would mix the samples of a batch")
        steps.sources.append([each.index for each in inputs])
        name = f"{self.builder.node}_{len(steps.sources)}"
        steps.add_module(name, step if isinstance(step, nn.Module) else Call(step))
        return Variable(self.builder, len(steps.sources), empty)

    def reshape(self, shape: Sequence[int]) -> "Variable":
        """As `Tensor.reshape`, for shapes that keep the batch first."""
        size, first, rest = math.prod(self.shape[1:]), list(shape[:1]), list(shape[1:])
        if first == [self.builder.batch] and rest.count(-1) == 1:
            rest[rest.index(-1)] = size // max(1, -math.prod(rest))
        keeps = first in ([self.builder.batch], [-1]) and math.prod(rest) == size
        require(keeps and min(rest, default=1) > 0, "it would mix the samples of a batch")
        return self.then(lambda x: x.reshape(-1, *rest))


Value = Tensor | Variable
