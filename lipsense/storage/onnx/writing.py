"""Translates the program of `lipsense.export` to ONNX, one torch operator at a time.

No layer type appears here: a layer needs only to be written in the operators below, or in those
that torch or `decompositions` reduce to them.
"""

import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor, fx

from lipsense.errors import InputError
from lipsense.io.container import as_python
from lipsense.model import Classifier
from lipsense.storage import model_file
from lipsense.storage.export import trace
from lipsense.storage.onnx import decompositions

WEIGHTS = "network."  # starts the name of each initializer that is one of the model's own tensors
_OPSET, _IR_VERSION = 18, 8
_TYPES = {
    torch.float64: TensorProto.DOUBLE,
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.int64: TensorProto.INT64,
    torch.int32: TensorProto.INT32,
    torch.bool: TensorProto.BOOL,
}
_ELEMENTWISE = {
    **{n: n.title() for n in ("abs", "add", "div", "exp", "log", "mul", "neg", "pow", "relu")},
    **{n: n.title() for n in ("reciprocal", "round", "sign", "sqrt", "sub")},
    "maximum": "Max",
    "minimum": "Min",
    "bitwise_not": "Not",
    "logical_not": "Not",
    "bitwise_and": "And",
    "logical_and": "And",
    "bitwise_or": "Or",
    "logical_or": "Or",
}
_COMPARISONS = {
    "eq": "Equal",
    "gt": "Greater",
    "lt": "Less",
    "isnan": "IsNaN",
    "ge": "GreaterOrEqual",
    "le": "LessOrEqual",
}
_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze"}
_CASTS = {"_to_copy", "alias", "clone", "detach", "lift_fresh_copy"}


def _example(value: Any) -> Any:
    return value.meta["val"] if isinstance(value, fx.Node) else value


class _Translator:
    """Each method `aten_NAME` translates that operator, and takes its arguments."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.known: dict[fx.Node, Any] = {}  # results that depend on neither input nor weights
        self.names: dict[fx.Node, Any] = {}  # a name, or a list of them
        self.result: Any = None  # an example of the current operator's result

    def emit(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        sources = [self.name(each) for each in inputs]
        names = [f"{kind}_{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(kind, sources, names, **attributes))
        return names[0] if outputs == 1 else names

    def store(self, tensor: Tensor, name: str | None = None) -> str:
        name = name or f"constant_{len(self.initializers)}"
        raw = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        content = raw.view(torch.uint8).numpy().tobytes()
        self.initializers.append(
            helper.make_tensor(name, _TYPES[tensor.dtype], tensor.shape, content, raw=True)
        )
        return name

    def name(self, value: Any, dtype: torch.dtype | None = None) -> str:
        """The ONNX value for a result, a number or a list of sizes, cast to `dtype` if given."""
        if isinstance(value, str):
            return value
        if not isinstance(value, fx.Node):
            return self.store(torch.as_tensor(value, dtype=dtype))
        if value not in self.names:
            self.names[value] = self.store(self.known[value])
        if dtype in (None, _example(value).dtype):
            return self.names[value]
        return self.emit("Cast", self.names[value], to=_TYPES[dtype])

    def typed(self, *values: Any) -> list[str]:
        return [self.name(value, self.result.dtype) for value in values]

    def shape(self, sizes: Sequence[Any]) -> str:
        """Every size is fixed, or a multiple of the batch size."""
        if all(isinstance(size, int) for size in sizes):
            return self.name(list(sizes), torch.int64)
        pairs: Any = [(n, 0) if isinstance(n, int) else n.node.expr.as_coeff_Add() for n in sizes]
        fixed = [int(constant) for constant, _ in pairs]
        factors = [int(term.as_coeff_Mul()[0]) if term else 0 for _, term in pairs]
        return self.emit("Add", self.emit("Mul", "batch", factors), fixed)

    def reshape(self, value: Any, sizes: Sequence[Any]) -> str:
        return self.emit("Reshape", value, self.shape(sizes), allowzero=1)

    def translate(self, node: fx.Node) -> None:
        self.result = node.meta.get("val")
        if not isinstance(self.result, Tensor | list | tuple):  # a size, or a check
            return
        if all(source in self.known for source in node.all_input_nodes):
            args, named = fx.node.map_arg((node.args, node.kwargs), self.known.__getitem__)
            self.known[node] = node.target(*args, **named)  # type: ignore[operator]
        else:
            self.names[node] = self._rule(node)(*node.args, **node.kwargs)

    def _rule(self, node: fx.Node) -> Callable[..., Any]:
        if node.target is operator.getitem:
            return lambda results, index: self.names[results][index]
        name = str(node.target).removeprefix("aten.").partition(".")[0]
        if name in _RESHAPES:
            return lambda x, *_: self.reshape(x, self.result.shape)
        if name in _CASTS:
            return lambda x, **_: self.name(x, self.result.dtype)
        if name in _ELEMENTWISE and all(_is_default(*each) for each in node.kwargs.items()):
            return lambda *args, **_: self.emit(_ELEMENTWISE[name], *self.typed(*args))
        if name in _COMPARISONS:
            return functools.partial(self._compare, _COMPARISONS[name])
        if rule := getattr(self, f"aten_{name.lstrip('_')}", None):
            return rule
        raise InputError(f"the operator {node.target} has no ONNX form; export to .pt2")

    def _compare(self, kind: str, *args: Any) -> str:
        dtype = torch.result_type(_example(args[0]), _example(args[-1]))
        return self.emit(kind, *(self.name(each, dtype) for each in args))

    def _reduce(self, kind: str, x: str, dims: Any, keepdim: bool) -> str:
        return self.emit(kind, x, torch.tensor(dims).view(-1), keepdims=int(keepdim))

    def aten_sum(self, x: Any, dims: Any, keepdim: bool = False) -> str:
        return self._reduce("ReduceSum", self.typed(x)[0], _from_front(x, dims), keepdim)

    def aten_amax(self, x: Any, dims: Any, keepdim: bool = False) -> str:
        return self._reduce("ReduceMax", self.name(x), _from_front(x, dims), keepdim)

    def aten_mean(self, x: Any, dims: Any, keepdim: bool = False) -> str:
        count = functools.reduce(operator.mul, (_example(x).shape[dim] for dim in dims))
        return self.emit("Div", self.aten_sum(x, dims, keepdim), *self.typed(count))

    def aten_any(self, x: Any, dim: int, keepdim: bool = False) -> str:
        count = self._reduce("ReduceSum", self.name(x, torch.int64), [dim], keepdim)
        return self.emit("Cast", count, to=TensorProto.BOOL)

    def aten_softmax(self, x: Any, dim: int, half_to_float: bool) -> str:
        return self.emit("Softmax", x, axis=dim)

    def aten_log_softmax(self, x: Any, dim: int, half_to_float: bool) -> str:
        return self.emit("LogSoftmax", x, axis=dim)

    def aten_where(self, condition: Any, a: Any, b: Any) -> str:
        return self.emit("Where", condition, *self.typed(a, b))

    def aten_clamp(self, x: Any, min: Any = None, max: Any = None) -> str:
        (y,) = self.typed(x)
        y = y if min is None else self.emit("Max", y, *self.typed(min))
        return y if max is None else self.emit("Min", y, *self.typed(max))

    def aten_hardtanh(self, x: Any, min_val: float = -1, max_val: float = 1) -> str:
        return self.aten_clamp(x, min_val, max_val)

    def aten_mm(self, a: Any, b: Any) -> str:
        """Onnxruntime would fold a scale next to a MatMul into a float32 attribute."""
        return self.emit("Gemm", a, b)

    def aten_addmm(self, bias: Any, a: Any, b: Any) -> str:
        return self.emit("Gemm", a, b, bias)

    def aten_bmm(self, a: Any, b: Any) -> str:
        return self.emit("MatMul", a, b)

    def aten_cdist_forward(self, x: Any, weight: Any, p: float, mode: Any) -> str:
        """A loop over the neurons, so that it holds only batch x inputs differences."""
        assert p == float("inf")
        row, gaps, sizes, top = (f"{n}_{len(self.nodes)}" for n in ("row", "gaps", "sizes", "top"))
        steps = [
            helper.make_node("Sub", [self.name(x), row], [gaps]),
            helper.make_node("Abs", [gaps], [sizes]),
            helper.make_node("ReduceMax", [sizes, self.name([1])], [top], keepdims=0),
        ]
        kind = _TYPES[self.result.dtype]
        first, last = (helper.make_tensor_value_info(name, kind, [None]) for name in (row, top))
        body = helper.make_graph(steps, "neuron", [first], [last])
        return self.emit("Transpose", self.emit("Scan", weight, body=body, num_scan_inputs=1))

    def aten_topk(self, x: Any, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
        return self.emit("TopK", x, [k], outputs=2, axis=dim, largest=int(largest))

    def aten_sort(self, x: Any, dim: int = -1, descending: bool = False) -> Any:
        return self.aten_topk(x, _example(x).shape[dim], dim, descending)

    def aten_permute(self, x: Any, dims: Sequence[int]) -> str:
        return self.emit("Transpose", x, perm=_from_front(x, dims))

    def aten_cat(self, parts: Sequence[Any], dim: int = 0) -> str:
        return self.emit("Concat", *self.typed(*parts), axis=dim)

    def aten_expand(self, x: Any, *_: Any, **__: Any) -> str:
        return self.emit("Expand", *self.typed(x), self.shape(self.result.shape))

    def aten_full(self, like: Any, value: Any, **_: Any) -> str:
        return self.aten_expand(value)

    aten_full_like = aten_full

    def aten_constant_pad_nd(self, x: Any, pads: Sequence[int], value: float = 0) -> str:
        sizes = [*pads, *[0] * (2 * self.result.ndim - len(pads))]
        return self.emit("Pad", x, sizes[-2::-2] + sizes[::-2], *self.typed(value))

    def aten_slice(
        self, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
    ) -> str:
        return self.emit("Slice", x, [start or 0], [2**62 if end is None else end], [dim], [step])

    def aten_split_with_sizes(self, x: Any, sizes: Sequence[int], dim: int = 0) -> list[str]:
        ends = torch.tensor([0, *sizes]).cumsum(0).tolist()
        return [self.aten_slice(x, dim, *ends[i : i + 2]) for i in range(len(sizes))]

    def aten_index_select(self, x: Any, dim: int, index: Any) -> str:
        return self.emit("Gather", x, index, axis=dim)

    aten_select = aten_index_select

    def aten_unbind(self, x: Any, dim: int = 0) -> list[str]:
        return [self.aten_select(x, dim, index) for index in range(len(self.result))]

    def aten_index(self, x: Any, indices: Sequence[Any]) -> str:
        """Constant indices on neighbouring axes are one index into those axes, flattened."""
        axes = [axis for axis, index in enumerate(indices) if index is not None]
        first, stop, sizes = axes[0], axes[-1] + 1, _example(x).shape
        places = torch.arange(sizes[first:stop].numel()).view(sizes[first:stop])
        flat = self.reshape(x, [*sizes[:first], places.numel(), *sizes[stop:]])
        chosen = places[tuple(self.known[index] for index in indices[first:stop])]
        return self.emit("Gather", flat, chosen, axis=first)

    def aten_scatter_reduce(self, x: Any, dim: int, index: Any, source: Any, reduce: str) -> str:
        reduction = {"amax": "max", "sum": "add", "copy": "none"}[reduce]
        return self.emit("ScatterElements", x, index, source, axis=dim, reduction=reduction)

    def aten_index_add(self, x: Any, dim: int, index: Any, source: Any, how: str = "sum") -> str:
        sizes = _example(source).shape
        along = self.known[index].view(-1, *[1] * (len(sizes) - dim % len(sizes) - 1))
        spread = self.emit("Expand", along, self.shape(sizes))
        return self.aten_scatter_reduce(x, dim, spread, source, how)

    aten_index_copy = functools.partialmethod(aten_index_add, how="copy")


def _from_front(x: fx.Node, dims: Sequence[int]) -> list[int]:
    return [dim % _example(x).ndim for dim in dims]


def _is_default(name: str, value: Any) -> bool:
    return (name, value) in (("alpha", 1), ("rounding_mode", None))


def to_onnx(model: Classifier) -> onnx.ModelProto:
    """A graph from `input` to the float64 `scores`, for any batch size."""
    weights, translator = model.network.state_dict(), _Translator()
    if sum(tensor.nbytes for tensor in weights.values()) > 2e9:
        raise InputError("an ONNX file holds at most 2 GB; export to .pt2")
    doubles = any(weight.dtype == torch.float64 for weight in model.parameters())
    layout = model.metadata.layout  # float32 could round a table's cell by more than its radius
    doubles = doubles or bool(layout.features) or layout.pixels is False
    dtype = torch.float64 if doubles else torch.float32
    program = trace(model, dtype).run_decompositions(decompositions.table())
    for name, tensor in weights.items():  # the Identity keeps a runtime from warning of unused ones
        translator.emit("Identity", translator.store(tensor, WEIGHTS + name))
    translator.nodes.append(helper.make_node("Shape", ["input"], ["batch"], end=1))
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    *nodes, output = program.graph.nodes
    for node in nodes:
        if node.op != "placeholder":
            translator.translate(node)
        elif (target := targets[node.name]) in program.constants:
            translator.known[node] = program.constants[target]
        else:
            translator.names[node] = target.removeprefix("model.") if target else "input"
    (scores,) = output.args[0]
    translator.nodes.append(helper.make_node("Identity", [translator.name(scores)], ["scores"]))
    shapes: Any = ["batch", *(model.input_shape or ())], ["batch", _example(scores).shape[1]]
    graph = helper.make_graph(
        translator.nodes,
        "lipsense",
        [helper.make_tensor_value_info("input", _TYPES[dtype], shapes[0])],
        [helper.make_tensor_value_info("scores", TensorProto.DOUBLE, shapes[1])],
        translator.initializers,
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    written = helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="lipsense"
    )
    metadata: dict[str, Any] = {"classes": model.classes, "domain": model.domain}
    metadata |= {"features": model.metadata.layout.features}
    described = {**metadata, "lipsense": model_file.describe(model)}
    helper.set_model_props(
        written, {key: json.dumps(v, default=as_python) for key, v in described.items() if v}
    )
    return written
