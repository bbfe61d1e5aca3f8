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


_compile = functools.partial(torch.compile, dynamic=False)


@dataclass(frozen=True)
class Case:
    name: str
    ours: Operator
    compiled: Operator
    eager: Operator  # torch.cdist, where it applies
    backward: bool = False


def _by_squaring(x: Tensor, w: Tensor, p: float) -> Tensor:
    size = (x[:, None] - w).abs()
    if math.isinf(p):
        return size.amax(2)
    top = size.amax(2)
    ratio = size * top.reciprocal()[..., None]
    for _ in range(int(math.log2(p))):
        ratio = ratio * ratio
    return top * ratio.sum(2) ** (1 / p)


def _gradient(x: Tensor, w: Tensor, y: Tensor, grad: Tensor, p: float, over: int) -> Tensor:
    power = ratio = (x[:, None] - w) * y.reciprocal()[..., None]
    for _ in range(int(math.log2(p)) - 1):
        ratio = ratio * ratio
        power = power * ratio
    return (power * grad[..., None]).sum(over)


def _compiled_distance(p: float, compiler: Callable[..., Any]) -> Operator:
    """Compiled autograd would store every pair. Recomputing them is several times faster."""
    value, gradient = compiler(_by_squaring), compiler(_gradient)

    class Distance(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, w: Tensor) -> Tensor:
            ctx.save_for_backward(x, w, y := value(x, w, p))
            return y

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
            saved = ctx.saved_tensors
            return gradient(*saved, grad, p, 1), -gradient(*saved, grad, p, 0)

    return Distance.apply


def _interval(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    above, below = x[:, None] - w, w - (x + 0.1)[:, None]
    return torch.maximum(above, below).amax(2).relu(), -torch.minimum(above, below).amin(2)


def _topk(x: Tensor, w: Tensor, coefficients: Tensor) -> Tensor:
    return (x[:, None] - w).abs().topk(len(coefficients)).values @ coefficients


def _row_by_row(operator: Operator) -> Operator:
    """One sample's differences stay in cache, which is the fastest eager form."""
    return lambda x, w: [operator(row, w) for row in x.split(1)]


def cases(
    shape: Sequence[int], device: torch.device, compiler: Callable[..., Any] = _compile
) -> list[Case]:
    if math.prod(shape) > MAX_PAIRS:
        raise InputError(f"the peers need batch x in x out <= {MAX_PAIRS}, to fit in memory")

    def distance(name: str, p: float, backward: bool) -> Case:
        ours, eager = (functools.partial(form, p=p) for form in (lipkernels.distance, torch.cdist))
        return Case(name, ours, _compiled_distance(p, compiler), eager, backward)

    coefficients = [0.75 * 0.25**rank for rank in range(min(10, shape[1]))]
    topk = functools.partial(_topk, coefficients=torch.tensor(coefficients, device=device))
    return [
        distance("l-inf forward", math.inf, False),
        distance("p = 8, forward and backward", 8, True),
        distance("p = 64, forward and backward", 64, True),
        Case(
            "interval",
            lambda x, w: lipkernels.distance_interval(x, x + 0.1, w),
            compiler(_interval),
            _row_by_row(_interval),
        ),
        Case(
            "top-10 forward",
            lambda x, w: lipkernels.topk_distance(x, w, coefficients),
            compiler(topk),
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
        compiled = rate(case.compiled)
    except torch._dynamo.exc.TorchDynamoException as error:  # it needs a C++ compiler
        print(f"torch.compile failed: {str(error).splitlines()[0]}", file=sys.stderr)
    return {
        "operator": case.name,
        "lipsense": ours,
        "torch.compile": compiled,
        "torch.cdist or eager": eager,
        "speed-up": ours / max(eager, compiled or 0),
    }
