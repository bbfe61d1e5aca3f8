"""Compiles the CUDA sources with CuPy, and launches them on torch's memory and stream."""

import atexit
import functools
import importlib.resources
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

THREADS = 16  # a block is THREADS x THREADS
OPTIONS = ("--std=c++17",)
_HEADERS = "tile.cuh", "skip.cuh"


@dataclass(frozen=True)
class Program:
    """A `.cu` file with its compile-time constants. A thread computes `each` x `each` outputs."""

    file: str
    each: int
    constant: tuple[str, int]

    @property
    def source(self) -> str:
        # The headers are pasted in, because CuPy's cache would not notice a change to an include.
        folder = importlib.resources.files(__package__)
        name, value = self.constant
        parts = ((folder / file).read_text("utf-8") for file in (*_HEADERS, self.file))
        return "\n".join([f"constexpr int EACH = {self.each}, {name} = {value};", *parts])

    def tiles(self, rows: int, columns: int) -> int:
        side = THREADS * self.each
        return -(-rows // side) * -(-columns // side)


@dataclass(frozen=True)
class _Stream:
    """A stream's handle in the form that CuPy takes. Torch's streams have it only from 2.10."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@functools.cache
def _cupy() -> Any:
    """CuPy cannot be imported without a cache folder, so give it one if it cannot write its own."""
    folder = Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))  # noqa: PTH111
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        os.environ["CUPY_CACHE_DIR"] = temporary = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return importlib.import_module("cupy")


@functools.cache
def _kernel(program: Program, name: str) -> Any:
    # RawKernel adds -ftz=true last. Flushing denormals is monotone, like rounding, so an interval
    # is still the exact range of what the distance kernels compute.
    return _cupy().RawKernel(program.source, name, options=OPTIONS)


def launch(program: Program, name: str, blocks: int, *args: Tensor | int | None) -> None:
    """Run a kernel on the first tensor's device, in torch's current stream there."""
    cupy = _cupy()

    def argument(value: Tensor | int | None) -> np.generic:
        if isinstance(value, int):
            return np.int32(value)
        return np.uint64(0 if value is None else value.data_ptr())

    device = next(arg.device for arg in args if isinstance(arg, Tensor))
    stream = _Stream(torch.cuda.current_stream(device).cuda_stream)
    with (
        torch.cuda.device(device),
        cupy.cuda.Device(device.index),
        cupy.cuda.Stream.from_external(stream),
    ):
        _kernel(program, name)((blocks,), (THREADS, THREADS), tuple(map(argument, args)))
