"""Layers that reorder, crop or pad each sample."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lipsense.errors import InputError

_MODES = ("constant", "reflect", "replicate", "circular", "symmetric")


class Permute(nn.Module):
    """`x.permute(dims)`. The batch stays first."""

    def __init__(self, dims: Sequence[int]) -> None:
        super().__init__()
        self.dims = tuple(dim + len(dims) * (dim < 0) for dim in dims)
        if self.dims[:1] != (0,) or sorted(self.dims) != list(range(len(dims))):
            raise InputError(f"Permute needs each dimension once, with 0 first, got {list(dims)}")

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.dims)


class Slice(nn.Module):
    """The entries `start:stop:step` along `dim`."""

    def __init__(
        self, dim: int, start: int | None = None, stop: int | None = None, step: int | None = None
    ) -> None:
        super().__init__()
        if not 1 <= dim < 64:
            raise InputError(f"Slice needs a dim from 1 to 63, got {dim}")
        self.dim, self.start, self.stop, self.step = dim, start, stop, step

    def forward(self, x: Tensor) -> Tensor:
        kept = x[(*[slice(None)] * self.dim, slice(self.start, self.stop, self.step))]
        if not kept.shape[self.dim]:
            raise InputError(f"Slice keeps nothing of {list(x.shape)}")
        return kept


class Pad(nn.Module):
    """`F.pad`: two sizes for each dimension, starting from the last.

    The mode "symmetric" is a reflection that repeats the edge. Only "constant" can also crop.
    """

    def __init__(
        self, padding: Sequence[int], mode: str = "constant", value: float | None = None
    ) -> None:
        super().__init__()
        self.padding, self.mode, self.value = tuple(map(int, padding)), mode, float(value or 0)
        if mode not in _MODES or len(padding) % 2 or not math.isfinite(self.value):
            raise InputError(f"Pad needs pairs of sizes, a finite value and a mode among {_MODES}")
        if mode != "constant" and any(size < 0 for size in padding):
            raise InputError(f"cannot bound negative padding in the mode {mode}")

    def forward(self, x: Tensor) -> Tensor:
        if len(self.padding) >= 2 * x.ndim:
            raise InputError(f"Pad would pad the batch of {list(x.shape)}")
        if self.mode == "constant":
            return F.pad(x, self.padding, value=self.value)
        for dim, ends in enumerate(zip(self.padding[::2], self.padding[1::2], strict=True), 1):
            x = x.index_select(-dim, self._sources(x.shape[-dim], *ends).to(x.device))
        return x

    def _sources(self, size: int, before: int, after: int) -> Tensor:
        places = torch.arange(-before, size + after)
        if self.mode == "replicate":
            return places.clamp(0, size - 1)
        if max(before, after) > size - (self.mode == "reflect"):
            raise InputError(f"{self.mode} padding of {self.padding} is too wide for {size} values")
        if self.mode == "circular":
            return places % size
        edge = int(self.mode == "symmetric")
        return places.maximum(-places - edge).minimum(2 * size - 2 + edge - places)
