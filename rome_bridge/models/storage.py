"""Model files for links and their parts: a tree of constructor arguments, and the tensors."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lipsense.errors import InputError
from lipsense.io import container
from lipsense.io.container import Header, Tensors, within
from lipsense.model import Classifier
from lipsense.storage import model_file
from rome_bridge.models.detector import PowerDetector
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.models.generator import Generator
from rome_bridge.models.link import Link
from rome_bridge.models.networks import Baseline, DecidingEncoder, Encoder, ResNet
from rome_bridge.models.recorded import Recorded

_NETWORKS = Baseline, DecidingEncoder, Encoder, Generator, PowerDetector, Recorded, ResNet
_PARTS = *_NETWORKS, Ensemble, Link
_KINDS = {kind.__name__: kind for kind in _PARTS}


def _describe(value: Any) -> Header:
    if not isinstance(value, nn.Module):
        return {"value": dict(value) if isinstance(value, Mapping) else value}
    if type(value) is Classifier:
        return {"classifier": model_file.describe(value)}
    if type(value) is nn.ModuleList:
        return {"list": [_describe(item) for item in value]}
    if not isinstance(value, _PARTS) or type(value) not in _PARTS:
        raise InputError(f"a model file cannot hold a {type(value).__name__}")
    arguments = {name: _describe(getattr(value, name)) for name in value.stored}
    return {"part": type(value).__name__, "arguments": arguments}


def _build(node: Header, tensors: Tensors) -> Any:
    if "value" in node:
        return node["value"]
    if "classifier" in node:
        return model_file.assemble(node["classifier"], within(tensors, "network"))
    if "list" in node:
        return [_build(item, within(tensors, index)) for index, item in enumerate(node["list"])]
    kind = _KINDS[node["part"]]
    arguments = {n: _build(node["arguments"][n], within(tensors, n)) for n in kind.stored}
    with torch.device("meta"):
        part = kind(**arguments)
    part.load_state_dict(tensors, assign=True)
    return part.eval()


def save(model: nn.Module, path: str | os.PathLike[str], **notes: Any) -> None:
    """Write a `Link`, an `Ensemble` or any other part to `path`, atomically."""
    header = {"model": _describe(model), "notes": notes}
    container.write(path, "rome_bridge", header, model.state_dict())


def load_with_notes(path: str | os.PathLike[str], device: str | torch.device) -> tuple[Any, Header]:
    def assemble(header: Header, tensors: Tensors) -> tuple[Any, Header]:
        if not isinstance(model := _build(header["model"], tensors), nn.Module):
            raise InputError("it holds no model")
        return model.to(device), header["notes"]

    return container.read(path, "rome_bridge", assemble)


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Any:
    """Read what `save` wrote. Nothing in the file is unpickled, imported or run."""
    return load_with_notes(path, device)[0]


def load_link(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Link:
    if not isinstance(link := load(path, device), Link):
        raise InputError(f"{path} holds one part, and not a whole link")
    return link
