"""Lower bounds on the log odds F_A(z) - F_B(z) of two sets of worlds, over a box of logits.

F is a log partition function. Bounds on marginals and on class margins both reduce to this.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.reasoning.tree import CHUNK_CELLS, JunctionTree

METHODS = ("exact", "lagrangian")
MAX_EXACT_COST = 1 << 28  # table rows visited for one sample and one pair of sets
LAGRANGIAN_STEPS = 50


def check_method(method: str) -> None:
    if method not in METHODS:
        raise InputError(f"the bound's method must be 'exact' or 'lagrangian', got {method!r}")


@dataclass(frozen=True)
class Odds:
    """Worlds A against worlds B. Only the atoms in `sensed`, a Boolean mask, carry logits."""

    a: JunctionTree
    b: JunctionTree
    sensed: Tensor

    @cached_property
    def _direction(self) -> Tensor:
        """The sign of dF_A/dz - dF_B/dz wherever the hard rules alone decide it."""
        return torch.where(self.a.settled != 0, self.a.settled, -self.b.settled)

    @cached_property
    def _free(self) -> Tensor:
        return ((self._direction == 0) & self.sensed).nonzero()[:, 0]

    @property
    def exact_cost(self) -> int:
        return 2 ** len(self._free) * (self.a.rows + self.b.rows)

    def lower_bound(self, lower: Tensor, upper: Tensor, method: str) -> Tensor:
        """[batch], from a float64 box [batch, atoms]."""
        direction = self._direction.to(lower.device)
        lower, upper = upper.where(direction < 0, lower), lower.where(direction > 0, upper)
        return (self._exact if method == "exact" else self._lagrangian)(lower, upper)

    def _exact(self, lower: Tensor, upper: Tensor) -> Tensor:
        """The odds are monotone in each logit, so their least value is at a corner."""
        if self.exact_cost > MAX_EXACT_COST:
            raise InputError(
                f"exact bounds would visit 2^{len(self._free)} corners a sample, "
                "which is past the limit; use the method 'lagrangian'"
            )
        best = lower.new_full(lower.shape[:1], torch.inf)
        corners, step = 2 ** len(self._free), max(1, CHUNK_CELLS // max(1, lower.numel()))
        for start in range(0, corners, step):
            numbers = torch.arange(start, min(start + step, corners))
            high = torch.zeros(len(numbers), 1, lower.shape[1], dtype=torch.bool)
            high[:, 0, self._free] = (numbers[:, None] >> torch.arange(len(self._free))) % 2 == 1
            z = upper.where(high.to(lower.device), lower).flatten(0, 1)
            odds = self.a.log_partition(z) - self.b.log_partition(z)
            best = best.minimum(odds.view(len(numbers), len(lower)).amin(0))
        return best

    def _lagrangian(self, lower: Tensor, upper: Tensor) -> Tensor:
        """min (F_A - m.z) - max (F_B - m.z), with one multiplier m = grad F_A(t) for both terms.

        The tangent plane at t gives the minimum of the convex first term. Moving the maximum
        inside the sum over worlds bounds the second by F_B(upper - m * width) - m.lower. Every t
        gives a sound bound, and the best satisfies t = lower + width * grad F_B(upper - m * width).
        """
        width = upper - lower

        def attempt(t: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            value, multiplier = self.a.marginals(t)
            rival, pull = self.b.marginals(upper[rows] - multiplier * width[rows])
            bound = value + (multiplier * (lower[rows] - t)).sum(1) - rival
            return bound, lower[rows] + pull * width[rows]

        rows = torch.arange(len(lower), device=lower.device)
        t, rate = lower + width / 2, lower.new_ones(len(lower), 1)
        best, target = attempt(t, rows)
        for _ in range(LAGRANGIAN_STEPS):
            step = rate[rows] * (target[rows] - t[rows])
            moving = step.abs().amax(1) > 1e-5
            rows, trial = rows[moving], (t[rows] + step)[moving]
            if not len(rows):
                break
            bound, pulled = attempt(trial, rows)
            better = bound > best[rows]
            won = rows[better]
            best[won], t[won], target[won] = bound[better], trial[better], pulled[better]
            rate[rows[~better]] /= 2
        return best
