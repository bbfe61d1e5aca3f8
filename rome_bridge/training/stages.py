"""A folder of trained parts, so that a stopped run resumes and experiments share models."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lipsense.experiment.folder import train_unless_stored
from lipsense.experiment.results import file_stem
from lipsense.io.container import is_intact
from lipsense.io.files import TEMPORARY, digest, locked, remove_leftovers
from rome_bridge.models import storage


def _digest(value: object) -> str:
    return digest(json.dumps(value).encode())


def _save(timed: tuple[nn.Module, float], path: Path) -> None:
    storage.save(timed[0], path, seconds=timed[1])


class Stages:
    """A part's file name holds a digest of all that went into it.

    Runs may share the folder: one waits for a part that another is training.
    """

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device = folder, device
        remove_leftovers(folder)
        self.used: dict[Path, tuple[str, float]] = {}  # each part asked for: its name and seconds
        self._loaded: dict[Path, tuple[Any, dict[str, Any]]] = {}

    def get[Module: nn.Module](
        self, identity: tuple[Any, ...], inputs: object, train: Callable[[], Module]
    ) -> Module:
        """`identity` is the part's name, the run's seed and the part's variant. It alone seeds the
        training. `inputs` is all else that the result depends on. Both are plain JSON values."""
        path = self.folder / f"{file_stem(identity[0], _digest([identity, inputs]))}.safetensors"

        def timed() -> tuple[Module, float]:
            with torch.random.fork_rng(), torch.enable_grad():
                torch.manual_seed(int(_digest(identity), 16))
                start = time.perf_counter()
                return train(), time.perf_counter() - start

        if path not in self._loaded:
            if not is_intact(path):
                self.folder.mkdir(parents=True, exist_ok=True)
                with locked(self.folder / f"{TEMPORARY}{path.stem}.lock"):
                    train_unless_stored(path, timed, _save)
            with torch.random.fork_rng():
                self._loaded[path] = storage.load_with_notes(path, self.device)
        part, notes = self._loaded[path]
        self.used[path] = identity[0], notes["seconds"]
        return part

    def seconds(self, *names: str) -> float:
        """The training time of the `used` parts with these names, or of all of them."""
        return sum(seconds for name, seconds in self.used.values() if name in names or not names)
