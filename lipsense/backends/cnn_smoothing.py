"""`cnn-smoothing`: a CNN trained under Gaussian noise, then smoothed (Cohen et al., 2019)."""

import math

import torch
from torch import Tensor, nn

from lipsense.backends.base import Backend, GoalAt, Recipe, Task
from lipsense.backends.cnn import relu_network
from lipsense.layers import Smoothed

# preset: training samples, noise draws for each certificate
_PRESETS = {"quick": (400_000, 1000), "standard": (3_000_000, 1000), "paper": (6_000_000, 100_000)}


class Smoothing(Backend):
    """Each sensor votes by its sign, so each trains as a binary classifier too."""

    def __init__(self, task: Task) -> None:
        samples, self.draws = _PRESETS[task.preset]
        super().__init__(task, relu_network(task), "smoothing", Recipe(samples, learning_rate=3e-3))
        radius = task.eps * (math.sqrt(math.prod(task.input_shape)) if task.norm == "linf" else 1)
        # A thousand draws certify at most 2.3 sigma, and past 4 deviations noise hides the input.
        self.sigma = min(max(radius, 0.25 * task.std), 4 * task.std)

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        logits = self.network(x + self.sigma * torch.randn_like(x))
        goal = goal_at(logits)
        # Unweighted, the sensor of a rare atom would hardly ever fire, and its vote would be lost.
        rate = goal.truth.mean(0).clamp(0.05, 0.95)
        balance = ((1 - rate) / rate).sqrt()
        votes = nn.functional.binary_cross_entropy_with_logits(
            logits, goal.truth, pos_weight=balance
        )
        return goal.cross_entropy(goal.margins(logits)) + 4 * votes

    def finish(self, x: Tensor) -> nn.Module:
        return Smoothed(self.network, self.sigma, samples=self.draws)
