"""`linf-dist`: a stack of l-infinity distance layers (Zhang et al., 2021)."""

import itertools
import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from lipsense.backends import fronts
from lipsense.backends.base import Backend, GoalAt, Recipe, Task
from lipsense.layers import Affine, LinfDistance
from lipsense.layers.linear import filled

Presets = dict[str, tuple[list[int], int, Recipe]]  # preset: hidden widths, last p, recipe
_PHOTOGRAPHS: Presets = {  # at the other presets, a photograph is read pixel by pixel
    "quick": ([384, 384], 32, Recipe(500_000, 128, 0.2, linear_tail=0.6)),
    "standard": ([576] * 3, 128, Recipe(3_000_000, 256, 0.12, linear_tail=0.6)),
}
_FIRST_P = 8
_IDENTITY = -10.0  # one far weight makes a neuron start by copying one input
_LOGIT_MARGIN = 8.0  # the margin, in logits, at which a sample stops pulling
_LEAST_GAIN = 0.25  # a sensor may speak more softly than the others, but never falls silent
_DENSE_SCALE = 0.03  # a dense layer shares the distance layers' large learning rate
_RAMP = 0.3  # the share of training that the budget takes to reach its end
_CAP = 0.5  # a hopeless sample costs at most the inverse of this


def set_power(network: nn.Module, progress: float, last_p: int) -> None:
    """Gives the distance layers a p that doubles in equal stages of the training."""
    stages = int(math.log2(last_p / _FIRST_P)) + 1
    for layer in network.modules():
        if isinstance(layer, LinfDistance):
            layer.p = _FIRST_P * 2 ** min(int(progress * stages), stages - 1)


def _pools(task: Task) -> bool:
    return fronts.is_photograph(task) and task.preset in _PHOTOGRAPHS


def _learns_filters(task: Task) -> bool:
    return _pools(task) and fronts.has_small_budget(task)


class DistanceBackend(Backend):
    """A front, then distance layers that train at a finite p, which doubles in equal stages.

    There are `width` outputs. Each moves by at most `gain` * eps / std.
    """

    presets: ClassVar[Presets] = {
        "quick": ([512, 512], 32, Recipe(500_000, 128, 0.1)),
        "standard": ([640, 640, 640], 64, Recipe(3_000_000, 256, 0.07)),
        "paper": ([5120] * 4, 1024, Recipe(60_000_000, 512, 0.03)),
    }

    def __init__(self, task: Task, outputs: int | None) -> None:
        hidden, self.last_p, recipe = (_PHOTOGRAPHS if _pools(task) else self.presets)[task.preset]
        if _learns_filters(task):
            front = fronts.filters(task)
        else:
            front = fronts.summaries(task) if _pools(task) else fronts.pixels(task)
        widths = [front.width, *hidden, *([outputs] if outputs else [])]
        stack = [self.layer(depth, *pair) for depth, pair in enumerate(itertools.pairwise(widths))]
        for layer in stack[: len(hidden)]:
            if layer.out_features >= layer.in_features:
                layer.weight.data.fill_diagonal_(_IDENTITY)
        super().__init__(task, nn.Sequential(*front.layers, *stack), "interval", recipe)
        self.width, self.gain = widths[-1], front.gain

    def layer(self, depth: int, inputs: int, outputs: int) -> LinfDistance:
        return LinfDistance(inputs, outputs)

    @torch.no_grad()
    def finish(self, x: Tensor) -> nn.Module:
        for layer in self.network:  # means taken at finite p do not suit the exact layers
            x = layer.recentre(x) if isinstance(layer, LinfDistance) else layer(x)
        return self.network


class _NegatedDistances(nn.Module):
    """Each logit is a negated distance. The loss is a hinge plus a fading cross-entropy."""

    def __init__(self, task: Task, gain: float) -> None:
        super().__init__()
        # Certifying takes a margin of 2 eps, and small budgets gain from aiming further.
        target = max(2.5 * task.eps, min(5 * task.eps, 1.3 * task.std), 0.2 * task.std)
        self.unit = _LOGIT_MARGIN * task.std / (target * gain)
        self.sharpness = nn.Parameter(torch.tensor(1.0))
        self.softness = nn.Parameter(torch.zeros(task.sensors))

    def gains(self) -> Tensor:
        """How much each sensor counts when rules add logits up."""
        return 1 - (1 - _LEAST_GAIN) * (self.softness / 5).sigmoid()

    def loss(self, distances: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        gains = self.gains()
        logits = distances * (-self.unit * gains)
        goal = goal_at(logits)
        size = goal.matrix.abs() + 1e-6  # dividing by the mean gain keeps a margin a radius
        margins = goal.margins(logits) * size.sum(2) / (size @ gains)
        hinge = (1 - goal.worst(margins) / _LOGIT_MARGIN).clamp(0, 1).mean()
        weight = 0.3 * (1 / 60) ** progress
        return hinge + weight * goal.cross_entropy(margins * (self.sharpness / self.unit))

    def plain(self) -> nn.Module:
        return Affine(-self.unit * self.gains())


class _WeightedSums(nn.Module):
    """A dense layer, which adds up weak features. The loss is a capped cross-entropy of the
    margins' Lipschitz bounds, under a budget that grows."""

    def __init__(self, task: Task, gain: float, width: int) -> None:
        super().__init__()
        self.reach = gain * task.eps / task.std
        self.weight = nn.Parameter(0.1 * torch.randn(task.sensors, width))
        self.bias = nn.Parameter(torch.zeros(task.sensors))

    def loss(self, distances: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        weight = self.weight * _DENSE_SCALE
        goal = goal_at(logits := nn.functional.linear(distances, weight, self.bias * _DENSE_SCALE))
        reach = self.reach * min(progress / _RAMP, 1)
        lower = goal.margins(logits) - reach * goal.l1_norms(weight)
        return goal.cross_entropy(lower, _CAP * min(2 * progress, 1) + 1e-3)

    def plain(self) -> nn.Module:
        layer = nn.Linear(self.weight.shape[1], len(self.weight), device="meta")
        return filled(layer, self.weight * _DENSE_SCALE, self.bias * _DENSE_SCALE)


class LinfDist(DistanceBackend):
    """The logits are negated distances or, after learned filters, weighted sums of distances."""

    def __init__(self, task: Task) -> None:
        sums = _learns_filters(task)
        super().__init__(task, None if sums else task.sensors)
        self.output = (
            _WeightedSums(task, self.gain, self.width)
            if sums
            else _NegatedDistances(task, self.gain)
        )

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        set_power(self.network, progress, self.last_p)
        return self.output.loss(self.network(x), goal_at, progress)

    def finish(self, x: Tensor) -> nn.Module:
        return nn.Sequential(super().finish(x), self.output.plain().to(x.device))
