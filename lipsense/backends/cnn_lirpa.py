"""`cnn-ibp`, `cnn-crown-ibp` and `cnn-cap`: a CNN trained on auto_LiRPA's bounds."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lipsense.backends.base import Backend, GoalAt, Recipe, Task
from lipsense.backends.cnn import relu_network
from lipsense.bounds.lirpa.compat import auto_lirpa
from lipsense.bounds.lirpa.relaxation import Relaxation, split_preprocessing
from lipsense.threat import Threat

_WARM_UP = 0.03  # the share of training that sees no perturbation


def _training_budget(task: Task) -> float:
    """More than is certified, and most on grey images in runs long enough to fit it."""
    generous = task.preset != "quick" and task.norm == "linf" and task.input_shape[0] == 1
    return task.eps * (1.3 if generous else 1.1)


def _penalty(layer: nn.Module) -> Tensor | float:
    if isinstance(layer, nn.Linear | nn.Conv2d):  # every small weight widens a box
        return 2e-5 * layer.weight.abs().sum()
    if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):  # bounds favour channels that never fire
        return 0.1 * (-layer.bias - 1.5 * layer.weight.abs()).relu().sum()
    return 0.0


class _BoundTrained(Backend):
    """Minimises the cross-entropy of the margins' lower bounds, while the budget ramps up."""

    samples: tuple[int, int, int]  # quick, standard, paper
    batch_size = 128
    default_certifier = "ibp"
    ramp = 0.3  # the share of training that the budget takes to reach its end

    def __init__(self, task: Task) -> None:
        auto_lirpa()  # say at once if it is missing
        samples = self.samples[("quick", "standard", "paper").index(task.preset)]
        rate = {"quick": 1e-2, "standard": 4e-3, "paper": 1e-3}[task.preset]
        rate *= math.sqrt(self.batch_size / _BoundTrained.batch_size)
        recipe = Recipe(samples, self.batch_size, rate, clip=10.0)
        super().__init__(task, relu_network(task), self.default_certifier, recipe)
        for layer in self.network[:-1]:
            if isinstance(layer, nn.Linear | nn.Conv2d):  # rows of l1 norm 1 do not widen a box
                nn.init.normal_(layer.weight, 0, 1.25 / layer.weight[0].numel())
                layer.get_parameter("bias").data.zero_()

    @functools.cached_property
    def relaxation(self) -> Relaxation:
        """Built on first use, when the network is on its device."""
        task, example = self.task, next(self.parameters()).new_zeros(1, *self.task.input_shape)
        return Relaxation(
            *split_preprocessing(self.network),
            example,
            Threat(task.norm, task.domain),
            patches=task.input_shape[1] == task.input_shape[2],  # they confuse height and width
            equal_slopes=self.certifier == "cap",
        )

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        grown = min(max(progress - _WARM_UP, 0) / self.ramp, 1.0)
        logits = self.relaxation.forward(x)
        goal = goal_at(logits)
        clean = goal.cross_entropy(goal.margins(logits))
        if not grown:
            return clean
        eps = x.new_full((len(x),), _training_budget(self.task) * grown**1.5, dtype=torch.float64)
        bound = self.bound(functools.partial(self.relaxation.lower, x, eps, goal.matrix), grown)
        robust = goal.cross_entropy(bound + goal.offset)
        # While the bounds are no better than guessing, their loss would silence the network.
        lead = 1 - robust.detach().double() / math.log(goal.rivals + 1)
        share = (2 * lead).clamp_min(progress).clamp_max(grown).to(robust.dtype)
        return torch.lerp(clean, robust, share) + grown * sum(map(_penalty, self.network))

    def bound(self, lower: Callable[[str], Tensor], grown: float) -> Tensor:
        raise NotImplementedError

    def finish(self, x: Tensor) -> nn.Module:
        torch.optim.swa_utils.update_bn(x.tensor_split(max(1, len(x) // 500)), self.network)
        return self.network


class Ibp(_BoundTrained):
    """Interval bound propagation (Gowal et al., 2018)."""

    samples = 400_000, 2_800_000, 12_000_000

    def bound(self, lower: Callable[[str], Tensor], grown: float) -> Tensor:
        return lower("IBP")


class CrownIbp(_BoundTrained):
    """CROWN-IBP's bound, giving way to IBP's as the budget grows (Zhang et al., 2020)."""

    samples = 300_000, 1_500_000, 12_000_000

    def bound(self, lower: Callable[[str], Tensor], grown: float) -> Tensor:
        return torch.lerp(lower("CROWN-IBP"), lower("IBP"), grown) if grown < 1 else lower("IBP")


class Cap(_BoundTrained):
    """The convex adversarial polytope (Wong and Kolter, 2018)."""

    samples, batch_size, default_certifier, ramp = (8_000, 20_000, 3_600_000), 16, "cap", 0.2

    def bound(self, lower: Callable[[str], Tensor], grown: float) -> Tensor:
        return lower("CROWN")
