"""`interval-net`: a ReLU network with sparse weights, trained on its own interval bounds."""

import math

from torch import Tensor, nn

from lipsense.backends.base import GoalAt, Task
from lipsense.backends.sparse_relu import LARGE, Convolutions, SparseRelu, sparse_recipe
from lipsense.layers import Affine

_GREY: Convolutions = [(32, 4, 2, False), (64, 4, 2, False)]
_COLOUR: Convolutions = [(32, 4, 2, False), (128, 4, 2, True)]
# preset: the convolutions for grey and for colour images, the dense width, training samples
_PRESETS = {
    "quick": (_GREY, _COLOUR, 256, 300_000),
    "standard": (_GREY, _COLOUR, 384, 2_000_000),
    "paper": (LARGE, LARGE, 512, 12_000_000),
}
_RAMP = 0.2  # the share of training that the budget takes to reach its end
_CAP = 0.5  # a hopeless sample costs at most the inverse of this
_TWO_TONED = 0.75  # of the variance that black and white images of the same mean would have
_GATE = 0.3  # of the domain's width


def _front(task: Task) -> tuple[nn.Sequential, float]:
    """The fixed first layers, and the budget to train on.

    Where nearly every value lies at an end of the domain, clipping both ends puts those values out
    of the attacker's reach. A small budget then gains from training on a little more.
    """
    low, high = task.domain or (-math.inf, math.inf)
    if task.std**2 < _TWO_TONED * (task.mean - low) * (high - task.mean):
        return nn.Sequential(Affine.normalise(task.mean, task.std)), task.eps
    share = task.eps / (high - low)
    depth = min(max(share, _GATE), 0.45) * (high - low)
    kept = 1 - 2 * depth / (high - low)
    normalise = Affine.normalise(low + depth + (task.mean - low) * kept, task.std * kept)
    budget = task.eps * (1 + max(_GATE - share, 0))
    return nn.Sequential(nn.Hardtanh(low + depth, high - depth), normalise), budget


class IntervalNet(SparseRelu):
    """Minimises a capped cross-entropy of the margins' lower bounds, while the budget ramps up.

    Only boxes pass through it, so a step costs two ordinary ones.
    """

    def __init__(self, task: Task) -> None:
        grey, colour, width, samples = _PRESETS[task.preset]
        front, self.budget = _front(task)
        convolutions = colour if task.input_shape[0] == 3 else grey
        super().__init__(task, front, convolutions, width, "interval", sparse_recipe(samples))

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        eps = self.budget * min(progress / _RAMP, 1) ** 1.5
        goal, lower = self.interval_margins(*self.box(x, eps), goal_at)
        return goal.cross_entropy(lower, _CAP * min(2 * progress, 1) + 1e-3)
