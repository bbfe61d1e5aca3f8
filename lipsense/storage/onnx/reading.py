"""Reads an ONNX file. It is untrusted: sizes are checked first, and no text in it is evaluated."""

import inspect
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from lipsense.errors import InputError, listing
from lipsense.model import Classifier
from lipsense.storage import model_file
from lipsense.storage.limits import MAX_LAYERS
from lipsense.storage.onnx import writing
from lipsense.storage.onnx.module import OnnxModule
from lipsense.storage.onnx.operators import DTYPES, FOLDED, OPERATORS
from lipsense.storage.onnx.values import ANY_BATCH, Builder, Value, Variable, require

_STANDARD = ("", "ai.onnx")
_FLOATS = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
_OLDEST_OPSET = 7  # older operators broadcast by other rules
_SPARE_VALUES = 1 << 27  # what a file may make us hold, besides a value for each of its bytes
_MALFORMED = (
    *(DecodeError, onnx.checker.ValidationError, ArithmeticError, AssertionError, AttributeError),
    *(LookupError, RuntimeError, TypeError, ValueError),
)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).partition("==>")[0].split())[:300]


class _Reader:
    def __init__(self, path: Path) -> None:
        require((size := path.stat().st_size) < 1 << 31, "an ONNX file holds at most 2 GB")
        self.model = onnx.ModelProto.FromString(path.read_bytes())
        require(self.model.graph.output, "it holds no graph")
        self.folder, self.data_files = path.parent.resolve(), set[Path]()
        self.builder = Builder(_SPARE_VALUES + size)

    def _external(self, tensor: onnx.TensorProto, dtype: np.dtype) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = (self.folder / (location := entries.get("location", ""))).resolve()
        beside = file.is_relative_to(self.folder) and file.is_file()
        require(beside, f"its weights are in {location[:80]!r}, which is no file in its own folder")
        if file not in self.data_files:
            self.data_files.add(file)
            self.builder.budget += file.stat().st_size
        self.builder.spend(tensor.dims)
        start, count = int(entries.get("offset", 0)), math.prod(tensor.dims)
        fits = 0 <= start <= file.stat().st_size - count * dtype.itemsize
        agrees = int(entries.get("length", count * dtype.itemsize)) == count * dtype.itemsize
        require(fits and agrees, f"{file.name} does not hold the weights that the graph describes")
        return np.fromfile(file, dtype, count, offset=start).reshape(tensor.dims)

    def tensor(self, tensor: onnx.TensorProto) -> Tensor:
        kind = onnx.TensorProto.DataType.Name(tensor.data_type)
        require(tensor.data_type in DTYPES or kind == "BOOL", f"it holds {kind} values")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            values = self._external(tensor, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        else:
            self.builder.spend(tensor.dims)
            values = onnx.numpy_helper.to_array(tensor)
        require(not np.isnan(values).any(), f"{listing([tensor.name])} holds a NaN")
        return torch.tensor(values, dtype=DTYPES.get(tensor.data_type))

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.tensor(value)
        return value.decode() if isinstance(value, bytes) else value

    def _input(self, known: set[str]) -> tuple[str, Variable]:
        inputs = [each for each in self.model.graph.input if each.name not in known]
        require(len(inputs) == 1, f"it must have one input, not {len(inputs)}")
        kind = inputs[0].type.tensor_type
        require(kind.elem_type in _FLOATS, "its input must be float32 or float64")
        batch, *shape = [axis.dim_value for axis in kind.shape.dim] or [0]
        fixed = shape and min(shape) > 0
        require(fixed, "its input must have a batch axis, and then axes of fixed sizes")
        self.builder.batch = batch if batch > 0 else ANY_BATCH
        empty = torch.empty(0, *shape, dtype=DTYPES[kind.elem_type])
        return inputs[0].name, Variable(self.builder, 0, empty)

    def _output(self) -> str:
        """Beside its scores, a graph may give a label."""
        outputs = self.model.graph.output
        names = [each.name for each in outputs if each.type.tensor_type.elem_type in _FLOATS]
        found = listing([each.name for each in outputs])
        require(len(names) == 1, f"it must have one tensor of class scores among {found}")
        return names[0]

    def _context(self) -> Any:
        """What ONNX's checker needs to compare a node with its operator's definition."""
        (opset,) = {each.version for each in self.model.opset_import if each.domain in _STANDARD}
        newest = onnx.defs.onnx_opset_version()
        known = _OLDEST_OPSET <= opset <= newest
        require(known, f"it has opset {opset}, outside {_OLDEST_OPSET} to {newest}")
        redefined = any(function.domain in _STANDARD for function in self.model.functions)
        require(not redefined, "it redefines a standard operator")
        context = onnx.checker.C.CheckerContext()
        context.ir_version = self.model.ir_version
        context.opset_imports = dict.fromkeys(_STANDARD, opset)
        return context

    def _apply(self, node: onnx.NodeProto, inputs: list[Value | None], context: Any) -> Value:
        known = node.domain in _STANDARD and node.op_type in OPERATORS
        require(known, "this operator is not supported; docs/onnx.md lists those that are")
        require(node.op_type != "BatchNormalization" or len(node.output) == 1, "it is training")
        attributes = {each.name: self._attribute(each) for each in node.attribute}
        if not any(each.t.external_data for each in node.attribute):  # the checker would open it
            onnx.checker.check_node(node, context)
        function = OPERATORS[node.op_type]
        if unknown := attributes.keys() - inspect.signature(function).parameters.keys():
            raise InputError(f"the attribute {listing(sorted(unknown))} is not supported")
        for each in inputs:
            if isinstance(each, Tensor):  # each use may copy it
                self.builder.spend(each.shape)
        self.builder.node = re.sub(r"\W+", "_", node.name or node.op_type, flags=re.ASCII)[:60]
        if node.op_type in FOLDED:
            return function(self.builder, *inputs, **attributes)
        require(isinstance(inputs[0], Variable), "its first operand must depend on the input")
        return function(*inputs, **attributes)

    def module(self) -> OnnxModule:
        graph, context, output = self.model.graph, self._context(), self._output()
        require(len(graph.node) <= MAX_LAYERS, f"it has more than {MAX_LAYERS} nodes")
        stored = [tensor.name for tensor in graph.initializer]
        name, x = self._input(set(stored))
        names = [name, *stored, *(each for node in graph.node for each in node.output if each)]
        require(len(set(names)) == len(names), "it gives one name to two values")
        needed = {output}
        for node in reversed(graph.node):
            needed.update(filter(None, node.input) if needed.intersection(node.output) else ())
        values: dict[str, Value] = {
            tensor.name: self.tensor(tensor)
            for tensor in graph.initializer
            if tensor.name in needed
        }
        values[name] = x
        for number, node in enumerate(graph.node):
            if not needed.intersection(node.output):
                continue
            try:
                missing = [each for each in node.input if each and each not in values]
                require(not missing, f"it reads {listing(missing)}, which is no earlier result")
                inputs = [values[each] if each else None for each in node.input]
                values[node.output[0]] = self._apply(node, inputs, context)
            except _MALFORMED as error:
                label = listing([node.name]) if node.name else number
                raise InputError(f"node {label} ({node.op_type[:40]}): {error}") from None
        if not isinstance(scores := values.get(output), Variable):
            raise InputError("its output does not depend on its input")
        if scores.ndim != 2:
            is_vector = max(scores.shape[1:], default=1) == (size := math.prod(scores.shape[1:]))
            require(is_vector, f"it gives {list(scores.shape[1:])} a sample, not class scores")
            scores = scores.reshape([-1, size])
        self.builder.steps.result = scores.index
        return OnnxModule(self.builder.steps, x.shape[1:], x.dtype).eval()

    def exported(self, header: str) -> Classifier:
        """The model that the metadata describes, if exporting it gives this very graph."""
        graph = self.model.graph
        weights = {
            tensor.name.removeprefix(writing.WEIGHTS): self.tensor(tensor)
            for tensor in graph.initializer
            if tensor.name.startswith(writing.WEIGHTS)
        }
        model = model_file.assemble(json.loads(header), weights)
        again = writing.to_onnx(model)
        parts = "graph", "opset_import", "functions"
        require(
            all(getattr(again, part) == getattr(self.model, part) for part in parts),
            "it was edited after lipsense exported it, or written by other versions of lipsense "
            "and torch; use the model file that it was exported from",
        )
        return model


@torch.inference_mode(False)  # attacks and auto_LiRPA need ordinary tensors
@torch.no_grad()
def read(path: Path) -> Classifier | OnnxModule:
    require(path.is_file(), f"there is no model file at {path}")
    try:
        reader = _Reader(path)
        metadata = {entry.key: entry.value for entry in reader.model.metadata_props}
        return reader.exported(metadata["lipsense"]) if "lipsense" in metadata else reader.module()
    except _MALFORMED as error:
        raise InputError(f"cannot load {path} as an ONNX model: {_one_line(error)}") from None
