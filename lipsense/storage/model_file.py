"""Model files: the weights as tensors, and the layers, rules and settings in the header."""

import json
import os
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from lipsense.errors import InputError
from lipsense.io.container import Header, Tensors, as_python, read, within, write
from lipsense.io.files import digest
from lipsense.layers.smoothed import Untraced
from lipsense.model import Classifier, as_classifier
from lipsense.network.precision import OWN, Precision
from lipsense.network.registry import TYPES, settings_of, type_of
from lipsense.reasoning.decision import Reasoner
from lipsense.reasoning.interface import Interface
from lipsense.reasoning.knowledge_base import KnowledgeBase
from lipsense.storage import limits
from lipsense.storage.onnx import is_onnx, read_onnx
from lipsense.storage.onnx.precision import RuntimePrecision

STRUCTURE = "structure"  # in the header of a model of several inputs
_FIELDS = ("input_shape", "domain", "classes", "columns")


def _describe_layer(layer: nn.Module) -> Any:
    """A sequence of layers is a list."""
    if isinstance(layer, nn.Sequential):
        return list(map(_describe_layer, layer))
    if isinstance(layer, Untraced):
        raise InputError("a model file holds only known layers, and the smoothed module has others")
    parts = {name: _describe_layer(getattr(layer, name)) for name in type_of(layer).branches}
    return {"type": type(layer).__name__, **settings_of(layer), **parts}


def describe(model: Classifier) -> Header:
    header: Header = {"layers": _describe_layer(model.network), "reasoner": None}
    if reasoner := model.reasoner:
        header["reasoner"] = {
            "rules": reasoner.kb.text,
            "sensors": reasoner.kb.sensors,
            "class_atoms": reasoner.class_atoms,
            "decision": reasoner.decision,
            "evidence": reasoner.kb.evidence,
            "closed_world": reasoner.kb.closed_world,
            "interface": reasoner.interface and asdict(reasoner.interface),
        }
        if reasoner.ties and not model.metadata.layout.features:
            header["reasoner"]["features"] = reasoner.features
    if model.precision != OWN:
        header["precision"] = asdict(model.precision)
    return header | {n: getattr(model, n) for n in _FIELDS} | {"settings": dict(model.settings)}


def _build(description: Any, tensors: Tensors) -> nn.Module:
    """Layers without memory, so that absurd sizes in a header cost nothing."""
    if isinstance(description, list):
        return nn.Sequential(*(_build(d, within(tensors, n)) for n, d in enumerate(description)))
    kind = {module.__name__: kind for module, kind in TYPES.items()}[description["type"]]
    arguments = {key: description[key] for key in kind.settings}
    arguments = {key: tuple(v) if isinstance(v, list) else v for key, v in arguments.items()}
    limits.check_layer(arguments, kind.limits)
    branches = {name: _build(description[name], within(tensors, name)) for name in kind.branches}
    return kind.build(arguments | branches, tensors)


def fingerprint(model: Classifier) -> str:
    """Equal for models that compute the same by the same layers."""
    tensors = (t.cpu().reshape(-1).view(torch.uint8).numpy() for t in model.state_dict().values())
    return digest(json.dumps(describe(model), default=as_python).encode(), *tensors)


def assemble(header: Header, tensors: Tensors) -> Classifier:
    if STRUCTURE in header:
        raise InputError("it is a Reader of several inputs; open it in Python with lipsense.load")
    limits.check_header(header)
    if not all(tensor.is_floating_point() for tensor in tensors.values()):
        raise InputError("its weights are not floating-point numbers")
    with torch.device("meta"):
        network = _build(list(header["layers"]), tensors)
    network.load_state_dict(tensors, assign=True)
    if header["input_shape"]:
        limits.check_activations(network, torch.empty(0, *header["input_shape"]))
    reasoner = None
    if stored := header["reasoner"]:
        facts = {key: stored[key] for key in ("evidence", "closed_world") if key in stored}
        kb = KnowledgeBase.parse(stored["rules"], stored["sensors"], **facts)
        interface = Interface(**stored["interface"]) if stored.get("interface") else None
        features = stored.get("features", ())
        reasoner = Reasoner(kb, stored["class_atoms"], stored["decision"], interface, features)
    fields = {name: header[name] for name in (*_FIELDS, "settings")}
    arithmetic = header.get("precision", {})
    precision = (RuntimePrecision if "longest_sum" in arithmetic else Precision)(**arithmetic)
    return Classifier(network, reasoner, **fields, precision=precision).eval()


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a `Classifier` or an `nn.Sequential` to `path`, atomically."""
    model = as_classifier(model)
    write(path, "lipsense", describe(model), model.network.state_dict())


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Classifier:
    """Read a lipsense or ONNX model. Nothing in the file is unpickled, imported or run."""
    if not is_onnx(path):
        return read(path, "lipsense", assemble).to(device)
    found = read_onnx(path)
    return (found if isinstance(found, Classifier) else found.classifier()).to(device)
