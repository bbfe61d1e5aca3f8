"""What a sensing backend is told, and what it provides."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from lipsense.specification import Goal
from lipsense.threat import Domain

GoalAt = Callable[[Tensor], Goal]  # logits -> the margins to raise, linearised at those logits


@dataclass(frozen=True)
class Task:
    """The sensors to build. `mean` and `std` describe the raw training inputs as a whole.

    `exclusive` says that the sensors are the classes, with no rule but that exactly one is true.
    """

    input_shape: tuple[int, ...]
    sensors: int
    norm: str
    eps: float
    preset: str
    domain: Domain
    mean: float
    std: float
    exclusive: bool = False


@dataclass(frozen=True)
class Recipe:
    """AdamW with a cosine decay, until `samples` training samples have been seen."""

    samples: int = 300_000
    batch_size: int = 128
    learning_rate: float = 2e-3
    clip: float | None = None  # the largest gradient norm
    weight_decay: float = 0.0
    warm_up: float = 0.0  # the share of training over which the rate climbs
    linear_tail: float | None = None  # if set, the rate holds, then falls over this last share
    vector_share: float | None = None  # if set, biases and gains take this share, and no decay
    muon_rate: float = 0.04  # the weights of Stiefel layers train by `StiefelMuon`, at this rate
    distortion: float = 0.0  # the strength of `distort`, on colour images that may be shifted

    def rate_at(self, progress: float) -> float:
        climb = min(0.05 + progress / self.warm_up, 1) if self.warm_up else 1
        if self.linear_tail:
            return self.learning_rate * climb * min((1 - progress) / self.linear_tail, 1)
        return self.learning_rate * climb * (1 + math.cos(math.pi * progress)) / 2


class Backend(nn.Module):
    """A network from raw inputs to sensor logits, with its own way of training."""

    def __init__(
        self, task: Task, network: nn.Sequential, certifier: str, recipe: Recipe | None = None
    ) -> None:
        super().__init__()
        self.task, self.network, self.certifier = task, network, certifier
        self.recipe = recipe or Recipe()

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        """The loss on one batch. `progress` runs from 0 to 1 over the training."""
        logits = self.network(x)
        goal = goal_at(logits)
        return goal.cross_entropy(goal.margins(logits))

    def finish(self, x: Tensor) -> nn.Module:
        """The trained network. x is a sample of training inputs, for final statistics."""
        return self.network
