"""Experts that convolve along a signal's symbols, with I and Q as two channels."""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from lipsense import layers
from lipsense.backends.base import Backend, GoalAt, Task
from lipsense.backends.orthogonal import OrthogonalNet
from rome_bridge.models.orthogonal import enclosing_l2

_CHANNELS = {"quick": 16, "standard": 32, "paper": 64}


def is_sequence(shape: tuple[int, ...]) -> bool:
    """Whether a sample is [1, T, 2], the shape in which I/Q arrays are sent."""
    return len(shape) == 3 and shape[::2] == (1, 2)


class OnIqRows(Backend):
    """The backend that `create` builds for [2, T] samples, behind layers that unpair a signal.

    The signal itself keeps I and Q adjacent, as channels and threats need.
    """

    def __init__(self, create: Callable[[Task], Backend], task: Task) -> None:
        symbols = math.prod(task.input_shape) // 2
        inner = create(replace(task, input_shape=(2, symbols)))
        rows = nn.Flatten(), nn.Unflatten(1, (symbols, 2)), layers.Permute((0, 2, 1))
        outer = replace(inner.task, input_shape=task.input_shape)
        super().__init__(outer, nn.Sequential(*rows), inner.certifier, inner.recipe)
        self.inner = inner

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        return self.inner.loss(self.network(x), goal_at, progress)

    def finish(self, x: Tensor) -> nn.Module:
        return nn.Sequential(*self.network, self.inner.finish(self.network(x)))


class Conv1dNet(OrthogonalNet):
    """`conv1d`: orthogonal 1-D convolutions and a mean over time, which suits classes that do not
    depend on where a symbol stands. It trains on the l2 ball around either threat."""

    def __init__(self, task: Task) -> None:
        symbols, width = task.input_shape[1], _CHANNELS[task.preset]
        super().__init__(enclosing_l2(task))
        wide, places = 2 * width, (symbols + 1) // 2

        def mix(inputs: int, outputs: int, size: int = 1) -> list[nn.Module]:
            return [layers.StiefelConv1d(inputs, outputs, size), layers.HalfAbs(outputs)]

        self.network = nn.Sequential(
            layers.Affine.normalise(task.mean, task.std),
            *[layers.Pad([0, 1])] * (symbols % 2),
            *mix(2, width),
            *mix(width, width),
            *mix(width, wide, 2),
            layers.RollChannels(),
            *mix(wide, wide),
            nn.AvgPool1d(places),
            layers.Affine(math.sqrt(places), 0.0),  # which gives the mean a constant of 1
            nn.Flatten(),
            layers.StiefelLinear(wide, wide),
            layers.HalfAbs(wide),
            nn.Linear(wide, task.sensors),
        )
