"""Lower bounds on the log odds F_A(z) - F_B(z) of two sets of worlds, over a box of logits.

F is a log partition function or, if `max_product`, the best score. Bounds on marginals and on
class margins both reduce to this.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lipsense.errors import InputError
from lipsense.reasoning.circuit import Array, Circuit, over_samples, settled

METHODS = ("exact", "lagrangian")
MAX_BRANCHES = 1 << 15


@dataclass(frozen=True)
class Method:
    """How to bound a log-odds. A Lagrangian bound may take `branches` branch-and-bound steps."""

    name: str
    branches: int = 0

    def __post_init__(self) -> None:
        if self.name not in METHODS:
            raise InputError(f"the bound's method must be 'exact' or 'lagrangian': {self.name!r}")
        if self.branches not in range(MAX_BRANCHES + 1):
            raise InputError(f"branches must be from 0 to {MAX_BRANCHES}, got {self.branches}")

    def __str__(self) -> str:
        branched = self.branches and self.name != "exact"
        return f"{self.name}, {self.branches} branches" if branched else self.name


@dataclass(frozen=True)
class Odds:
    """The log-odds of the worlds that use only the inputs in `a`, against those for `b`.

    `a`, `b` and `sensed` are Boolean masks over the circuit's inputs; `sensed` marks those that
    depend on a sensor. `span` bounds the size of the rules' score, for rounding allowances.
    """

    circuit: Circuit
    owner: Array
    span: float
    max_product: bool
    a: Array
    b: Array
    sensed: Array

    @cached_property
    def _direction(self) -> Array:
        """The sign of dF_A/dz - dF_B/dz wherever the hard rules alone decide it."""
        ours, theirs = (settled(self.circuit, self.owner, worlds) for worlds in (self.a, self.b))
        return np.where(ours != 0, ours, -theirs)

    @cached_property
    def _free(self) -> Array:
        return np.flatnonzero((self._direction == 0) & self.sensed)

    @property
    def exact_cost(self) -> int:
        return 2 ** (len(self._free) + 1) * len(self.circuit.score)

    def lower_bound(self, lower: Array, upper: Array, method: Method) -> Array:
        """[batch], from a box [batch, inputs], less an allowance for this call's rounding."""
        rows, free, out = len(self.circuit.score), self._free, np.empty(len(lower))
        size = np.maximum(-lower, upper).sum(1) + self.span
        slack = size * ((rows + len(self.owner) + 16) * 2.0**-50)
        widths = (upper - lower) * (self._direction == 0)
        box = np.where(self._direction < 0, upper, lower), upper
        ends = [np.ascontiguousarray(end) for end in box]
        fixed = self.circuit, self.max_product, *np.where([self.a, self.b], 0, -np.inf), free
        if method.name == "exact" or not len(free):
            over_samples("odds_kernels:corners", self.exact_cost, fixed, *ends, out)
        else:
            branches = min(int(method.branches), 2 ** len(free) - 1)
            work = 40 * rows * (1 + 2 * branches)
            over_samples("odds_kernels:lagrangian", work, (*fixed, branches), *ends, out)
            slack *= 1 + widths.sum(1)  # the tangent's slope is rounded too
        return out - slack - widths[:, ~self.sensed].sum(1)  # no input moves the odds faster than 1
