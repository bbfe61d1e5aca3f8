"""Any backend, as separate sensors on the cells of a grid."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from lipsense.backends.base import Backend, GoalAt, Task
from lipsense.errors import InputError
from lipsense.layers import Regions


class Grid(Backend):
    """Each cell's network senses every atom and trains on its own loss. Their logits are summed."""

    def __init__(
        self, create: Callable[[Task], Backend], task: Task, cuts: tuple[int, ...]
    ) -> None:
        sizes = task.input_shape[-len(cuts) :]
        if len(sizes) < len(cuts) or any(n > size for n, size in zip(cuts, sizes, strict=True)):
            raise InputError(f"cannot cut inputs of {list(task.input_shape)} into {list(cuts)}")
        edges = ([size * i // n for i in range(n + 1)] for n, size in zip(cuts, sizes, strict=True))
        windows = list(itertools.product(*map(itertools.pairwise, edges)))
        eps = task.eps / (math.sqrt(len(windows)) if task.norm == "l2" else 1)
        crops = Regions(windows, [nn.Identity()] * len(windows)).crops(
            torch.empty(1, *task.input_shape)
        )
        cells = [create(replace(task, input_shape=tuple(c.shape[1:]), eps=eps)) for c in crops]
        regions = Regions(windows, [cell.network for cell in cells], summed=True)
        super().__init__(task, nn.Sequential(regions), cells[0].certifier, cells[0].recipe)
        self.regions, self.cells = regions, cells
        self.owned = nn.ModuleList(cells)

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        pairs = zip(self.cells, self.regions.crops(x), strict=True)
        return torch.stack([cell.loss(crop, goal_at, progress) for cell, crop in pairs]).sum()

    def finish(self, x: Tensor) -> nn.Module:
        pairs = zip(self.cells, self.regions.crops(x), strict=True)
        return Regions(self.regions.windows, [cell.finish(crop) for cell, crop in pairs], True)
