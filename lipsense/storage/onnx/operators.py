"""ONNX operators as torch modules and functions, which `lipsense.network.conversion` then reads.

A function's parameters are the operator's inputs and attributes, so any other attribute is refused.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lipsense.layers.linear import filled
from lipsense.storage.onnx.values import ANY_BATCH, Builder, Value, Variable, require

Ints = Tensor | Sequence[int] | None  # an input in new opsets, and an attribute in old ones
OPERATORS: dict[str, Callable[..., Value]] = {}
FOLDED: set[str] = set()  # those whose first input may be a constant; they get the Builder first
DTYPES = {1: torch.float32, 11: torch.float64, 6: torch.int64, 7: torch.int64}  # by ONNX's number
# Default attributes are float32, also in a float64 graph.
_EPSILON, _LEAK = torch.tensor([1e-5, 0.01], dtype=torch.float32).tolist()
_MAX_UNFOLDED = 1 << 27  # values in all the windows of one sample


def _operator(name: str, folded: bool = False) -> Callable[[Callable[..., Value]], Any]:
    FOLDED.update([name] * folded)
    return lambda function: OPERATORS.setdefault(name, function)


def _constant(value: Any, dtype: torch.dtype | None = None) -> Tensor:
    require(isinstance(value, Tensor), "an operand that must be a constant depends on the input")
    require(dtype in (None, value.dtype), "its operands differ in type")
    return value


def _list(values: Any) -> list[Any]:
    if values is None or isinstance(values, Sequence):
        return list(values or ())
    require(_constant(values).numel() <= 64, "it has too many axes")
    return values.flatten().tolist()


def _number(value: Any) -> Any:
    return value if isinstance(value, float | None) else _constant(value).item()


def _axis(axis: int, ndim: int) -> int:
    require(-ndim <= axis < ndim, f"there is no axis {axis}")
    return axis % ndim


def _only(name: str, value: Any, *supported: Any) -> None:
    require(value in supported, f"{name}={value!r} is not supported")


# Constants and shapes


@_operator("Constant", folded=True)
def _literal(
    builder: Builder,
    value: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
) -> Value:
    (given,) = (
        v for v in (value, value_int, value_ints, value_float, value_floats) if v is not None
    )
    is_float = value_float is not None or value_floats is not None
    return torch.as_tensor(given, dtype=torch.float32 if is_float else None)


@_operator("ConstantOfShape", folded=True)
def _full(builder: Builder, shape: Value, value: Tensor | None = None) -> Value:
    builder.spend(sizes := _list(shape))
    return (torch.zeros((), dtype=torch.float32) if value is None else value.view(())).expand(sizes)


@_operator("Shape", folded=True)
def _shape(builder: Builder, x: Value, start: int = 0, end: int | None = None) -> Value:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@_operator("Gather", folded=True)
def _gather(builder: Builder, x: Value, indices: Value, axis: int = 0) -> Value:
    axis = _axis(axis, x.ndim)
    x, indices = _constant(x), _constant(indices, torch.int64)
    builder.spend([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])
    return x[(*[slice(None)] * axis, indices)]  # type: ignore[index]


@_operator("Slice", folded=True)
def _slice(
    builder: Builder, x: Value, starts: Ints, ends: Ints, axes: Ints = None, steps: Ints = None
) -> Value:
    count = len(_list(starts))
    cuts = _list(axes) or range(count), _list(starts), _list(ends), _list(steps) or [1] * count
    for axis, start, end, step in zip(*cuts, strict=True):
        require(ANY_BATCH not in (start, end, step), "it computes with the batch size")
        require(step > 0 or isinstance(x, Tensor), "it reverses an axis")
        size = x.shape[axis := _axis(axis, x.ndim)]
        require(axis or isinstance(x, Tensor), "it would mix the samples of a batch")
        x = _take(x, axis, range(size)[max(start, -size) : end : step])
    return x


def _take(x: Value, axis: int, kept: range) -> Value:
    if isinstance(x, Tensor):
        return x.index_select(axis, kept.start + kept.step * torch.arange(len(kept)))
    return x.then(lambda x: x[(*[slice(None)] * axis, slice(kept.start, kept.stop, kept.step))])


@_operator("Cast", folded=True)
def _cast(builder: Builder, x: Value, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """The last two attributes apply only to 8-bit floats."""
    _only("to", to, *DTYPES)
    if DTYPES[to] == x.dtype:
        wide = to == 6 and ((_constant(x).abs() >= 2**31) & (x != ANY_BATCH)).any()
        require(not wide, "a value does not fit in 32 bits")
        return x
    require(isinstance(x, Tensor), "it changes the type of a value that depends on the input")
    require(not (_constant(x) == ANY_BATCH).any(), "it computes with the batch size")
    return _constant(x).to(DTYPES[to])


@_operator("Identity", folded=True)
def _identity(builder: Builder, x: Value) -> Value:
    return x


@_operator("Dropout")
def _dropout(x: Variable, ratio: Any = None, training: Any = False, seed: int = 0) -> Value:
    require(not training, "dropout is on; export the model in eval mode")
    return x


@_operator("Reshape", folded=True)
def _reshape(builder: Builder, x: Value, shape: Ints, allowzero: int = 0) -> Value:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(_list(shape))])


@_operator("Flatten")
def _flatten(x: Variable, axis: int = 1) -> Value:
    axis = axis + x.ndim * (axis < 0)
    require(0 <= axis <= x.ndim, f"there is no axis {axis}")
    return x.reshape([-1 if axis else 1, math.prod(x.shape[axis or 1 :])])


@_operator("Squeeze", folded=True)
def _squeeze(builder: Builder, x: Value, axes: Ints = None) -> Value:
    ones = {axis for axis, size in enumerate(x.shape) if size == 1}
    gone = {_axis(axis, x.ndim) for axis in _list(axes)} or ones
    require(gone <= ones, "it removes an axis whose size is not 1")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in gone])


@_operator("Unsqueeze", folded=True)
def _unsqueeze(builder: Builder, x: Value, axes: Ints) -> Value:
    shape, new = list(x.shape), _list(axes)
    for axis in sorted(_axis(axis, x.ndim + len(new)) for axis in new):
        shape.insert(axis, 1)
    return x.reshape(shape)


@_operator("Transpose", folded=True)
def _transpose(builder: Builder, x: Value, perm: Ints = None) -> Value:
    order = _list(perm) or list(reversed(range(x.ndim)))
    return x.permute(order) if isinstance(x, Tensor) else x.then(lambda x: x.permute(*order))


@_operator("Concat", folded=True)
def _concat(builder: Builder, *parts: Any, axis: int) -> Value:
    if all(isinstance(part, Tensor) for part in parts):
        return torch.cat([_constant(part, parts[0].dtype) for part in parts], axis)
    require(all(isinstance(part, Variable) for part in parts), "it joins a constant to the input")
    require(axis := _axis(axis, parts[0].ndim), "it would mix the samples of a batch")
    return parts[0].then(lambda *each: torch.cat(each, axis), *parts[1:])


# Arithmetic and weighted layers


def _arithmetic(function: Callable[[Any, Any], Any], builder: Builder, a: Any, b: Any) -> Value:
    require(a.dtype == b.dtype, "its operands differ in type")
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        builder.spend(torch.broadcast_shapes(a.shape, b.shape))
        batched = (a == ANY_BATCH).any() or (b == ANY_BATCH).any()
        require(not batched, "it computes with the batch size")
        whole = function is operator.truediv and not a.is_floating_point()
        return a.div(b, rounding_mode="trunc") if whole else function(a, b)
    if isinstance(a, Variable) and isinstance(b, Variable):
        if function is operator.mul and (a.sigmoid_of is b or b.sigmoid_of is a):
            return (b if a.sigmoid_of is b else a).then(nn.SiLU())
        require(function in (operator.add, operator.sub), "both operands depend on the input")
        require(a.shape == b.shape, "it broadcasts a value that depends on the input")
        return a.then(function, b)
    x, constant = (a, b) if isinstance(a, Variable) else (b, a)
    require(x is a or function is not operator.truediv, "it divides by the input")
    sizes = (1,) * (x.ndim - constant.ndim) + tuple(constant.shape)
    fits = len(sizes) == x.ndim and all(n in (1, m) for n, m in zip(sizes, x.shape, strict=True))
    require(fits and sizes[0] == 1, "it broadcasts a value that depends on the input")
    if x is a:
        return x.then(lambda x: function(x, constant))
    return x.then(lambda x: function(constant, x))


for _name, _function in ("Add", "add"), ("Sub", "sub"), ("Mul", "mul"), ("Div", "truediv"):
    _operator(_name, folded=True)(functools.partial(_arithmetic, getattr(operator, _function)))


@_operator("MatMul")
def _matmul(x: Variable, weight: Value, bias: Tensor | None = None) -> Variable:
    require(x.ndim > 1 and weight.ndim == 2, "it needs samples times one matrix")
    layer = nn.Linear(weight.shape[0], weight.shape[1], device="meta")
    return x.then(filled(layer, _constant(weight, x.dtype).T.contiguous(), bias))


@_operator("Gemm")
def _gemm(
    x: Variable,
    weight: Value,
    bias: Value | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    _only("transA", transA, 0)
    require(x.ndim == weight.ndim == 2, "it needs two matrices")
    weight = _constant(weight).T if transB else weight
    if alpha == beta == 1 and bias is not None and bias.shape == weight.shape[1:]:
        return _matmul(x, weight, _constant(bias, x.dtype))
    y = _matmul(x, weight)
    y = y if alpha == 1 else y.then(lambda y: y * alpha)
    return y if bias is None else _arithmetic(operator.add, x.builder, y, _constant(bias) * beta)


@_operator("BatchNormalization")
def _batch_norm(
    x: Variable,
    *statistics: Value,
    epsilon: float = _EPSILON,
    momentum: float = 0.9,  # used only in training
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    _only("spatial", spatial, 1)
    _only("training_mode", training_mode, 0)
    require(all(each.shape == x.shape[1:2] for each in statistics), "it needs one value a channel")
    layer = (nn.BatchNorm2d if x.ndim == 4 else nn.BatchNorm1d)(x.shape[1], epsilon, dtype=x.dtype)
    names = "weight", "bias", "running_mean", "running_var"
    for name, values in zip(names, statistics, strict=True):
        getattr(layer, name).data = _constant(values, x.dtype).contiguous()
    return x.then(layer.eval())


# Windows and padding


@_operator("Pad")
def _pad(
    x: Variable, pads: Ints, value: Any = None, axes: Ints = None, mode: str = "constant"
) -> Variable:
    modes = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
    _only("mode", mode, *modes)
    sizes, chosen = _list(pads), [_axis(axis, x.ndim) for axis in _list(axes) or range(x.ndim)]
    ends = zip(chosen, sizes[: len(chosen)], sizes[len(chosen) :], strict=True)
    padded = {axis: (before, after) for axis, before, after in ends if before or after}
    if not padded:
        return x
    require(0 not in padded and min(sizes) >= 0, "it pads the batch, or crops")
    amounts = [
        n for axis in range(x.ndim - 1, min(2, *padded) - 1, -1) for n in padded.get(axis, (0, 0))
    ]
    fill = _number(value) if mode == "constant" else None
    return x.then(lambda x: F.pad(x, amounts, modes[mode], fill))


def _windows(
    x: Variable, kernel: Sequence[int], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> tuple[dict[str, Any], list[int], list[int]]:
    """Torch's arguments for these windows, and the padding before and after each axis."""
    count = len(kernel)
    require(count in (1, 2) and x.ndim == count + 2, "it needs signals or images")
    _only("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    require(auto_pad == "NOTSET" or not any(_list(pads)), "it has both auto_pad and pads")
    steps, gaps = _list(strides) or [1] * count, _list(dilations) or [1] * count
    sizes = _list(pads) or [0] * (2 * count)
    require(min(*kernel, *steps, *gaps) > 0 <= min(sizes), "a size is not positive")
    before, after = sizes[:count], sizes[count:]
    if auto_pad.startswith("SAME"):
        require(max(gaps) == 1, "runtimes disagree on auto_pad with dilations")
        axes = zip(x.shape[2:], kernel, steps, strict=True)
        totals = [(-(-n // step) - 1) * step + k - n for n, k, step in axes]
        require(min(totals) >= -1, "runtimes disagree on auto_pad with strides past the window")
        halves = [max(n, 0) // 2 for n in totals], [(max(n, 0) + 1) // 2 for n in totals]
        before, after = halves if auto_pad == "SAME_UPPER" else halves[::-1]
    spans = zip(x.shape[2:], before, after, kernel, steps, gaps, strict=True)
    read = math.prod(k * ((n + a + b - (k - 1) * gap) // s + 1) for n, a, b, k, s, gap in spans)
    require(x.shape[1] * read <= _MAX_UNFOLDED, "its windows are too large")
    arguments = {"kernel_size": tuple(kernel), "stride": tuple(steps), "dilation": tuple(gaps)}
    return arguments, before, after


@_operator("Conv")
def _conv(
    x: Variable,
    weight: Value,
    bias: Value | None = None,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    kernel = list(weight.shape[2:])
    _only("kernel_shape", kernel_shape, None, kernel)
    require(bias is None or bias.shape == weight.shape[:1], "it needs one bias a channel")
    require(x.shape[1] == weight.shape[1] * group, "its weights do not fit its input's channels")
    arguments, before, after = _windows(x, kernel, auto_pad, pads, strides, dilations)
    if before != after:
        x, before = _pad(x, [0, 0, *before, 0, 0, *after]), [0] * len(kernel)
    arguments |= {"padding": tuple(before), "groups": group, "device": "meta"}
    layer: Any = (nn.Conv1d, nn.Conv2d)[len(kernel) - 1](x.shape[1], weight.shape[0], **arguments)
    bias = None if bias is None else _constant(bias, x.dtype)
    return x.then(filled(layer, _constant(weight, x.dtype).contiguous(), bias))


def _pool(
    kinds: Sequence[type[nn.Module]],
    x: Variable,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,  # orders only the indices, which nothing may read
    strides: Ints = None,
) -> Value:
    arguments, before, after = _windows(x, kernel_shape, auto_pad, pads, strides, dilations)
    require(not ceil_mode or auto_pad == "NOTSET", "runtimes disagree on ceil_mode with auto_pad")
    layer = functools.partial(kinds[len(before) - 1], padding=tuple(before))
    if nn.AvgPool2d in kinds:
        require(max(arguments.pop("dilation")) == 1, "it has dilations")
        arguments["count_include_pad"] = bool(count_include_pad)
    if before == after:
        return x.then(layer(**arguments, ceil_mode=bool(ceil_mode)))
    # More padding at the end, as Keras has it, is torch's ceil mode if the windows are the same.
    require(not ceil_mode and not count_include_pad, "it pads its two sides unequally")
    y = x.then(layer(**arguments, ceil_mode=True))
    gaps = arguments.get("dilation", [1] * len(before))
    spans = zip(x.shape[2:], before, after, kernel_shape, arguments["stride"], gaps, strict=True)
    sizes = tuple((n + a + b - (k - 1) * gap - 1) // s + 1 for n, a, b, k, s, gap in spans)
    require(y.shape[2:] == sizes, "it pads its two sides unequally")
    return y


_operator("MaxPool")(functools.partial(_pool, (nn.MaxPool1d, nn.MaxPool2d)))
_operator("AveragePool")(functools.partial(_pool, (nn.AvgPool1d, nn.AvgPool2d)))
_operator("GlobalMaxPool")(lambda x: OPERATORS["MaxPool"](x, kernel_shape=x.shape[2:]))
_operator("GlobalAveragePool")(lambda x: OPERATORS["ReduceMean"](x, range(2, x.ndim)))


@_operator("ReduceMean")
def _mean(
    x: Variable, axes: Ints = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    if noop_with_empty_axes and not _list(axes):
        return x
    gone = sorted({_axis(axis, x.ndim) for axis in _list(axes)})
    require(gone and 0 not in gone, "it would mix the samples of a batch")
    return x.then(lambda x: x.mean(gone, bool(keepdims)))


@_operator("Resize")
def _resize(
    x: Variable,
    roi: Any = None,
    scales: Ints = None,
    sizes: Ints = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,  # this, the next two and `roi` apply only to other modes
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Value:
    """Only the modes in which a whole factor repeats each value that many times."""
    _only("mode", mode, "nearest")
    _only("antialias", antialias, 0)
    _only("keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch")
    repeating = ("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")
    _only("its rounding", (coordinate_transformation_mode, nearest_mode), *repeating)
    factors = _list(scales) or [n / m for n, m in zip(_list(sizes), x.shape, strict=False)]
    whole = all(factor >= 1 and factor == int(factor) for factor in factors)
    require(whole and factors[:2] == [1, 1], "it needs whole factors, on the last axes")
    require(len(factors) == x.ndim, "it needs one factor an axis")
    return x.then(nn.Upsample(scale_factor=tuple(map(float, factors[2:]))))


# Activations


def _softmax(kind: type[nn.Module], x: Variable, axis: int = 1) -> Value:
    require(x.ndim == 2 and axis in (1, -1) and x.shape[1] > 1, "it must run over class scores")
    return x.then(kind(1))


@_operator("Sigmoid")
def _sigmoid(x: Variable) -> Value:
    y = x.then(nn.Sigmoid())
    y.sigmoid_of = x
    return y


@_operator("Softplus")
def _softplus(x: Variable) -> Value:
    y = x.then(nn.Softplus(threshold=40))  # past 40, it is x in float64
    y.softplus_of = x
    return y


@_operator("Greater")
def _greater(x: Variable, threshold: Value) -> Any:
    """A comparison is no value. Only `_where` can read it."""
    return x, _number(threshold)


@_operator("Where", folded=True)
def _where(builder: Builder, comparison: Any, above: Value, below: Value) -> Value:
    is_softplus = isinstance(comparison, tuple) and isinstance(below, Variable)
    is_softplus = is_softplus and comparison[0] is above is below.softplus_of  # type: ignore[union-attr]
    require(is_softplus, "it is supported only as part of torch's softplus")
    return comparison[0].then(nn.Softplus(threshold=comparison[1]))


@_operator("Clip")
def _clip(x: Variable, min: Any = None, max: Any = None) -> Value:
    low, high = _number(min), _number(max)
    if (low, high) == (0, None):
        return x.then(nn.ReLU())
    require(None not in (low, high) and low < high, "it needs two ends in order, or only min=0")
    return x.then(nn.Hardtanh(low, high))


@_operator("PRelu")
def _prelu(x: Variable, slope: Value) -> Value:
    sizes = (1,) * (x.ndim - slope.ndim) + tuple(slope.shape)
    by_channel = len(sizes) == x.ndim and math.prod(sizes) == sizes[1]
    require(by_channel, "it needs one slope, or one a channel")
    layer = nn.PReLU(sizes[1])
    layer.weight.data = _constant(slope, x.dtype).flatten().contiguous()
    return x.then(layer)


@_operator("Gelu")
def _gelu(x: Variable, approximate: str = "none") -> Value:
    exact = approximate == "none" or x.dtype == torch.float32
    require(exact, "a runtime rounds the constants of its tanh form to float32 in a float64 graph")
    return x.then(nn.GELU(approximate))


_operator("Softmax")(functools.partial(_softmax, nn.Softmax))
_operator("LogSoftmax")(functools.partial(_softmax, nn.LogSoftmax))
_operator("Neg")(lambda x: x.then(torch.neg))
_operator("Relu")(lambda x: x.then(nn.ReLU()))
_operator("Tanh")(lambda x: x.then(nn.Tanh()))
_operator("LeakyRelu")(lambda x, alpha=_LEAK: x.then(nn.LeakyReLU(alpha)))
_operator("Elu")(lambda x, alpha=1.0: x.then(nn.ELU(alpha)))
