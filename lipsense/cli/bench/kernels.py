"""The kernels beside the fastest ways to write them in plain torch."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import lipkernels
from lipkernels.functional import POWERS
from lipsense.cli.bench.timing import Job, Rows, Tables, median_seconds, peak_megabytes
from lipsense.errors import InputError

Operator = Callable[[Tensor, Tensor], Any]
MAX_PAIRS = 1 << 30  # the peers may hold several tensors of every pair


compile_static = functools.partial(torch.compile, dynamic=False)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Starts `torch.compile` afresh. If it fails, as without a C++ compiler, the bench goes on."""
    try:
        torch.compiler.reset()
        yield
    except torch._dynamo.exc.TorchDynamoException as error:
        print(f"torch.compile failed: {str(error).splitlines()[0]}", file=sys.stderr)


@dataclass(frozen=True)
class Case:
    name: str
    ours: Operator
    compiled: Operator
    eager: Operator  # torch.cdist, where it applies
    backward: bool = False


def largest_gap(x: Tensor, w: Tensor) -> Tensor:
    return (x[:, None] - w).abs().amax(2)


def _by_squaring(x: Tensor, w: Tensor, p: float) -> Tensor:
    if math.isinf(p):
        return largest_gap(x, w)
    size = (x[:, None] - w).abs()
    top = size.amax(2) if p > 16 else 1  # as in our kernel, low powers need no scaling
    ratio = size * top.reciprocal()[..., None] if isinstance(top, Tensor) else size
    for _ in range(int(math.log2(p))):
        ratio = ratio * ratio
    return top * ratio.sum(2) ** (1 / p)


def _gradient(x: Tensor, w: Tensor, y: Tensor, grad: Tensor, p: float, over: int) -> Tensor:
    if math.isinf(p):
        gap, top = x[:, None] - w, y[..., None]
        return (((gap == top).float() - (gap == -top).float()) * grad[..., None]).sum(over)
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


def _peers_batch(shape: Sequence[int], device: torch.device) -> int:
    """A shape that fills a GPU has too many pairs to store, so its peers take fewer samples."""
    batch, inputs, outputs = shape
    most = max(1, MAX_PAIRS // (inputs * outputs))
    return min(batch, most) if device.type == "cuda" else batch


def distance_case(
    name: str, p: float, backward: bool, compiler: Callable[..., Any] = compile_static
) -> Case:
    ours, eager = (functools.partial(form, p=p) for form in (lipkernels.distance, torch.cdist))
    compiled = _compiled_distance(p, compiler) if backward else compiler(largest_gap)
    return Case(name, ours, compiled, eager, backward)


def cases(
    shape: Sequence[int], device: torch.device, compiler: Callable[..., Any] = compile_static
) -> list[Case]:
    if _peers_batch(shape, device) * shape[1] * shape[2] > MAX_PAIRS:
        raise InputError(f"the peers need batch x in x out <= {MAX_PAIRS}, to fit in memory")

    coefficients = [0.75 * 0.25**rank for rank in range(min(10, shape[1]))]
    topk = functools.partial(_topk, coefficients=torch.tensor(coefficients, device=device))
    return [
        distance_case("l-inf forward", math.inf, False, compiler),
        *(distance_case(f"p = {p:g}, forward and backward", p, True, compiler) for p in POWERS[2:]),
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

    def job(operator: Operator, samples: int = batch) -> Job:
        leaves = x[:samples].detach().requires_grad_(case.backward), w
        forward, given = functools.partial(operator, *leaves), grad[:samples]
        return (lambda: torch.autograd.grad(forward(), leaves, given)) if case.backward else forward

    def rate(operator: Operator, samples: int) -> float:
        return samples * inputs * outputs / median_seconds(job(operator, samples), device) / 1e9

    fewer = _peers_batch(shape, device)
    ours, eager, compiled = rate(case.ours, batch), rate(case.eager, fewer), None
    with compiling():
        compiled = rate(case.compiled, fewer)
    return {
        "operator": case.name,
        "lipsense": ours,
        "torch.compile": compiled,
        "torch.cdist or eager": eager,
        "speed-up": ours / max(eager, compiled or 0),
        "peak MB": peak_megabytes(job(case.ours), device),
    }


def _sorting(shape: Sequence[int], device: torch.device) -> Rows:
    def pairs(x: Tensor) -> Tensor:
        one, other = x.unflatten(1, (-1, 2)).unbind(2)
        return torch.stack([one.maximum(other), one.minimum(other)], 2).flatten(1)

    def fours(x: Tensor) -> Tensor:
        values = list(x.unflatten(1, (-1, 4)).unbind(2))
        for i, j in (0, 1), (2, 3), (0, 2), (1, 3), (1, 2):
            values[i], values[j] = values[i].maximum(values[j]), values[i].minimum(values[j])
        return torch.stack(values, 2).flatten(1)

    x = torch.randn(shape[0], 4 * -(-shape[2] // 4), device=device, requires_grad=True)

    def micros(form: Callable[[Tensor], Tensor]) -> float:
        return 1e6 * median_seconds(lambda: torch.autograd.grad(form(x), x, x), device)

    return [
        {
            "group": size,
            "lipsense": micros(functools.partial(lipkernels.group_sort, size=size)),
            "torch.compile": micros(compile_static(plain)),
            "eager": micros(plain),
        }
        for size, plain in ((2, pairs), (4, fours))
    ]


def default_shape(device: torch.device) -> tuple[int, int, int]:
    """On a GPU, the outputs and both gradients give each multiprocessor eight 64 x 64 tiles."""
    if device.type != "cuda":
        return 256, 1024, 1024
    tiles = 8 * torch.cuda.get_device_properties(device).multi_processor_count
    side = 64 * math.ceil(math.sqrt(tiles))
    return side, side, side


def tables(device: torch.device, shape: Sequence[int] | None = None) -> Tables:
    shape = shape or default_shape(device)
    rows = [measure(case, shape, device) for case in cases(shape, device)]
    yield f"Billions of input-weight pairs a second; batch x in x out = {tuple(shape)}", rows
    yield (
        "Microseconds to sort groups of the outputs, forward and backward",
        _sorting(shape, device),
    )
