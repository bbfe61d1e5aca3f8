"""A folder of trained parts, so that a stopped run resumes and experiments share models."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from lipsense.experiment.results import file_stem
from lipsense.files import digest
from rome_bridge.models import storage

Module = TypeVar("Module", bound=nn.Module)


class Stages:
    """A part's file name holds a digest of all that went into it, which also seeds its training."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device = folder, device
        self.used: dict[Path, float] = {}  # the training seconds of each part that was asked for
        self._loaded: dict[Path, tuple[Any, dict[str, Any]]] = {}

    def get(self, name: str, inputs: object, train: Callable[[], Module]) -> Module:
        key = digest(repr((name, inputs)).encode())
        path = self.folder / f"{file_stem(name, key)}.safetensors"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with torch.random.fork_rng(), torch.enable_grad():
                torch.manual_seed(int(key, 16))
                start, part = time.perf_counter(), train()
            storage.save(part, path, seconds=time.perf_counter() - start)
        if path not in self._loaded:  # what is used is always what was stored
            with torch.random.fork_rng():
                self._loaded[path] = storage.load_with_notes(path, self.device)
        part, notes = self._loaded[path]
        self.used[path] = notes["seconds"]
        return part
