"""A model as a `torch.export` program of standard operators or as ONNX, to run without lipsense."""

import copy
import io
from pathlib import Path

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.io.files import write_atomically
from lipsense.model import Classifier, as_classifier
from lipsense.network.frozen import run_exported
from lipsense.reasoning.decision import Reasoner
from lipsense.storage import model_file
from lipsense.storage.onnx import is_onnx, require_onnx


def _eliminate(reasoner: Reasoner, z: Tensor, allowed: Tensor, hard: bool) -> Tensor:
    """`JunctionTree.total` for each set of allowed inputs: [batch, sets]."""
    tree, done = reasoner.kb.tree, 0
    value = z[:, None].where(allowed, -torch.inf)
    for table in tree.tables:
        own = torch.tensor(tree.circuit.score[done : (done := done + len(table.keys))])
        rows = value[..., torch.tensor(table.terms.astype(int))].sum(3) + own
        slots = torch.tensor(table.keys.astype(int) - table.slots.start)
        top = rows.new_full((*rows.shape[:2], len(table.slots)), -torch.inf)
        top = top.scatter_reduce(2, slots.expand_as(rows), rows, "amax")
        if not hard:
            top = top.where(top > -torch.inf, 0)
            shares = (rows - top[..., slots]).exp()
            top = top + torch.zeros_like(top).index_add(2, slots, shares).log()
        value = torch.cat([value, top], 2)
    return value[..., -1]


def _scores(reasoner: Reasoner, logits: Tensor) -> Tensor:
    kb, interface = reasoner.kb, reasoner.interface
    if interface and interface.mask:
        raise InputError("a model that masks sensors cannot be exported")
    z = logits.new_zeros(logits.shape[0], len(kb.tree.owner))
    z = z.index_copy(
        1, torch.tensor(kb.columns), interface.readings(logits) if interface else logits
    )
    worlds = torch.tensor([each.tolist() for each in reasoner.worlds])
    joint = _eliminate(reasoner, z, worlds, reasoner.decision == "world")
    return joint - _eliminate(reasoner, z, torch.ones_like(worlds[:1]), False)


class _Plain(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        outputs = run_exported(self.model.network, self.model.filled(x)).double()
        logits, reasoner = self.model.with_columns(outputs, x), self.model.reasoner
        return _scores(reasoner, logits) if reasoner else self.model.decide(logits)


def export(model: nn.Module) -> torch.export.ExportedProgram:
    """The model's float64 scores, for any number of float32 or float64 inputs."""
    return trace(model, torch.float32)


def trace(model: nn.Module, dtype: torch.dtype) -> torch.export.ExportedProgram:
    """`export`, with an example input of this dtype."""
    model = as_classifier(model)
    model.network = copy.deepcopy(model.network).cpu()  # the program must load on any machine
    if model.input_shape is None:
        raise InputError("export needs a Classifier with an input_shape")
    example = torch.zeros(2, *model.input_shape, dtype=dtype)
    model(example)  # names a layer that does not fit
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(_Plain(model), (example,), dynamic_shapes=any_batch)
    for node in list(program.graph.nodes):
        node.meta.pop("stack_trace", None)  # it would name this machine's files
        if node.target is torch.ops.aten._assert_tensor_metadata.default:  # it pins the dtype
            program.graph.erase_node(node)
    program.graph_module.recompile()
    return program


def export_file(source: Path, target: Path) -> None:
    """The target's suffix chooses the format."""
    if target.exists():
        raise InputError(f"{target} exists already; choose another name")
    if is_onnx(source):
        raise InputError(f"{source} runs without lipsense already")
    if is_onnx(target):
        require_onnx()
        from lipsense.storage.onnx.writing import to_onnx

        write_atomically(target, to_onnx(model_file.load(source)).SerializeToString())
    elif target.suffix.lower() == ".pt2":
        torch.export.save(export(model_file.load(source)), content := io.BytesIO())
        write_atomically(target, content.getvalue())
    else:
        raise InputError(f"{target} names no format; end it in .onnx or .pt2")
