"""`linf-dist`: a stack of l-infinity distance layers (Zhang et al., 2021)."""

import itertools
import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from lipsense.backends.base import Backend, GoalAt, Recipe, Task
from lipsense.layers import Affine, LinfDistance, Summaries

_FIRST_P = 8
_SQUARES = 8  # along a photograph's shorter side
_IDENTITY = -10.0  # one far weight makes a neuron start by copying one input
_LOGIT_MARGIN = 8.0  # the margin, in logits, at which a sample stops pulling
_LEAST_GAIN = 0.25  # a sensor may speak more softly than the others, but never falls silent


def _front(task: Task) -> nn.Module:
    """A photograph has too many pixels to learn from one by one, short of the paper's budget."""
    channels, *sides = task.input_shape
    large = len(sides) == 2 and min(sides) >= 16 and math.prod(task.input_shape) > 2048
    summed = large and channels <= 3 and task.preset != "paper"
    return Summaries(min(sides) // _SQUARES) if summed else nn.Flatten()


def set_power(network: nn.Module, progress: float, last_p: int) -> None:
    """Gives the distance layers a p that doubles in equal stages of the training."""
    stages = int(math.log2(last_p / _FIRST_P)) + 1
    for layer in network.modules():
        if isinstance(layer, LinfDistance):
            layer.p = _FIRST_P * 2 ** min(int(progress * stages), stages - 1)


class DistanceBackend(Backend):
    """Distance layers, trained at a finite p that doubles in equal stages, and then `tail`."""

    # preset: hidden widths, last p, recipe
    presets: ClassVar[dict[str, tuple[list[int], int, Recipe]]] = {
        "quick": ([512, 512], 32, Recipe(500_000, 128, 0.1)),
        "standard": ([640, 640, 640], 64, Recipe(3_000_000, 256, 0.07)),
        "paper": ([5120] * 4, 1024, Recipe(60_000_000, 512, 0.03)),
    }

    def __init__(self, task: Task, outputs: int | None, *tail: nn.Module) -> None:
        hidden, self.last_p, recipe = self.presets[task.preset]
        front = _front(task)
        widths = [
            front(torch.zeros(1, *task.input_shape)).shape[1],
            *hidden,
            *([outputs] if outputs else []),
        ]
        stack = [self.layer(depth, *pair) for depth, pair in enumerate(itertools.pairwise(widths))]
        for layer in stack[: len(hidden)]:
            if layer.out_features >= layer.in_features:
                layer.weight.data.fill_diagonal_(_IDENTITY)
        network = nn.Sequential(front, Affine.normalise(task.mean, task.std), *stack, *tail)
        super().__init__(task, network, "interval", recipe)
        self.width = widths[-1]

    def layer(self, depth: int, inputs: int, outputs: int) -> LinfDistance:
        return LinfDistance(inputs, outputs)

    @torch.no_grad()
    def finish(self, x: Tensor) -> nn.Module:
        for layer in self.network:  # means taken at finite p do not suit the exact layers
            x = layer.recentre(x) if isinstance(layer, LinfDistance) else layer(x)
        return self.network


class LinfDist(DistanceBackend):
    """Each logit is a negated distance. The loss is a hinge plus a fading cross-entropy."""

    def __init__(self, task: Task) -> None:
        super().__init__(task, task.sensors)
        # Certifying takes a margin of 2 eps, and small budgets gain from aiming further.
        target = max(2.5 * task.eps, min(5 * task.eps, 1.3 * task.std), 0.2 * task.std)
        self.unit = _LOGIT_MARGIN * task.std / target
        self.sharpness = nn.Parameter(torch.tensor(1.0))
        self.softness = nn.Parameter(torch.zeros(task.sensors))

    def gains(self) -> Tensor:
        """How much each sensor counts when rules add logits up."""
        return 1 - (1 - _LEAST_GAIN) * (self.softness / 5).sigmoid()

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        set_power(self.network, progress, self.last_p)
        gains = self.gains()
        logits = self.network(x) * (-self.unit * gains)
        goal = goal_at(logits)
        size = goal.matrix.abs() + 1e-6  # dividing by the mean gain keeps a margin a radius
        margins = goal.margins(logits) * size.sum(2) / (size @ gains)
        hinge = (1 - goal.worst(margins) / _LOGIT_MARGIN).clamp(0, 1).mean()
        weight = 0.3 * (1 / 60) ** progress
        return hinge + weight * goal.cross_entropy(margins * (self.sharpness / self.unit))

    def finish(self, x: Tensor) -> nn.Module:
        return nn.Sequential(super().finish(x), Affine(-self.unit * self.gains()).to(x.device))
