"""The `radius` certifier: margins against the network's Lipschitz constant."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lipsense.bounds.base import Certifier
from lipsense.bounds.drift import Drift
from lipsense.bounds.scaling import count_scalings, stretched_unit
from lipsense.network.frozen import gains_along
from lipsense.specification import ROUNDOFF, LogitBounds


@dataclass
class _Ball(LogitBounds):
    """Logits whose change is within `change` in both norms, before and after a last dense layer."""

    logits: Tensor
    change: tuple[Tensor, Tensor]
    head: Tensor | None
    head_gain: float
    error: Tensor  # [batch]: how far rounding can move any logit, at two inputs together

    def __post_init__(self) -> None:
        self.sensors = self.logits.shape[1]
        self.magnitude = self.logits.abs().amax(1) + self.change[0] * self.head_gain + self.error

    def lower(self, matrix: Tensor) -> Tensor:
        rows = matrix if self.head is None else matrix @ self.head  # the tight pairwise bound
        linf, l2 = (size[:, None] for size in self.change)
        top = rows.abs().amax(1).clamp_min(1e-300)  # squares of tiny rows would underflow
        loss = torch.minimum(linf * rows.abs().sum(1), l2 * top * (rows / top[:, None]).norm(dim=1))
        slack = self.error + self.magnitude * (2 * (self.sensors + rows.shape[1] + 4) * ROUNDOFF)
        return self.logits @ matrix.T - loss - slack[:, None] * matrix.abs().sum(1)


class Radius(Certifier):
    """Carries a change's l-infinity and l2 norms through the layers, so any mix of them works."""

    affine, batch_size = True, 10_000

    def set_up(self, example: Tensor) -> None:
        network, units = self.network, self.threat.units
        gains, last = gains_along(network, example), network[-1] if len(network) else None
        self.head = last.weight.detach().double() if isinstance(last, nn.Linear) else None
        self.head_gain = 1.0 if self.head is None else gains.pop().linf
        if units is None and self.precision.dtype:
            units = torch.ones_like(example[0], dtype=torch.float64)
        first = 0 if units is None else count_scalings(network)
        factor = 1.0 if units is None else stretched_unit(network[:first], units)
        spread = (
            math.sqrt(example[0].numel()) * (1 + ROUNDOFF) if self.threat.norm == "linf" else 1.0
        )
        unit = example.new_tensor(factor, dtype=torch.float64)
        self.slopes = unit, unit * spread
        for gain in gains[first:]:
            self.slopes = gain.stretch(*self.slopes)
        sizes = self.largest_unit, factor, spread
        self.drift = Drift(network, example, self.precision, first, *sizes)

    def prepare(self, x: Tensor, logits: Tensor) -> Tensor:
        return torch.cat([logits, self.drift.prepare(x)], 1)

    def bounds(self, prepared: Tensor, eps: Tensor) -> LogitBounds:
        change = eps * self.slopes[0], eps * self.slopes[1]
        error = self.drift.error(prepared[:, -4:], eps)
        return _Ball(prepared[:, :-4], change, self.head, self.head_gain, error)
