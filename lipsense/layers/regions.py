"""Separate sensors, each on its own part of the input."""

import functools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lipsense.errors import InputError

Window = Sequence[Sequence[int]]  # (start, stop) for each of the input's last dimensions


class Regions(nn.Module):
    """Each network sees only its window. Their logits stand side by side, or are `summed`.

    The window `[(0, 14), (0, 28)]` is the top half of a 28 x 28 image, and `[]` is all of it.
    """

    def __init__(
        self, windows: Sequence[Window], networks: Sequence[nn.Module], summed: bool = False
    ) -> None:
        super().__init__()
        self.windows = [[(int(start), int(stop)) for start, stop in window] for window in windows]
        self.networks, self.summed = nn.Sequential(*networks), summed
        if not 0 < len(self.windows) == len(self.networks):
            raise InputError("Regions needs one window for each network, and at least one")

    def forward(self, x: Tensor) -> Tensor:
        return self.join(x, lambda network, part: network(part))

    def crops(self, x: Tensor) -> list[Tensor]:
        """Views of x."""
        for window in self.windows:
            pairs = zip(reversed(window), reversed(x.shape[1:]), strict=False)
            if len(window) >= x.ndim or not all(0 <= a < b <= size for (a, b), size in pairs):
                raise InputError(f"the window {window} does not fit inputs of {list(x.shape[1:])}")
        cuts = ([slice(*ends) for ends in window] for window in self.windows)
        return [x[(..., *cut)] for cut in cuts]  # type: ignore[index]

    def join(self, x: Tensor, output_of: Callable[..., Tensor]) -> Tensor:
        parts = list(map(output_of, self.networks, self.crops(x)))
        if any(part.ndim != 2 or (self.summed and part.shape != parts[0].shape) for part in parts):
            raise InputError(f"Regions cannot join the shapes {[list(p.shape) for p in parts]}")
        return functools.reduce(operator.add, parts) if self.summed else torch.cat(parts, 1)
