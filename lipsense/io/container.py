"""The file format of models and unfinished work: safetensors, with a JSON header."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.io.files import digest, write_atomically

FORMAT = 1
Header = dict[str, Any]
Tensors = dict[str, Tensor]
_MALFORMED = (
    *(safetensors.SafetensorError, ArithmeticError, AssertionError, AttributeError),
    *(LookupError, RuntimeError, TypeError, ValueError),
)


def as_python(value: Any) -> Any:
    """Sizes often arrive as NumPy integers."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def within(tensors: Tensors, name: object) -> Tensors:
    prefix = f"{name}."
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def _checksum(header: Header, tensors: Tensors) -> str:
    values = (tensors[name].reshape(-1).view(torch.uint8).numpy() for name in sorted(tensors))
    return digest(json.dumps(header, default=as_python).encode(), *values)


def write(path: str | os.PathLike[str], package: str, header: Header, tensors: Tensors) -> None:
    """Store the header under the name of the package that reads it."""
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header = {"format": FORMAT, **header}
    header["checksum"] = _checksum(header, tensors)
    metadata = {package: json.dumps(header, default=as_python)}
    write_atomically(Path(path), safetensors.torch.save(tensors, metadata))


def is_intact(path: Path) -> bool:
    """Whether the file exists, and holds exactly what `write` put in it."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            (header,) = map(json.loads, file.metadata().values())
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return header.pop("checksum") == _checksum(header, tensors)
    except (FileNotFoundError, *_MALFORMED):
        return False


@torch.inference_mode(False)  # attacks and auto_LiRPA need ordinary tensors
def read[Model](
    path: str | os.PathLike[str], package: str, assemble: Callable[[Header, Tensors], Model]
) -> Model:
    if not Path(path).is_file():
        raise InputError(f"there is no model file at {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if package not in metadata and (owners := {"lipsense", "rome_bridge"} & set(metadata)):
                raise InputError(f"it is a model for {owners.pop()}.load")
            header = json.loads(metadata[package])
            header.pop("checksum", None)  # users may edit their own models
            if header["format"] != FORMAT:
                raise InputError(
                    f"it has format {header['format']!r}, and this release reads "
                    f"format {FORMAT}; upgrade lipsense"
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return assemble(header, tensors)
    except _MALFORMED as error:
        cause = f"it lacks or misnames {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"cannot load {path} as a {package} model: {' '.join(cause.split())[:300]}"
        ) from None
