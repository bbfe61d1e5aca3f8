"""Trains a user's own module on certified margins, by its radius or by intervals."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized

from lipsense import layers
from lipsense.backends.base import Backend, GoalAt, Recipe, Task
from lipsense.backends.groupsort import RadiusLoss
from lipsense.backends.linf_dist import set_power
from lipsense.bounds.lipschitz import Radius
from lipsense.errors import InputError
from lipsense.layers.linear import ConstrainedConv2d, ConstrainedLinear
from lipsense.layers.stiefel import StiefelLayer
from lipsense.network import propagate, run
from lipsense.network.conversion import convert, read_module
from lipsense.network.registry import type_of
from lipsense.threat import Threat, clip

_SAMPLES = {"quick": 400_000, "standard": 2_500_000, "paper": 12_000_000}
_LAST_P = 32
_RAMP = 0.3  # the share of training that the budget takes to reach its end
_SPARSITY = 2e-5  # every small weight widens a box


def _is_constrained(layer: nn.Module) -> bool:
    """A hook that conversion accepts is a normalisation of the weight."""
    ours = ConstrainedLinear | ConstrainedConv2d | StiefelLayer | layers.LinfDistance
    return isinstance(layer, ours) or bool(layer._forward_pre_hooks) or is_parametrized(layer)


def _has_weights(layer: nn.Module) -> bool:
    matrices = any(parameter.ndim > 1 for parameter in layer.parameters(recurse=False))
    return (matrices or is_parametrized(layer)) and not isinstance(layer, ParametrizationList)


def backend_for(module: nn.Module, task: Task) -> Backend:
    """By radius if each layer with weights is constrained, but for a last dense one."""
    name, example = type(module).__name__, torch.rand(2, *task.input_shape)
    network = convert(module, example)
    outputs = run(network, example).shape[1]
    if max(outputs, 2) != task.sensors:
        raise InputError(
            f"{name} has {outputs} outputs, and needs {task.sensors}: one for each class, or with "
            "--rules for each atom"
        )
    if not (weighted := list(filter(_has_weights, module.modules()))):
        raise InputError(f"{name} has no weights to train")
    free = [layer for layer in weighted if not _is_constrained(layer)]
    last = network[-1].weight if isinstance(network[-1], nn.Linear) else torch.zeros(0)
    heads = [layer for layer in free if type(layer) is nn.Linear and layer.weight.equal(last)]
    if len(weighted) > len(free) == len(heads):
        return _ByRadius(module, task, example, heads)
    return _ByIntervals(task, nn.Sequential(*network, *_two_scores(outputs)))


def _two_scores(outputs: int) -> list[nn.Module]:
    """A single logit z becomes the scores (0, z)."""
    pair = [nn.Sequential(layers.Affine(scale)) for scale in (0.0, 1.0)]
    return [layers.Concat(pair)] if outputs == 1 else []


class _ByRadius(Backend):
    """The module itself trains, so its constraints stay in force."""

    def __init__(self, module: nn.Module, task: Task, example: Tensor, heads: list[Any]) -> None:
        self.criterion = RadiusLoss(task)
        distances = any(isinstance(layer, layers.LinfDistance) for layer in module.modules())
        rate = 0.1 if distances else 0.01
        recipe = Recipe(_SAMPLES[task.preset], 128 if distances else 256, rate)
        certifier = "interval" if distances and task.norm == "linf" else "radius"
        super().__init__(task, nn.Sequential(module), certifier, recipe)
        network, precision = read_module(module, example)
        radius = Radius(network, example, Threat(task.norm))
        outputs = run(network, example).shape[1]
        self.heads, self.ending = heads, precision.ending
        self.slopes = [float(slope) for slope in radius.slopes]  # the constraints hold them still
        self.last = nn.Sequential(*_two_scores(outputs))
        self.head = nn.Buffer(torch.eye(outputs) if radius.head is None else radius.head.float())

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        set_power(self.network, progress, _LAST_P)
        logits = self.network(x).view(len(x), -1)
        if self.ending == "sigmoid":
            logits = logits.logit(1e-7)
        elif self.ending == "softmax":
            logits = logits.clamp_min(1e-37).log()
        goal = goal_at(logits := self.last(logits))
        rows = goal.matrix @ self.last((self.heads[0].weight if self.heads else self.head).T).T
        linf, l2 = self.slopes
        constants = torch.minimum(linf * rows.abs().sum(2), l2 * rows.norm(dim=2))
        return self.criterion(goal, logits, constants, progress)

    @torch.no_grad()
    def finish(self, x: Tensor) -> nn.Module:
        def recentre(layer: Any, inputs: tuple[Tensor]) -> None:
            layer.recentre(inputs[0])  # means taken at finite p do not suit the exact layer

        distances = [m for m in self.network.modules() if isinstance(m, layers.LinfDistance)]
        hooks = [layer.register_forward_pre_hook(recentre) for layer in distances]
        self.network(x)
        for hook in hooks:
            hook.remove()
        return nn.Sequential(convert(self.network, x), self.last)


def _boxes(network: nn.Sequential, ends: Tensor) -> Tensor:
    """Interval propagation in float32, for a batch of lower ends followed by their upper ends."""
    for layer in network:
        kind: Any = type_of(layer)
        lower, upper = ends.chunk(2)
        if kind.branches:
            ends = layer.join(ends, _boxes)  # type: ignore[operator]
        elif isinstance(layer, nn.Linear | nn.Conv2d):
            centre = layer((lower + upper) / 2)
            reach = kind.apply(layer, (upper - lower) / 2, layer.weight.abs(), None)
            ends = torch.cat([centre - reach, centre + reach])
        else:
            ends = torch.cat(propagate(nn.Sequential(layer), lower, upper)).float()
    return ends


class _ByIntervals(Backend):
    """The frozen layers train, on the cross-entropy of the margins' lower bounds as the budget
    grows. Batch norm is then a fixed scaling, and dropout is left out."""

    def __init__(self, task: Task, network: nn.Sequential) -> None:
        recipe = Recipe(_SAMPLES[task.preset], 128, 5e-3, clip=10.0, warm_up=0.02)
        super().__init__(task, network.float().requires_grad_(), "interval", recipe)

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        grown = min(progress / _RAMP, 1)
        eps, last = 1.1 * self.task.eps * grown**2, self.network[-1]
        head = last if isinstance(last, nn.Linear) else None
        body = self.network[:-1] if head else self.network
        lower, upper = _boxes(body, clip(torch.cat([x - eps, x + eps]), self.task.domain)).chunk(2)
        centre, reach = (lower + upper) / 2, (upper - lower) / 2
        goal = goal_at(logits := head(centre) if head else centre)
        weight = head.weight if head else torch.eye(self.task.sensors, device=x.device)
        margins = goal.margins(logits)
        robust = goal.cross_entropy(margins - goal.dense_loss(weight, reach))
        # While the bounds are no better than guessing, their loss would silence the network.
        lead = 1 - robust.detach() / math.log(goal.rivals + 1)
        share = (2 * lead).clamp(progress, 1).clamp_min(0.1)
        sizes = sum(p.abs().sum() for p in self.parameters() if p.ndim > 1)
        return torch.lerp(goal.cross_entropy(margins), robust, share) + _SPARSITY * grown * sizes
