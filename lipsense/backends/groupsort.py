"""`groupsort`: norm-bounded linear layers with sorting activations (Anil et al., 2019)."""

import itertools
import math

import torch
from torch import Tensor, nn

from lipsense import layers
from lipsense.backends import fronts
from lipsense.backends.base import Backend, GoalAt, Recipe, Task
from lipsense.specification import Goal

# preset: convolution channels (l2 and colour images only), dense widths, training samples
_PRESETS = {
    "quick": (16, [256] * 3, 500_000),
    "standard": (32, [384] * 4, 3_000_000),
    "paper": (128, [2048] * 6, 30_000_000),
}
# norm: learning rate, batch size, the margin aimed for and the softmax temperature in units of eps
_TUNING = {"linf": (0.04, 256, 1.5, 0.3), "l2": (0.02, 512, 1.1, 0.12)}


def _convolutions(inputs: int, channels: int) -> list[nn.Module]:
    """Mixes neighbouring pixels, and quarters the height and the width."""
    return [
        layers.OrthogonalConv2d(inputs, channels, 2),
        layers.MaxMin(),
        layers.AOLConv2d(channels, channels),
        layers.MaxMin(),
        layers.OrthogonalConv2d(channels, 2 * channels, 2),
        layers.MaxMin(),
    ]


class RadiusLoss:
    """The cross-entropy of each rival's certified radius: its margin over its constant."""

    def __init__(self, task: Task, cap: float = 0.0) -> None:
        self.cap = cap
        *_, self.aim, temperature = _TUNING[task.norm]
        spread = task.std * (math.sqrt(math.prod(task.input_shape)) if task.norm == "l2" else 1)
        self.eps, self.temperature = task.eps, max(temperature * task.eps, spread / 200)

    def __call__(self, goal: Goal, logits: Tensor, constants: Tensor, progress: float) -> Tensor:
        radii = goal.margins(logits) / (constants + 1e-9)
        # A rival that is already close is charged less, so hopeless samples do not rule the loss.
        charge = radii.detach().clamp(0, self.eps) * (self.aim * min(progress / 0.3, 1))
        return goal.cross_entropy((radii - charge) / self.temperature, self.cap)


class GroupSortNet(Backend):
    """Orthogonal layers in l2, rows of unit l1 norm in l-infinity, and a free last layer.

    In l-infinity it reads a photograph through learned filters. It trains on each rival's
    certified radius, the margin over the tight pairwise constant.
    """

    def __init__(self, task: Task) -> None:
        channels, widths, samples = _PRESETS[task.preset]
        rate, batch_size, *_ = _TUNING[task.norm]
        shape, is_l2 = task.input_shape, task.norm == "l2"
        network, self.gain = nn.Sequential(layers.Affine.normalise(task.mean, task.std)), 1.0
        if filtered := not is_l2 and fronts.is_photograph(task):
            front = fronts.filters(task)
            network, self.gain = nn.Sequential(*front.layers), front.gain
        if is_l2 and len(shape) == 3 and shape[0] > 1 and min(shape[1:]) >= 16:
            network.extend(_convolutions(shape[0], channels))
        features = network.append(nn.Flatten()).eval()(torch.zeros(1, *shape)).shape[1]
        dense = layers.OrthogonalLinear if is_l2 else layers.RowL1Linear
        for inputs, outputs in itertools.pairwise([features, *widths]):
            centring = [layers.BatchCentering(outputs)] * filtered
            network.extend([dense(inputs, outputs), *centring, layers.GroupSort(2 if is_l2 else 4)])
        network.append(nn.Linear(widths[-1], task.sensors))
        super().__init__(task, network.train(), "radius", Recipe(samples, batch_size, rate))
        self.criterion = RadiusLoss(task)
        if filtered:  # photographs are never all told apart, which suits a softer loss
            self.criterion.temperature = max(self.criterion.temperature, task.eps)

    def _constants(self, goal: Goal) -> Tensor:
        """The dual norm of each margin's row of the last layer."""
        head, matrix = self.network[-1].get_parameter("weight"), goal.matrix
        if self.task.norm == "linf":
            return goal.l1_norms(head)
        if len(head) < head.shape[1]:
            return (matrix @ (head @ head.T) * matrix).sum(2).clamp_min(1e-18).sqrt()
        return (matrix @ head).norm(dim=2)

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        logits = self.network(x)
        goal = goal_at(logits)
        constants = self._constants(goal) * self.gain / self.task.std
        return self.criterion(goal, logits, constants, progress)
