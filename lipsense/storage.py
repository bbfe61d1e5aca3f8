"""Model files: safetensors, with the layers, rules and settings as JSON in the metadata."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from lipsense import layers
from lipsense.errors import InputError
from lipsense.files import write_atomically
from lipsense.model import Classifier, as_classifier
from lipsense.network import SETTINGS, settings_of
from lipsense.reasoning.decision import Reasoner
from lipsense.reasoning.knowledge_base import KnowledgeBase

FORMAT = 1
_KINDS = {kind.__name__: kind for kind in SETTINGS}
_FIELDS = ("input_shape", "domain", "classes", "columns", "settings")


def _describe(network: nn.Module) -> list[dict[str, Any]]:
    return [
        {"type": type(layer).__name__, **settings_of(layer)}
        | ({"base": _describe(layer.base)} if isinstance(layer, layers.Smoothed) else {})
        for layer in network._modules.values()  # `children` would skip a layer that is used twice
        if layer is not None
    ]


def _as_python(value: Any) -> Any:
    """Sizes often arrive as NumPy integers."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a `Classifier` or an `nn.Sequential` to `path`, atomically."""
    model = as_classifier(model)
    header = {"format": FORMAT, "layers": _describe(model.network), "reasoner": None}
    if reasoner := model.reasoner:
        header["reasoner"] = {
            "rules": reasoner.kb.text,
            "sensors": reasoner.kb.sensors,
            "class_atoms": reasoner.class_atoms,
            "decision": "marginal",
        }
    header |= {name: getattr(model, name) for name in _FIELDS}
    tensors = {name: t.cpu().contiguous().clone() for name, t in model.network.state_dict().items()}
    write_atomically(
        Path(path),
        safetensors.torch.save(tensors, {"lipsense": json.dumps(header, default=_as_python)}),
    )


def _build(
    descriptions: list[dict[str, Any]], tensors: dict[str, Tensor], prefix: str
) -> nn.Sequential:
    """Layers without memory, so that absurd sizes in a header cost nothing."""
    network = nn.Sequential()
    for index, description in enumerate(descriptions):
        kind, name = _KINDS[description["type"]], f"{prefix}{index}."
        arguments = {key: description[key] for key in SETTINGS[kind]}
        arguments = {key: tuple(v) if isinstance(v, list) else v for key, v in arguments.items()}
        if kind is layers.Smoothed:
            arguments["base"] = _build(description["base"], tensors, f"{name}base.")
        elif kind is layers.Affine:
            arguments["scale"] = torch.empty(tensors[f"{name}scale"].shape)
        elif kind in (nn.Linear, nn.Conv2d):
            arguments["bias"] = f"{name}bias" in tensors
        network.append(kind(**arguments))
    return network


def _assemble(header: dict[str, Any], tensors: dict[str, Tensor]) -> Classifier:
    with torch.device("meta"):
        network = _build(header["layers"], tensors, "")
    network.load_state_dict(tensors, assign=True)
    reasoner = None
    if stored := header["reasoner"]:
        if stored["decision"] != "marginal":
            raise InputError(f"the decision rule {stored['decision']!r} is unknown")
        kb = KnowledgeBase.parse(stored["rules"], stored["sensors"])
        reasoner = Reasoner(kb, stored["class_atoms"])
    return Classifier(network, reasoner, **{name: header[name] for name in _FIELDS}).eval()


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Classifier:
    """Read a model. Nothing in the file is unpickled, imported or run."""
    if not Path(path).is_file():
        raise InputError(f"there is no model file at {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["lipsense"])
            if header["format"] != FORMAT:
                raise InputError(
                    f"it has format {header['format']!r}, and this release reads "
                    f"format {FORMAT}; upgrade lipsense"
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        model = _assemble(header, tensors)
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        cause = f"it lacks or misnames {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"cannot load {path} as a lipsense model: {' '.join(cause.split())}"
        ) from None
    return model.to(device)
