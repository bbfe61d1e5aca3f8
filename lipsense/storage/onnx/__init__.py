"""ONNX files, in and out. Importing this module does not need the `onnx` package."""

import importlib.util
import os
from pathlib import Path

from lipsense.errors import InputError
from lipsense.model import Classifier
from lipsense.storage.onnx.module import OnnxModule


def is_onnx(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def require_onnx() -> None:
    if not importlib.util.find_spec("onnx"):
        raise InputError("ONNX files need the extra lipsense[onnx]: pip install onnx")


def read_onnx(path: str | os.PathLike[str]) -> Classifier | OnnxModule:
    """The `Classifier` that lipsense exported to this file, or else the user's `OnnxModule`."""
    require_onnx()
    from lipsense.storage.onnx.reading import read

    return read(Path(path))
