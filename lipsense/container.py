"""The file that models and journals share: safetensors, with a JSON header in the metadata."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.files import write_atomically

FORMAT = 1
Header = dict[str, Any]
Tensors = dict[str, Tensor]
Model = TypeVar("Model")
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


def write(path: str | os.PathLike[str], package: str, header: Header, tensors: Tensors) -> None:
    """Store the header under the name of the package that reads it."""
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    metadata = {package: json.dumps({"format": FORMAT, **header}, default=as_python)}
    write_atomically(Path(path), safetensors.torch.save(tensors, metadata))


@torch.inference_mode(False)  # attacks and auto_LiRPA need ordinary tensors
def read(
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
