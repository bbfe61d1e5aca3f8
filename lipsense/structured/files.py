"""`save` and `load` for every model. A reader's file holds its structure and its sensors."""

import os
from typing import Any

import torch
from torch import nn

from lipsense.io import container
from lipsense.io.container import Header, Tensors, within
from lipsense.model import as_classifier
from lipsense.storage import model_file
from lipsense.storage.onnx import is_onnx
from lipsense.structured.reader import Reader
from lipsense.structured.strings import StringReader
from lipsense.structured.structure import Structure


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a `Classifier`, an `nn.Sequential` or a `Reader` to `path`, atomically.

    A `StringReader` is stored as its `reader`.
    """
    model = model.reader if isinstance(model, StringReader) else model
    if not isinstance(model, Reader):
        return model_file.save(model, path)
    structure, models = model.structure, list(map(as_classifier, model.models))
    header = {
        model_file.STRUCTURE: {
            "rules": structure.worlds.text,
            "wires": structure.wires,
            "words": structure.worlds.words,
            "limit": structure.limit,
        },
        "sensors": list(map(model_file.describe, models)),
    }
    networks = nn.ModuleList(each.network for each in models)
    return container.write(path, "lipsense", header, networks.state_dict())


def _assemble(header: Header, tensors: Tensors) -> nn.Module:
    if model_file.STRUCTURE not in header:
        return model_file.assemble(header, tensors)
    structure = Structure(**header[model_file.STRUCTURE])
    stored = enumerate(zip(structure.sensors, header["sensors"], strict=True))
    models = {name: model_file.assemble(each, within(tensors, n)) for n, (name, each) in stored}
    return Reader(structure, models).eval()


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Any:
    """Read a `Classifier` or a `Reader`, or an ONNX model as a `Classifier`.

    Nothing in the file is unpickled, imported or run.
    """
    if is_onnx(path):
        return model_file.load(path, device)
    return container.read(path, "lipsense", _assemble).to(device)
