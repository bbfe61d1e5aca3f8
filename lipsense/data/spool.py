"""Collects samples as they are read, and leaves them in a temporary file once they are many."""

import copy
import functools
import itertools
import math
import tempfile
import weakref
from collections.abc import Iterable
from typing import IO

import numpy as np
import torch
from torch import Tensor

from lipsense.data.samples import Rows, Split
from lipsense.errors import InputError
from lipsense.storage.limits import MAX_VALUES

IN_MEMORY = 1 << 24  # bytes; a larger source stays on disk
_MAX_WHOLE = 1 << 30  # values, for work that needs every sample at once


def as_inputs(stored: np.ndarray) -> Tensor:
    """Bytes are pixels, and become fractions of 255."""
    values = torch.from_numpy(stored)
    return values.float().div_(255) if stored.dtype == np.uint8 else values


class _File:
    def __init__(self) -> None:
        self.handle: IO[bytes] = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self.handle.close)


class DiskSplit(Split):
    """Samples on disk. Indexing reads only the rows asked for."""

    def __init__(self, file: _File, like: np.ndarray, count: int) -> None:
        self._file, self._stored, self._dtype = file, like.shape[1:], like.dtype
        self._rows, self.shape = torch.arange(count), like.shape[1:]
        self.y, self.names, self.stretch = torch.zeros(count, dtype=torch.long), None, None
        self.attributes = None

    @functools.cached_property
    def x(self) -> Tensor:  # type: ignore[override]
        if len(self) * math.prod(self.shape) > _MAX_WHOLE:
            raise InputError(f"this work holds its data in memory, up to {_MAX_WHOLE} values")
        return self[:].x

    def __getitem__(self, rows: Rows) -> Split:
        places = self._rows[rows].numpy()
        stored, handle = np.empty((len(places), *self._stored), self._dtype), self._file.handle
        starts = np.flatnonzero(np.diff(places, prepend=-2) != 1).tolist()
        for start, end in itertools.pairwise([*starts, len(places)]):  # neighbours take one read
            handle.seek(int(places[start]) * stored[0].nbytes)
            handle.readinto(stored[start:end])  # type: ignore[attr-defined]
        x = as_inputs(np.ascontiguousarray(stored[:, : self.shape[0]]))
        return Split(x, self.y[rows], *self._per_sample(rows))

    def subset(self, rows: Rows) -> Split:
        part = copy.copy(self)
        part._rows, part.y = self._rows[rows], self.y[rows]
        part.names, part.stretch, part.attributes = self._per_sample(rows)
        vars(part).pop("x", None)
        return part

    def to_unless_on_disk(self, device: torch.device) -> Split:
        return self

    def for_statistics(self) -> Tensor:
        return self[self.spread_sample(max(2, IN_MEMORY // math.prod(self.shape)))].x

    def in_memory_if_small(self) -> Split:
        """The samples in memory if they take at most `IN_MEMORY` bytes, and else on disk."""
        size = len(self) * math.prod(self._stored) * self._dtype.itemsize
        return self[:] if size <= IN_MEMORY else self


def check_sample(shape: tuple[int, ...], source: object) -> None:
    if not shape or not 0 < math.prod(shape) <= MAX_VALUES:
        raise InputError(
            f"{source} has samples of shape {list(shape)}; each needs 1 to {MAX_VALUES} values"
        )


def collect(batches: Iterable[np.ndarray], source: object, gaps: bool = False) -> DiskSplit:
    """Stores batches of uint8, float32 or float64 as one split, with every label set to 0.

    With `gaps`, a NaN is a table's missing cell.
    """
    file, first, count = _File(), None, 0
    for batch in batches:
        first = batch[:0].copy() if first is None else first
        check_sample(batch.shape[1:], source)
        if (batch.shape[1:], batch.dtype) != (first.shape[1:], first.dtype):
            raise InputError(
                f"{source}: sample {count} is {batch.dtype} {list(batch.shape[1:])}, and the "
                f"first is {first.dtype} {list(first.shape[1:])}"
            )
        if batch.dtype != np.uint8 and not gaps and not (finite := np.isfinite(batch)).all():
            bad = count + int(np.argwhere(~finite)[0, 0])
            raise InputError(f"{source}: sample {bad} holds a NaN or an infinity")
        file.handle.write(np.ascontiguousarray(batch).data)
        count += len(batch)
    if first is None or not count:
        raise InputError(f"{source} holds no samples")
    return DiskSplit(file, first, count)
