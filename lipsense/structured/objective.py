"""The loss of one batch through the rules, in the form that every backend trains on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lipsense.backends.groupsort import RadiusLoss
from lipsense.specification import Goal
from lipsense.structured.structure import Structure
from lipsense.structured.worlds import Worlds

_TEMPERATURE = 0.28  # in units of eps
_RAMP = 0.3  # the share of training that the budget takes to reach its end


@dataclass(frozen=True)
class Part:
    """The samples of a batch that share a structure.

    `scores` are all the sensors', with no gradient. `observed` is what their labels say.
    """

    structure: Structure
    worlds: Worlds
    observed: Tensor
    scores: Tensor


def _with_gradient(total: Tensor, marginals: Tensor, z: Tensor) -> Tensor:
    return total + ((z - z.detach()) * marginals).sum(1)


class _Rivals:
    """For one sensor in one part: the best world that fits the labels, against the others."""

    def __init__(self, part: Part, sensor: str) -> None:
        self.part, structure = part, part.structure
        self.index = list(structure.sensors).index(sensor)
        self.layout, evidence = structure.sensors[sensor], structure.clipped(part.scores)
        z, self.world = (
            structure.spread(evidence, part.worlds),
            (part.observed == 1).to(evidence.device),
        )
        # Labels that leave no atom open, where no rule has a weight, need no pass over the rules.
        self.is_given = not (part.worlds.program.weights or part.observed.isnan().any())
        if not self.is_given:
            self.world = part.worlds.best(z, part.observed)[1]
        self.columns = self.world[:, structure.atoms]
        self.true = structure.by_sensor(self.columns)[self.index]
        self.leads = structure.by_sensor(structure.leads(evidence, self.columns))

    def corner(self, margins: Tensor) -> Tensor:
        """The atoms' scores if the sensor's margins are as low as these."""
        structure, leads = self.part.structure, list(self.leads)
        if self.layout.classes:
            margins = margins.new_zeros(self.true.shape).masked_scatter(~self.true, margins)
        leads[self.index] = margins
        joined = structure.joined(leads)
        return structure.spread(joined.where(self.columns, -joined), self.part.worlds)

    def losses(self, margins: Tensor) -> Tensor:
        """[samples]: minus the log probability of the labels at that corner."""
        z, worlds, observed = self.corner(margins), self.part.worlds, self.part.observed
        total = _with_gradient(*worlds.marginals(z), z)
        if self.is_given:
            return total - (z * self.world).sum(1)
        return total - _with_gradient(*worlds.marginals(z, observed), z)

    def worst(self, margins: Tensor) -> Tensor:
        """[samples * inputs]: the margin of each input's whole sample. Its gradient is smooth."""
        z, worlds, observed = self.corner(margins), self.part.worlds, self.part.observed
        right, wrong = worlds.best_two(z, worlds.tree.agreeing(observed)).T
        slope = worlds.marginals(z, observed)[1] - worlds.marginals(z)[1]
        slope = slope / slope.abs().amax(1, keepdim=True).clamp_min(1e-12)
        margin = _with_gradient((right - wrong).clamp_max(1e30), slope, z)
        return margin.repeat_interleave(len(self.layout.inputs))


@dataclass(frozen=True)
class RuleGoal(Goal):
    """A goal whose losses pass through the rules.

    A backend bounds each input's margins as usual, against the class that the input has in the best
    world that fits the labels. The loss is then that of the labels, with every margin at its bound.
    """

    groups: Sequence[_Rivals] = ()

    def _by_group(self, margins: Tensor) -> list[tuple[_Rivals, Tensor]]:
        sizes = [len(group.true) for group in self.groups]
        return list(zip(self.groups, margins.split(sizes), strict=True))

    def worst(self, margins: Tensor) -> Tensor:
        return torch.cat([g.worst(own) for g, own in self._by_group(margins)])[:, None].float()

    def cross_entropy(self, margins: Tensor, cap: float = 0.0) -> Tensor:
        losses = torch.cat([g.losses(own) for g, own in self._by_group(margins)])
        capped = -(-cap * losses).expm1() / cap if cap else losses
        return (capped.sum() / len(margins)).float()


def goal_against(true: Tensor, is_class: bool) -> tuple[Tensor, Tensor, Tensor, int]:
    """The fields of the `Goal` that keeps the Boolean outputs `true` [batch, outputs]."""
    truth, identity = true.float(), torch.eye(true.shape[1], device=true.device)
    if is_class:
        others = torch.arange(true.shape[1] - 1, device=true.device)
        matrix = truth[:, None] - identity[others + (others >= truth.argmax(1, keepdim=True))]
    else:
        matrix = (2 * truth - 1)[:, None] * identity
    return matrix, torch.zeros_like(matrix[..., 0]), truth, matrix.shape[1]


def rule_goal(parts: Sequence[Part], sensor: str) -> RuleGoal:
    """The goal for all the inputs that this sensor reads, part by part."""
    groups = [_Rivals(part, sensor) for part in parts]
    true, is_class = torch.cat([group.true for group in groups]), bool(groups[0].layout.classes)
    return RuleGoal(*goal_against(true, is_class), groups=groups)


class BoundLoss(RadiusLoss):
    """A Lipschitz backend's loss on its margins' lower bounds, in place of their radii.

    Rules add margins up, and radii do not add. A last term keeps the logits on the loss's scale,
    so that they weigh against soft rules and other sensors as they did in training.
    """

    def __init__(self, own: RadiusLoss) -> None:
        self.cap, self.eps, self.aim = own.cap, own.eps, own.aim
        self.temperature = max(own.temperature, _TEMPERATURE * own.eps)

    def __call__(self, goal: Goal, logits: Tensor, constants: Tensor, progress: float) -> Tensor:
        lower = goal.margins(logits) - constants * (self.eps * self.aim * min(progress / _RAMP, 1))
        scale = constants.mean() * self.temperature
        return goal.cross_entropy(lower / scale, self.cap) + 0.01 * scale.log().square()
