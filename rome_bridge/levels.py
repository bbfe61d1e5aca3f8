"""The jamming power levels that experts and the detector are trained for."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

SPAN = LOWEST, HIGHEST = -15.0, -1.0
MIDDLE = (LOWEST + HIGHEST) / 2
GRID = [float(psr_db) for psr_db in range(-15, 0)]


@dataclass(frozen=True)
class Levels:
    """Level 0 is no jamming. Level i spans edges[i - 1] to edges[i], in dB."""

    edges: tuple[float, ...]

    @classmethod
    def even(cls, count: int) -> "Levels":
        return cls(tuple(np.linspace(LOWEST, HIGHEST, count).round(2).tolist()))

    @classmethod
    def fitted(cls, accuracy: Sequence[Sequence[float]]) -> "Levels":
        """The edges that give each PSR of `GRID` to the best expert, in order (Remark 1).

        accuracy[i][j] is that of expert i at GRID[j].
        """

        def total(cuts: tuple[int, ...]) -> float:
            spans = itertools.pairwise((0, *cuts, len(GRID)))
            return sum(sum(row[a:b]) for row, (a, b) in zip(accuracy[1:], spans, strict=True))

        best = max(itertools.combinations(range(1, len(GRID)), len(accuracy) - 2), key=total)
        return cls((LOWEST, *(GRID[cut] - 0.5 for cut in best), HIGHEST))

    def capped(self, psr_db: float) -> "Levels":
        """The same steps, moved down if the last level's centre would pass `psr_db`."""
        shift = min(0.0, round(psr_db - self.centres[-1], 1))
        return Levels(tuple(round(edge + shift, 2) for edge in self.edges))

    def __len__(self) -> int:
        return len(self.edges)

    @property
    def spans(self) -> list[tuple[float, float]]:
        return list(itertools.pairwise(self.edges))

    @property
    def centres(self) -> list[float]:
        """The PSR that each Lipschitz expert aims to certify. Level 0 takes a faint one."""
        return [self.edges[0] - 5, *((low + high) / 2 for low, high in self.spans)]

    def draw(self, levels: Tensor) -> Tensor:
        """A random PSR within each of these levels."""
        edges = torch.tensor(self.edges, device=levels.device)
        inside = edges[levels - 1].lerp(edges[levels], torch.rand(len(levels), device=edges.device))
        return inside.where(levels > 0, -math.inf)


def uniform(count: int, span: tuple[float, float], device: torch.device) -> Tensor:
    return torch.empty(count, device=device).uniform_(*span)
