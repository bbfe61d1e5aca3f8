"""`cnn-ibp`, `cnn-crown-ibp` and `cnn-cap`: a CNN trained on the bound that will certify it."""

from collections.abc import Sequence

from torch import Tensor, nn

from lipsense.backends import fronts, linear_bounds
from lipsense.backends.base import GoalAt, Task
from lipsense.backends.sparse_relu import LARGE, Convolutions, SparseRelu, sparse_recipe
from lipsense.bounds.lirpa.compat import auto_lirpa
from lipsense.layers import Affine
from lipsense.specification import Goal

Shape = tuple[Convolutions, int]  # and the dense layer's width
_NARROW: Shape = [(16, 4, 2, False), (32, 4, 2, False)], 128
_MEDIUM: Shape = [(32, 4, 2, False), (64, 4, 2, False)], 256
_COARSE: Shape = [(64, 8, 4, False)], 256
_DENSE: Shape = [], 512  # a box keeps an l2 ball's shape only through the first layer
_RATES = {"quick": 0.1, "standard": 0.08, "paper": 0.06}
_RAMP = 0.2  # the share of training that the budget takes to reach its end
_CAP = 0.5  # a hopeless sample costs at most the inverse of this


def _is_large(task: Task) -> bool:
    """Whether the budget is one at which intervals train as well as tighter bounds."""
    return task.norm == "linf" and not fronts.has_small_budget(task)


def _convolutions(task: Task, usual: Shape) -> Shape:
    """For photographs, and in l2, one convolution of large filters does best in equal time."""
    return _COARSE if task.norm == "l2" or fronts.is_photograph(task) else usual


class _BoundTrained(SparseRelu):
    """Minimises a capped cross-entropy of the margins' lower bounds, while the budget ramps up."""

    samples: tuple[int, int, int]  # quick, standard, paper

    def __init__(self, task: Task, shape: Shape, certifier: str) -> None:
        auto_lirpa()  # its certifier needs it, so say at once if it is missing
        samples = self.samples[list(_RATES).index(task.preset)]
        front = nn.Sequential(Affine.normalise(task.mean, task.std))
        convolutions, width = (LARGE, 512) if task.preset == "paper" else shape
        recipe = sparse_recipe(samples, _RATES[task.preset])
        super().__init__(task, front, convolutions, width, certifier, recipe)
        is_photograph = fronts.is_photograph(task)
        self.budget = task.eps * (1.1 if task.norm == "linf" and not is_photograph else 1)
        self.rivals = 1 if is_photograph and not _is_large(task) else 2

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        eps, is_ball = self.budget * min(progress / _RAMP, 1) ** 1.5, self.task.norm == "l2"
        centre, radius = self.box(x, 0 if is_ball else eps)
        if is_ball:
            radius = radius.new_full((), eps / self.task.std)
        goal, lower = self.lower_margins(centre, radius, goal_at, progress)
        return goal.cross_entropy(lower, _CAP * min(2 * progress, 1) + 1e-3)

    def lower_margins(
        self, centre: Tensor, radius: Tensor, goal_at: GoalAt, progress: float
    ) -> tuple[Goal, Tensor]:
        """The goal, and its margins' bounds over a box. A radius without axes is a ball's."""
        return self.interval_margins(centre, radius, goal_at)

    def linear_fall(
        self, relaxed: Sequence[linear_bounds.Relaxed], goal: Goal, margins: Tensor, radius: Tensor
    ) -> Tensor:
        """How far each margin can fall. A backward pass is dear, so only the closest rivals get
        one, and the other margins take the mean of those."""
        closest = margins[:, : goal.rivals].topk(min(self.rivals, goal.rivals), largest=False)[1]
        rows = goal.matrix.take_along_dim(closest[..., None], 1) @ self.head_weight
        fall = linear_bounds.greatest_fall(relaxed, rows, radius)
        return fall.mean(1, keepdim=True).expand_as(margins).scatter(1, closest, fall)


class Ibp(_BoundTrained):
    """Interval bound propagation (Gowal et al., 2018)."""

    samples = 300_000, 2_000_000, 12_000_000

    def __init__(self, task: Task) -> None:
        shape = _DENSE if task.norm == "l2" else _convolutions(task, _MEDIUM)
        super().__init__(task, shape, "ibp")


class CrownIbp(_BoundTrained):
    """CROWN's backward pass over interval bounds (Zhang et al., 2020).

    Under a large l-infinity budget that bound gives way to IBP's as the budget grows.
    """

    samples = 200_000, 1_000_000, 12_000_000

    def __init__(self, task: Task) -> None:
        self.gives_way = _is_large(task)
        shape = _convolutions(task, _MEDIUM if self.gives_way else _NARROW)
        super().__init__(task, shape, "ibp+crown-ibp")

    def lower_margins(
        self, centre: Tensor, radius: Tensor, goal_at: GoalAt, progress: float
    ) -> tuple[Goal, Tensor]:
        if (share := 1 - self.gives_way * progress / _RAMP) <= 0:
            return self.interval_margins(centre, radius, goal_at)
        relaxed, features, reach = linear_bounds.crown_ibp(self.stage_list, centre, radius)
        goal = goal_at(logits := self.logits(features))
        fall = self.linear_fall(relaxed, goal, margins := goal.margins(logits), radius)
        if share < 1:
            fall = goal.dense_loss(self.head_weight, reach.float()).lerp(fall, share)
        return goal, margins - fall


class Cap(_BoundTrained):
    """The convex adversarial polytope (Wong and Kolter, 2018), with random projections.

    In l-infinity, intervals bound the hidden neurons for the first half of training. Under a large
    budget they do so throughout, since the projections' noise costs more than they gain.
    """

    samples = 100_000, 600_000, 3_600_000

    def __init__(self, task: Task) -> None:
        super().__init__(task, _convolutions(task, _NARROW), "cap")
        self.budget = task.eps
        self.projections = 0 if _is_large(task) else 3
        self.projects_from = 0 if task.norm == "l2" else 0.5

    def lower_margins(
        self, centre: Tensor, radius: Tensor, goal_at: GoalAt, progress: float
    ) -> tuple[Goal, Tensor]:
        projections = self.projections if progress >= self.projects_from else 0
        relaxed, features = linear_bounds.polytope(self.stage_list, centre, radius, projections)
        goal = goal_at(logits := self.logits(features))
        margins = goal.margins(logits)
        return goal, margins - self.linear_fall(relaxed, goal, margins, radius)
