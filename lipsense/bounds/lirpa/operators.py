"""Registers the custom blocks as operators of auto_LiRPA."""

import functools
from typing import Any

from torch import Tensor

from lipsense.bounds.lirpa.compat import auto_lirpa
from lipsense.network.blocks import TRACED


class _Delegate:
    """A node of auto_LiRPA's graph that asks its block."""

    def __init__(self, attr: dict[str, Any], *arguments: Any) -> None:
        super().__init__(attr, *arguments)  # type: ignore[call-arg]
        vars(self)["block"] = TRACED[attr["key"]]  # not as a child, whose weights would count twice

    block: Any

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.block.compute(inputs[0])

    def interval_propagate(self, *boxes: Any) -> tuple[Tensor, Tensor]:
        return self.block.interval(*boxes)

    def infer_batch_dim(self, *_: Any) -> int:
        return 0


class _Map(_Delegate):
    def bound_backward(self, lower: Any, upper: Any, *inputs: Any, **_: Any) -> Any:
        sides = [(None, 0.0) if a is None else self.block.backward(a) for a in (lower, upper)]
        coefficients, offsets = zip(*sides, strict=True)
        return [coefficients] + [(None, None)] * (len(inputs) - 1), *offsets


class _Smooth(_Delegate):
    relaxed_over: Tensor | None = None

    def bound_relax(self, x: Any, **_: Any) -> None:
        if self.relaxed_over is not x.lower:  # many backward passes share one relaxation
            self.relaxed_over, self.found = x.lower, self.block.lines(x.lower, x.upper)
        self.lw, self.lb, self.uw, self.ub = self.found


@functools.cache
def custom_operators() -> dict[str, type]:
    bases = auto_lirpa().bound_ops
    return {
        "lipsense::Map": type("BoundMap", (_Map, bases.Bound), {}),
        "lipsense::Smooth": type("BoundSmooth", (_Smooth, bases.BoundActivation), {}),
    }
