"""A link's receiver or encoder as a `torch.export` program, to run without lipsense."""

import io
from pathlib import Path

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.io.files import write_atomically
from lipsense.model import Classifier, as_classifier
from lipsense.storage.export import export
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.models.storage import load_link


class _PlainReceiver(nn.Module):
    """The ensemble's own vote, over the exported forms of its networks."""

    def __init__(self, receiver: Ensemble, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.receiver, self.programs, self.places = receiver, nn.ModuleList(), {}
        for model in (each for each in receiver.modules() if isinstance(each, Classifier)):
            self.places[model] = len(self.programs)
            shaped = as_classifier(model)
            shaped.input_shape = shape
            self.programs.append(export(shaped).module())

    def forward(self, signal: Tensor) -> Tensor:
        return self.receiver.decide(signal, lambda model: self.programs[self.places[model]](signal))


def export_file(model: Path, target: Path, part: str = "receiver") -> None:
    """The receiver maps signals to float64 log probabilities, and the encoder inputs to signals."""
    if target.exists():
        raise InputError(f"{target} exists already; choose another name")
    if target.suffix.lower() != ".pt2":
        raise InputError(f"a link is exported only as a torch program; end {target} in .pt2")
    link = load_link(model)
    module, example = link.encoder, torch.zeros(2, *link.input_shape)
    if part == "receiver":
        with torch.no_grad():
            example = link.encoder(example).contiguous()
        module = _PlainReceiver(link.receiver, tuple(example.shape[1:]))
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(module, (example,), dynamic_shapes=any_batch)
    for node in list(program.graph.nodes):
        node.meta.pop("stack_trace", None)  # it would name this machine's files
        if node.target is torch.ops.aten._assert_tensor_metadata.default:  # it pins the dtype
            program.graph.erase_node(node)
    program.graph_module.recompile()
    torch.export.save(program, content := io.BytesIO())
    write_atomically(target, content.getvalue())
