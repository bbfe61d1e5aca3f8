"""`sortnet`: distance layers that weight their largest terms (Zhang et al., 2022)."""

from torch import Tensor, nn

from lipsense.backends.base import GoalAt, Task
from lipsense.backends.linf_dist import DistanceBackend, LinfDist, set_power
from lipsense.layers import Affine, LinfDistance, SortNetLayer
from lipsense.network import propagate

_KEEP = 0.85
_HEAD_WIDTH = 256
_HEAD_SCALE = 0.02  # the head's weights share the distance layers' large learning rate


class _Subsampled(DistanceBackend):
    """Every layer but the first trains on random subsets of its inputs."""

    def layer(self, depth: int, inputs: int, outputs: int) -> LinfDistance:
        return SortNetLayer(inputs, outputs, _KEEP) if depth else LinfDistance(inputs, outputs)


class SortNet(_Subsampled, LinfDist):
    """Trains as `linf-dist` does."""


class SortNetWithHead(_Subsampled):
    """`sortnet-head`: a two-layer perceptron reads the features, and trains on interval bounds."""

    def __init__(self, task: Task) -> None:
        super().__init__(task, None)
        self.depth = len(self.network)
        hidden = nn.Linear(self.width, _HEAD_WIDTH)
        last = nn.Linear(_HEAD_WIDTH, task.sensors)
        nn.init.normal_(hidden.weight, 0, 0.3)
        self.network.extend([Affine(_HEAD_SCALE), hidden, nn.Tanh(), Affine(5 * _HEAD_SCALE), last])

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        set_power(self.network, progress, self.last_p)
        head, last = self.network[self.depth : -1], self.network[-1]
        features = self.network[: self.depth](x)
        goal = goal_at(self.network[self.depth :](features))
        reach = 1.1 * self.gain * self.task.eps / self.task.std * min(2 * progress, 1)
        lower, upper = propagate(head, features - reach, features + reach)
        centre, spread = ((lower + upper) / 2).float(), ((upper - lower) / 2).float()
        loss = goal.dense_loss(last.get_parameter("weight"), spread)
        return goal.cross_entropy(goal.margins(last(centre)) - loss)
