"""Samples with their labels."""

import json
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lipsense.io.files import digest

Rows = Tensor | slice
_CHUNK_ROWS, _CHUNK_VALUES = 1000, 1 << 22


def spread_sample(size: int, count: int | None) -> Tensor:
    """Up to `count` of `size` row numbers, the same on every run, from all over the file."""
    if count is None or count >= size:
        return torch.arange(size)
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))[:count].sort().values


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from the host need not wait for the device's queued work."""
    return tensor.to(device, non_blocking=tensor.is_cpu)


class Split:
    """Samples in memory. `names` says which file or line each came from.

    `stretch` bounds how much decoding an image file can amplify a change: see `file_radius`.
    `attributes` is int8 [samples, attributes]: 1 for true, -1 for false and 0 for unknown.
    """

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        names: np.ndarray | None = None,
        stretch: np.ndarray | None = None,
        attributes: np.ndarray | None = None,
    ) -> None:
        self.x, self.y, self.names, self.stretch = x, y, names, stretch
        self.shape, self.attributes = tuple(x.shape[1:]), attributes

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Rows) -> "Split":
        """These samples, in memory."""
        there = _moved(rows, self.y.device) if isinstance(rows, Tensor) else rows
        return Split(self.x[there], self.y[there], *self._per_sample(rows))

    def provenance(self) -> str:
        """A digest of `names` and `stretch`, on which reported certificates also depend."""
        parts = [None if each is None else each.tolist() for each in (self.names, self.stretch)]
        return digest(json.dumps(parts).encode())

    def subset(self, rows: Rows) -> "Split":
        """These samples. Unlike indexing, it leaves samples that are on disk there."""
        return self[rows]

    def to(self, device: torch.device) -> "Split":
        return Split(_moved(self.x, device), _moved(self.y, device), *self._notes)

    def to_unless_on_disk(self, device: torch.device) -> "Split":
        """On `device`, unless they are kept on disk."""
        return self.to(device)

    def for_statistics(self) -> Tensor:
        """Enough of the inputs to take statistics from."""
        return self.x

    def spans(self) -> list[slice]:
        """Slices of the samples that are small enough to work on at once."""
        size = max(1, min(_CHUNK_ROWS, _CHUNK_VALUES // math.prod(self.shape)))
        return [slice(start, start + size) for start in range(0, len(self), size)]

    def chunks(self) -> Iterator[Tensor]:
        return (self[span].x for span in self.spans())

    def spread_sample(self, count: int | None) -> Tensor:
        return spread_sample(len(self), count)

    def file_radius(self, radius: Tensor, norm: str) -> Tensor:
        """Converts radii around x to radii around the image files that x was decoded from.

        A row of `stretch` has an l-infinity gain, an l2 gain and a slack. A change d of the file
        moves x by at most gain * |d|, plus the slack in each value.
        """
        if self.stretch is None:
            return radius
        gain, slack = (torch.tensor(column, device=radius.device) for column in self._stretch(norm))
        return ((radius - slack) / gain * (1 - 2.0**-40)).nan_to_num(0, math.inf).clamp_min(0)

    def reach(self, eps: float, norm: str) -> Tensor:
        """For each sample, how far x can move when its file changes by eps."""
        if self.stretch is None:
            return torch.full((len(self),), eps, dtype=torch.float64)
        gain, slack = self._stretch(norm)
        return torch.from_numpy(gain * eps + slack)

    def padded(self, eps: float, norm: str) -> float:
        """A budget for x, just above eps, that leaves room for the rounding in reading a file."""
        if self.stretch is None:
            return eps
        return eps + min(2 * float(self._stretch(norm)[1].max()) + eps * 2.0**-38, eps / 100)

    def covering(self, eps: float, norm: str) -> Tensor:
        """For each sample, a budget for x that covers `padded`, and whose `file_radius` is eps."""
        reach = self.reach(eps, norm) * (1 if self.stretch is None else 1 + 2.0**-38)
        return reach.clamp_min(self.padded(eps, norm))

    def _stretch(self, norm: str) -> tuple[np.ndarray, np.ndarray]:
        assert self.stretch is not None
        linf, l2, slack = self.stretch.T
        return (linf, slack) if norm == "linf" else (l2, slack * math.sqrt(math.prod(self.shape)))

    @property
    def _notes(self) -> tuple[np.ndarray | None, ...]:
        return self.names, self.stretch, self.attributes

    def _per_sample(self, rows: Rows) -> list[np.ndarray | None]:
        index = rows if isinstance(rows, slice) else rows.cpu().numpy()
        return [None if note is None else note[index] for note in self._notes]
