"""Any certifier, on separate sensors that see regions of one input."""

import functools
import math
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from lipsense import layers
from lipsense.bounds.base import Certifier
from lipsense.network import CHUNK, run
from lipsense.network.precision import Precision
from lipsense.specification import ROUNDOFF, LogitBounds


@dataclass
class _Joined(LogitBounds):
    """`whole` gives each region the whole budget, and `still` gives it none.

    If a region's loss d is proportional to its part of an l2 budget, and no input is in more than
    `overlap` regions, then together they lose at most sqrt(overlap * sum(d^2)).
    """

    whole: list[LogitBounds]
    still: list[LogitBounds] | None
    overlap: float
    summed: bool
    precision: Precision

    def __post_init__(self) -> None:
        self.widths = [part.sensors for part in self.whole]
        self.sensors = self.widths[0] if self.summed else sum(self.widths)
        sizes = torch.stack([part.magnitude for part in self.whole])
        self.rounding = (len(sizes) + 4) ** 2 * ROUNDOFF + self.precision.relative(len(sizes))
        self.magnitude = sizes.sum(0) * (1 + self.rounding)
        if self.precision.dtype:  # the sum could overflow
            self.magnitude[self.magnitude > self.precision.limits.max] = torch.inf

    def lower(self, matrix: Tensor) -> Tensor:
        blocks = [matrix] * len(self.whole) if self.summed else matrix.split(self.widths, 1)

        def each(parts: list[LogitBounds]) -> Tensor:
            return torch.stack([p.lower(block) for p, block in zip(parts, blocks, strict=True)])

        apart = each(self.whole)
        least = apart.sum(0)
        if self.still:
            centres = each(self.still)
            losses = functools.reduce(torch.hypot, centres - apart).abs()
            least = least.maximum(centres.sum(0) - math.sqrt(self.overlap) * losses)
        size = self.magnitude[:, None] * matrix.abs().sum(1)
        return least - size * self.rounding


class Regional(Certifier):
    def __init__(self, parts: list[Certifier], network: nn.Sequential, *arguments: Any) -> None:
        self.parts, self.regions = parts, cast(layers.Regions, network[0])
        super().__init__(network, *arguments)

    def set_up(self, example: Tensor) -> None:
        self.batch_size = min(part.batch_size for part in self.parts)
        self.search_steps = min(part.search_steps for part in self.parts)
        self.shares = self.threat.norm == "l2" and all(part.affine for part in self.parts)
        seen = torch.zeros_like(example[:1], dtype=torch.long)
        for crop in self.regions.crops(seen):
            crop += 1
        self.overlap = int(seen.max())
        self.shapes = [part.shape[1:] for part in self._prepared(example[:1])]

    def prepare(self, x: Tensor, logits: Tensor) -> Tensor:
        chunks = ([p.flatten(1).double() for p in self._prepared(c)] for c in x.split(CHUNK))
        return torch.cat([torch.cat(parts, 1) for parts in chunks])

    def bounds(self, prepared: Tensor, eps: Tensor) -> LogitBounds:
        pieces = prepared.split([shape.numel() for shape in self.shapes], 1)

        def within(budget: Tensor) -> list[LogitBounds]:
            parts = zip(self.parts, pieces, self.shapes, strict=True)
            return [part.bounds(piece.unflatten(1, shape), budget) for part, piece, shape in parts]

        still = within(eps * 0) if self.shares else None
        return _Joined(within(eps), still, self.overlap, self.regions.summed, self.precision)

    def _prepared(self, x: Tensor) -> list[Tensor]:
        pairs = zip(self.parts, self.regions.crops(x), strict=True)
        return [
            part.prepare(crop, run(part.network, crop).double()) if part.affine else crop
            for part, crop in pairs
        ]
