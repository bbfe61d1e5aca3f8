"""`orthogonal`: a convolutional l2 network in which every layer is one orthogonal matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lipsense import layers
from lipsense.backends.base import Backend, GoalAt, Recipe, Task
from lipsense.backends.groupsort import RadiusLoss
from lipsense.devices import training_dtype
from lipsense.layers.muon import retract, stiefel_weights

Stages = Sequence[Sequence[int]]


@dataclass(frozen=True)
class _Preset:
    stages: Stages  # the channels of each stage's layers
    widths: Sequence[int]  # of the dense layers
    samples: int
    batch_size: int
    distortion: float
    temperature: float  # as a share of the inputs' spread in l2


_PRESETS = {
    "quick": _Preset([[16], [48, 48], [128]], [256] * 2, 300_000, 512, 0.0, 0.01),
    "standard": _Preset([[24, 24], [64, 64], [160]], [256] * 3, 2_000_000, 512, 0.7, 0.01),
    "paper": _Preset([[32, 32], [80, 80, 80], [192]], [384] * 3, 4_500_000, 512, 1.0, 0.014),
}
_CAP = 0.3  # of the cross-entropy


def _convolutions(shape: Sequence[int], stages: Stages) -> list[nn.Module]:
    """Each stage halves every axis, then mixes neighbours. None leaves fewer than 2 places."""
    inputs, *lengths = shape
    convolution = layers.StiefelConv1d if len(lengths) == 1 else layers.StiefelConv2d
    found: list[nn.Module] = []
    for first, *others in stages:
        if min(lengths) < 4:
            break
        if any(length % 2 for length in lengths):
            found.append(layers.Pad([n for length in lengths[::-1] for n in (0, length % 2)]))
        found += [convolution(inputs, first, 2), layers.HalfAbs(first)]
        inputs, lengths = first, [(length + 1) // 2 for length in lengths]
        for outputs in others:
            found += [layers.RollChannels(), convolution(inputs, outputs), layers.HalfAbs(outputs)]
            inputs = outputs
    return found


class OrthogonalNet(Backend):
    """Stiefel layers and a free last layer, trained on each rival's certified l2 radius.

    `stages` and `widths` replace the preset's convolutions and dense layers.
    """

    def __init__(
        self, task: Task, stages: Stages | None = None, widths: Sequence[int] | None = None
    ) -> None:
        preset, shape = _PRESETS[task.preset], task.input_shape
        network = nn.Sequential(layers.Affine.normalise(task.mean, task.std))
        if len(shape) in (2, 3):
            network.extend(_convolutions(shape, preset.stages if stages is None else stages))
        features = network.append(nn.Flatten()).eval()(torch.zeros(1, *shape)).shape[1]
        for width in widths or preset.widths:
            network.extend([layers.StiefelLinear(features, width), layers.HalfAbs(width)])
            features = width
        network.append(nn.Linear(features, task.sensors))
        recipe = Recipe(
            preset.samples, preset.batch_size, 0.005, linear_tail=1.0, distortion=preset.distortion
        )
        super().__init__(task, network.train(), "radius", recipe)
        self.criterion = loss = RadiusLoss(task, _CAP)
        spread = task.std * math.sqrt(math.prod(shape))
        loss.temperature = max(loss.temperature, preset.temperature * spread)
        loss.aim = 1 + 0.75 * loss.temperature / max(task.eps, loss.temperature / 2)

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        features = self.network[1:-1](self.network[0](x).to(training_dtype(x.device)))
        head, bias = self.network[-1].parameters()
        logits = (head @ features.T.float()).T + bias  # its gradient keeps the batch last in memory
        goal = goal_at(logits)
        constants = (goal.matrix @ (head @ head.T) * goal.matrix).sum(2).clamp_min(1e-18).sqrt()
        return self.criterion(goal, logits, constants / self.task.std, progress)

    def finish(self, x: Tensor) -> nn.Module:
        for weight in stiefel_weights(self) * 2:
            retract(weight, torch.float32)
        return self.network
