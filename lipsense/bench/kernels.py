"""The kernels beside the fastest ways to write them in plain torch."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import lipkernels
from lipsense.bench.timing import median_seconds
from lipsense.errors import InputError

Operator = Callable[[Tensor, Tensor], Any]
MAX_PAIRS = 1 << 30  # the peers may hold several tensors of every pair


@dataclass(frozen=True)
class Case:
    name: str
    ours: Operator
    formula: Operator  # for torch.compile
    eager: Operator  # torch.cdist, where it applies
    backward: bool = False


def _by_squaring(x: Tensor, w: Tensor, p: float) -> Tensor:
    size = (x[:, None] - w).abs()
    if math.isinf(p):
        return size.amax(2)
    top = size.detach().amax(2)
    ratio = size * top.reciprocal()[..., None]
    for _ in range(int(math.log2(p))):
        ratio = ratio * ratio
    return top * ratio.sum(2) ** (1 / p)


def _interval(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    above, below = x[:, None] - w, w - (x + 0.1)[:, None]
    return torch.maximum(above, below).amax(2).relu(), -torch.minimum(above, below).amin(2)


def _topk(x: Tensor, w: Tensor, coefficients: Tensor) -> Tensor:
    return (x[:, None] - w).abs().topk(len(coefficients)).values @ coefficients


def _row_by_row(operator: Operator) -> Operator:
    """One sample's differences stay in cache, which is the fastest eager form."""
    return lambda x, w: [operator(row, w) for row in x.split(1)]


def cases(shape: Sequence[int], device: torch.device) -> list[Case]:
    if math.prod(shape) > MAX_PAIRS:
        raise InputError(f"the peers need batch x in x out <= {MAX_PAIRS}, to fit in memory")

    def distance(name: str, p: float, backward: bool) -> Case:
        ours, formula, eager = (
            functools.partial(form, p=p)
            for form in (lipkernels.distance, _by_squaring, torch.cdist)
        )
        return Case(name, ours, formula, eager, backward)

    coefficients = [0.75 * 0.25**rank for rank in range(min(10, shape[1]))]
    topk = functools.partial(_topk, coefficients=torch.tensor(coefficients, device=device))
    return [
        distance("l-inf forward", math.inf, False),
        distance("p = 8, forward and backward", 8, True),
        distance("p = 64, forward and backward", 64, True),
        Case(
            "interval",
            lambda x, w: lipkernels.distance_interval(x, x + 0.1, w),
            _interval,
            _row_by_row(_interval),
        ),
        Case(
            "top-10 forward",
            lambda x, w: lipkernels.topk_distance(x, w, coefficients),
            topk,
            _row_by_row(topk),
        ),
    ]


def measure(case: Case, shape: Sequence[int], device: torch.device) -> dict[str, Any]:
    batch, inputs, outputs = shape
    x, w = (
        torch.randn(n, inputs, device=device, requires_grad=case.backward) for n in (batch, outputs)
    )
    grad = torch.randn(batch, outputs, device=device)

    def rate(operator: Operator) -> float:
        def job() -> object:
            y = operator(x, w)
            return torch.autograd.grad(y, (x, w), grad) if case.backward else y

        return math.prod(shape) / median_seconds(job, device) / 1e9

    ours, eager, compiled = rate(case.ours), rate(case.eager), None
    try:
        torch.compiler.reset()
        compiled = rate(torch.compile(case.formula, dynamic=False))
    except torch._dynamo.exc.TorchDynamoException as error:  # it needs a C++ compiler
        print(f"torch.compile failed: {str(error).splitlines()[0]}", file=sys.stderr)
    return {
        "operator": case.name,
        "lipsense": ours,
        "torch.compile": compiled,
        "torch.cdist or eager": eager,
        "speed-up": ours / max(eager, compiled or 0),
    }
