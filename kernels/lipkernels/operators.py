"""The kernels as `torch.ops.lipkernels` operators, with shape rules and gradients."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lipkernels.dispatch import can_skip_dispatcher, implementation, skipping_on_cpu

ops = torch.ops.lipkernels


def _operator(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    def register(function: Callable[..., Any]) -> None:
        def run(*args: Any) -> Any:  # the kernels ignore strides
            return function(*(a.contiguous() if isinstance(a, Tensor) else a for a in args))

        # torch.library.custom_op would do this too, but its first call imports the compiler.
        name = "lipkernels::" + function.__name__.lstrip("_")
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(name, "default", run)
        torch.library.register_fake(name, fake)

    return register


def _pairs(x: Tensor, w: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], w.shape[0])


@_operator(lambda x, w, *_: _pairs(x, w))
def _distance(x: Tensor, w: Tensor, p: float, mask: Tensor | None, tolerance: float) -> Tensor:
    return implementation(x, w).distance(x, w, p, mask, tolerance)


@_operator(lambda x, w, *_: (x.new_empty(x.shape), w.new_empty(w.shape)))
def _distance_backward(
    x: Tensor,
    w: Tensor,
    y: Tensor,
    grad: Tensor,
    p: float,
    mask: Tensor | None,
    need_x: bool,
    need_w: bool,
    tolerance: float,
) -> tuple[Tensor, Tensor]:
    scale = y.reciprocal().nan_to_num_(math.nan, posinf=0)  # a zero distance has zero gradient
    return implementation(x, w).distance_backward(
        x, w, scale, grad, p, mask, need_x, need_w, tolerance
    )


@_operator(lambda lower, upper, w: (_pairs(lower, w), _pairs(lower, w)))
def _interval(lower: Tensor, upper: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    return implementation(lower, w).interval(lower, upper, w)


@_operator(lambda a, c, w, coefficients: _pairs(a, w))
def _ranked_sum(a: Tensor, c: Tensor, w: Tensor, coefficients: Tensor) -> Tensor:
    return implementation(a, w, ranks=len(coefficients)).ranked_sum(a, c, w, coefficients)


@_operator(lambda a, c, w, k: a.new_empty(k, a.shape[0], w.shape[0], dtype=torch.int32))
def _ranking(a: Tensor, c: Tensor, w: Tensor, k: int) -> Tensor:
    return implementation(a, w, ranks=k).ranking(a, c, w, k)


@_operator(lambda x, values, inverse: values.new_empty(values.shape))
def _permute_groups(x: Tensor, values: Tensor, inverse: bool) -> Tensor:
    return implementation(x, ranks=x.shape[1], sorts=True).permute_groups(x, values, inverse)


def _ranked_gradients(
    a: Tensor, c: Tensor, w: Tensor, coefficients: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each output depends on k inputs only, so its gradient is k scatters."""
    da, dc, dw = (tensor.new_zeros(tensor.shape) for tensor in (a, c, w))
    for rank, places in enumerate(ops.ranking(a, c, w, coefficients.shape[0])):
        index = places.long()
        weight = w.gather(1, index.T).T
        above, below = a.gather(1, index) - weight, weight - c.gather(1, index)
        share = grad * coefficients[rank]
        up = share * ((above > 0) & (above >= below))
        down = share * ((below > 0) & (below > above))
        da.scatter_add_(1, index, up)
        dc.scatter_add_(1, index, -down)
        dw.scatter_add_(1, index.T, (down - up).T)
    return da, dc, dw


def _save_distance(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, ctx.p, mask, ctx.tolerance = inputs
    ctx.save_for_backward(x, w, output, mask)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _save_order(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, ctx.inverse = inputs
    ctx.save_for_backward(x)


@torch.autograd.function.once_differentiable
def _distance_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, w, y, mask = ctx.saved_tensors
    if math.isinf(ctx.p):
        index = ops.ranking(x, x, w, 1)[0].long()
        share = grad * (x.gather(1, index) - w.gather(1, index.T).T).sign_()
        dx = x.new_zeros(x.shape).scatter_add_(1, index, share)
        return dx, w.new_zeros(w.shape).scatter_add_(1, index.T, -share.T), None, None, None
    need_x, need_w = ctx.needs_input_grad[:2]
    dx, dw = ops.distance_backward(x, w, y, grad, ctx.p, mask, need_x, need_w, ctx.tolerance)
    return dx if need_x else None, dw if need_w else None, None, None, None


class SmoothedDistance(torch.autograd.Function):
    """The l-infinity distance with the lp distance's gradient. One CPU kernel can give both."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, p: float, tolerance: float) -> Tensor:
        both = None
        if can_skip_dispatcher(x, w):
            sparse = skipping_on_cpu()
            both = sparse.compute(sparse.NORM, x, x, w, p=p, tolerance=tolerance, with_largest=True)
        if both is None:
            smooth = ops.distance(x, w, p, None, tolerance)
            value = ops.distance(x, w, math.inf, None, 0.0).clone()  # it may be a view
        else:  # two tensors, so that the caller may change the value in place
            smooth, value = (torch.from_numpy(part) for part in both.numpy())
        _save_distance(ctx, (x, w, p, None, tolerance), smooth)
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _distance_gradients(ctx, grad)[:4]


def _interval_gradients(ctx: Any, grad_low: Tensor, grad_high: Tensor) -> tuple[Tensor, ...]:
    lower, upper, w = ctx.saved_tensors
    near = _ranked_gradients(lower, upper, w, w.new_ones(1), grad_low)
    far = _ranked_gradients(upper, lower, w, w.new_ones(1), grad_high)
    return near[0] + far[1], near[1] + far[0], near[2] + far[2]


def _ranked_sum_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, c, w, coefficients = ctx.saved_tensors
    return *_ranked_gradients(a, c, w, coefficients, grad), None


def _permute_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, ops.permute_groups(ctx.saved_tensors[0], grad, not ctx.inverse), None


for _name, _gradients, _save in (
    ("distance", _distance_gradients, _save_distance),
    ("interval", _interval_gradients, _save_inputs),
    ("ranked_sum", _ranked_sum_gradients, _save_inputs),
    ("permute_groups", _permute_gradients, _save_order),
):
    torch.library.register_autograd(f"lipkernels::{_name}", _gradients, setup_context=_save)
