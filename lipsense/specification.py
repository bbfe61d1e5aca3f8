"""What sensing and reasoning say to each other: linear functions C . z of the logits."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

ROUNDOFF = 2.0**-52  # twice float64's unit roundoff


class LogitBounds(ABC):
    """The logits z [batch, sensors] that a sensor can give anywhere inside the threat."""

    sensors: int
    magnitude: Tensor  # float64 [batch], at least every |z|; it sizes rounding allowances

    @abstractmethod
    def lower(self, matrix: Tensor) -> Tensor:
        """Lower bounds [batch, m] on matrix . z, for a float64 matrix [m, sensors]."""

    def box(self) -> tuple[Tensor, Tensor]:
        identity = torch.eye(self.sensors, dtype=torch.float64, device=self.magnitude.device)
        lower, negated = self.lower(torch.cat([identity, -identity])).chunk(2, 1)
        return lower, -negated


class Box(LogitBounds):
    """Each logit has an interval of its own."""

    def __init__(self, lower: Tensor, upper: Tensor) -> None:
        self.ends = lower.double(), upper.double()
        self.sensors = lower.shape[1]
        self.magnitude = torch.maximum(self.ends[0].abs(), self.ends[1].abs()).amax(1)

    def lower(self, matrix: Tensor) -> Tensor:
        least = self.ends[0] @ matrix.clamp_min(0).T + self.ends[1] @ matrix.clamp_max(0).T
        size = self.magnitude[:, None] * matrix.abs().sum(1)
        return least - size * ((self.sensors + 2) * ROUNDOFF)

    def box(self) -> tuple[Tensor, Tensor]:
        return self.ends


class Tightest(LogitBounds):
    """Logits that lie within each of several bounds."""

    def __init__(self, parts: list[LogitBounds]) -> None:
        self.parts, self.sensors = parts, parts[0].sensors
        self.magnitude = torch.stack([part.magnitude for part in parts]).amin(0)

    @classmethod
    def of(cls, parts: list[LogitBounds]) -> LogitBounds:
        return cls(parts) if len(parts) > 1 else parts[0]

    def lower(self, matrix: Tensor) -> Tensor:
        return torch.stack([part.lower(matrix) for part in self.parts]).amax(0)


@dataclass(frozen=True)
class Goal:
    """What a training batch should make large: the margins matrix . z + offset.

    A margin is the true class against one rival. Margins come in views, one for each way of
    deciding (with and without reasoning), and are scaled like the difference of two logits.
    """

    matrix: Tensor  # [batch, views * rivals, sensors]
    offset: Tensor  # [batch, views * rivals]
    truth: Tensor  # [batch, sensors]: the probability of each sensor's atom, given the class
    rivals: int

    def margins(self, logits: Tensor) -> Tensor:
        return (self.matrix * logits[:, None]).sum(2) + self.offset

    def dense_loss(self, weight: Tensor, reach: Tensor) -> Tensor:
        """What the margins can lose if the last dense layer's inputs move by up to `reach`."""
        return ((self.matrix @ weight).abs() @ reach[:, :, None])[:, :, 0]

    def l1_norms(self, weight: Tensor) -> Tensor:
        """What the margins can lose if each input of the last dense layer moves by up to 1."""
        rows = self.matrix.flatten(0, 1)
        if not rows.is_cpu:  # looking for repeats would stall a GPU
            return (self.matrix @ weight).abs().sum(2)
        # A batch repeats a few rows many times. A projection finds them faster than sorting rows.
        direction = torch.arange(1, rows.shape[1] + 1, dtype=torch.float64).square().sin()
        keys, places = (rows.detach().double() * direction).sum(1).unique(return_inverse=True)
        last = torch.zeros_like(keys, dtype=torch.long)
        last.scatter_reduce_(0, places, torch.arange(len(rows)), "amax")
        norms = (rows[last] @ weight).abs().sum(1)
        return norms.index_select(0, places).view(self.matrix.shape[:2])

    def worst(self, margins: Tensor) -> Tensor:
        """[batch, views]: the margin against the closest rival."""
        return margins.unflatten(1, (-1, self.rivals)).amin(2)

    def cross_entropy(self, margins: Tensor, cap: float = 0.0) -> Tensor:
        """The mean cross-entropy of class scores that have these margins.

        With a `cap` it is (1 - p^cap) / cap, so that hopeless samples stop pulling.
        """
        rivals = (-margins).unflatten(1, (-1, self.rivals)).logsumexp(2)
        losses = torch.nn.functional.softplus(rivals)
        return (-(-cap * losses).expm1() / cap if cap else losses).mean()
