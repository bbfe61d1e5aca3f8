"""Experts that are trained for auto_LiRPA's bounds: one dense ReLU layer.

A dense first layer maps a norm ball to its exact intervals. With one hidden layer, IBP's and
CROWN's bounds have closed forms, so training needs no auto_LiRPA.
"""

import math

import torch
from torch import Tensor, nn

from lipsense.backends.base import Backend, GoalAt, Recipe, Task
from lipsense.backends.groupsort import RadiusLoss
from lipsense.specification import Goal

_WIDENING = {"quick": 1, "standard": 2, "paper": 8}
_RAMP = 0.3  # the share of training that the budget takes to reach its end
_CAP = 0.5  # a hopeless sample costs at most the inverse of this


class DenseIbp(Backend):
    """`dense-ibp`: a capped cross-entropy of IBP's bounds on the margins, as the budget grows."""

    method, width = "ibp", 256
    clean_weight = 0.2  # of the plain cross-entropy; without it a large budget drops whole classes

    def __init__(self, task: Task) -> None:
        width = self.width * _WIDENING[task.preset]
        first, last = nn.Linear(math.prod(task.input_shape), width), nn.Linear(width, task.sensors)
        network = nn.Sequential(nn.Flatten(), first, nn.ReLU(), last)
        recipe = Recipe(learning_rate=0.01, weight_decay=0.1, warm_up=0.05)
        super().__init__(task, network, self.method, recipe)

    def dual_norm(self, rows: Tensor) -> Tensor:
        """How far each row's product with the input can move under a budget of 1."""
        return torch.linalg.vector_norm(rows, 2 if self.task.norm == "l2" else 1, -1)

    def hidden_bound(self, weights: Tensor, centre: Tensor, reach: Tensor, eps: float) -> Tensor:
        """Lower bounds [batch, m] on weights . relu(z), where z is within `reach` of `centre`."""
        low, high = (centre - reach).relu(), (centre + reach).relu()
        return (weights * (high + low)[:, None] - weights.abs() * (high - low)[:, None]).sum(2) / 2

    def margins(self, x: Tensor, goal_at: GoalAt, eps: float) -> tuple[Goal, Tensor, Tensor]:
        """The batch's goal, its logits, and lower bounds on its margins within the budget."""
        flatten, first, relu, last = self.network
        centre, reach = first(flatten(x)), eps * self.dual_norm(first.get_parameter("weight"))
        goal = goal_at(logits := last(relu(centre)))
        weight, bias = last.parameters()
        hidden = self.hidden_bound(goal.matrix @ weight, centre, reach, eps)
        return goal, logits, hidden + goal.matrix @ bias + goal.offset

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        goal, logits, lower = self.margins(x, goal_at, self.task.eps * min(progress / _RAMP, 1))
        certified = goal.cross_entropy(lower, _CAP * min(2 * progress, 1) + 1e-3)
        return certified + self.clean_weight * goal.cross_entropy(goal.margins(logits))


class DenseCrown(DenseIbp):
    """`dense-crown`: a narrower network on CROWN's bounds, which here equal CROWN-IBP's.

    It has the Lipschitz experts' loss. The slope at which a margin's bound falls with the budget
    stands for the margin's Lipschitz constant. IBP does worse on that loss.
    """

    method, width = "crown", 64

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.criterion = RadiusLoss(task, cap=0.3)
        self.criterion.temperature /= 2

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        eps = self.task.eps * min(0.1 + progress / _RAMP, 1)
        goal, logits, lower = self.margins(x, goal_at, eps)
        slopes = (goal.margins(logits) - lower).clamp_min(1e-6) / eps
        return self.criterion(goal, logits, slopes, progress)

    def hidden_bound(self, weights: Tensor, centre: Tensor, reach: Tensor, eps: float) -> Tensor:
        low, high = (centre - reach).clamp_max(0), (centre + reach).relu()
        chord, under = high / (high - low + 1e-12), (centre > 0).to(centre.dtype)
        rising, falling = weights.relu(), weights.clamp_max(0) * chord[:, None]
        slopes = rising * under[:, None] + falling
        value = (slopes * centre[:, None] - falling * low[:, None]).sum(2)
        return value - eps * self.dual_norm(slopes @ self.network[1].get_parameter("weight"))


RELU_EXPERTS = {"dense-ibp": DenseIbp, "dense-crown": DenseCrown}
