"""Labelled samples, and a training and a test set of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lipsense.files import digest_stream
from lipsense.threat import Domain

HELD_OUT = " (validation)"
Rows = Tensor | slice
_CHUNK_ROWS, _CHUNK_VALUES = 1000, 1 << 22


class Split:
    """Samples in memory. `names` says which file or line each came from."""

    def __init__(self, x: Tensor, y: Tensor, names: np.ndarray | None = None) -> None:
        self.x, self.y, self.names = x, y, names
        self.shape = tuple(x.shape[1:])

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Rows) -> "Split":
        """These samples, in memory."""
        return Split(self.x[rows], self.y[rows], self._names_of(rows))

    def subset(self, rows: Rows) -> "Split":
        """These samples, in memory only if the rest are."""
        return self[rows]

    def to(self, device: torch.device) -> "Split":
        return Split(self.x.to(device), self.y.to(device), self.names)

    def near(self, device: torch.device) -> "Split":
        """On `device`, unless they are kept on disk."""
        return self.to(device)

    def typical(self) -> Tensor:
        """Enough of the inputs to take statistics from."""
        return self.x

    def spans(self) -> list[slice]:
        """Runs of samples that are small enough to work on at once."""
        size = max(1, min(_CHUNK_ROWS, _CHUNK_VALUES // math.prod(self.shape)))
        return [slice(start, start + size) for start in range(0, len(self), size)]

    def chunks(self) -> Iterator[Tensor]:
        return (self[span].x for span in self.spans())

    def spread_sample(self, count: int | None) -> Tensor:
        """Up to `count` row numbers, the same on every run, with no bias from the file's order."""
        if count is None or count >= len(self):
            return torch.arange(len(self))
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))
        return order[:count].sort().values

    def _names_of(self, rows: Rows) -> np.ndarray | None:
        if self.names is None:
            return None
        return self.names[rows if isinstance(rows, slice) else rows.cpu().numpy()]


@dataclass(frozen=True)
class Dataset:
    """`rules` names a shipped rule file. `shift` and `flip` are moves that keep the label.

    A budget of eps lets feature i move by eps * units[i]. `whole` holds every sample if the test
    set was cut from one source. `layout` is what a model must know to read more files like these.
    """

    name: str
    train: Split
    test: Split
    classes: list[str]
    rules: str | None = None
    shift: int = 0
    flip: bool = False
    domain: Domain = (0.0, 1.0)
    units: list[float] | None = None
    whole: Split | None = None
    layout: dict[str, Any] = field(default_factory=dict)

    def for_validation(self) -> "Dataset":
        """Test on a sixth of the training set, and train on the rest."""
        held = torch.zeros(len(self.train), dtype=torch.bool)
        held[self.train.spread_sample(max(1, len(self.train) // 6))] = True
        train, test = self.train.subset(~held), self.train.subset(held)
        return replace(self, name=self.name + HELD_OUT, train=train, test=test)

    @cached_property
    def digest(self) -> str:
        def buffers() -> Iterator[Tensor]:
            for split in self.train, self.test:
                yield from split.chunks()
                yield split.y

        return digest_stream(tensor.contiguous().numpy() for tensor in buffers())

    def augment(self, x: Tensor) -> Tensor:
        """Shift each image by up to `shift` pixels, and mirror half of them if `flip`."""
        if self.shift:
            padded = torch.nn.functional.pad(x, [self.shift] * 4, mode="replicate")
            windows = padded.unfold(2, x.shape[2], 1).unfold(3, x.shape[3], 1)
            down, right = torch.randint(2 * self.shift + 1, (2, len(x)), device=x.device)
            x = windows[torch.arange(len(x), device=x.device), :, down, right]
        if self.flip:
            x = x.flip(3).where(torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5, x)
        return x
