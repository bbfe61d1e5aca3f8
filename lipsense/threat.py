"""The set of inputs that an attacker may choose from."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.schema import Schema

NORMS = {"linf": math.inf, "l2": 2.0}
MAX_BUDGET = 1e100
Domain = tuple[float, float] | None
GivenUnits = Sequence[float] | Tensor | str | None  # None for the model's own, "raw" for none


def check_budget(eps: float) -> float:
    if not 0 <= eps <= MAX_BUDGET:
        raise InputError(f"eps must be at most {MAX_BUDGET:g} and not negative, got {eps}")
    return float(eps)


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value a sample so that it broadcasts over `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def clip(x: Tensor, domain: Domain) -> Tensor:
    return x if domain is None else x.clamp(*domain)


def checked_units(units: Sequence[float] | Tensor, x: Tensor, moving: bool = True) -> Tensor:
    """Float64, and shaped like one sample of x. If `moving`, they must let something move."""
    found = torch.as_tensor(units, dtype=torch.float64, device=x.device).detach()
    if found.ndim != x.ndim - 1 or any(
        size not in (1, full) for size, full in zip(found.shape, x.shape[1:], strict=True)
    ):
        raise InputError(f"units of shape {list(found.shape)} do not fit {list(x.shape[1:])}")
    if not bool(((found >= 0) & found.isfinite()).all() & (found.any() | (not moving))):
        raise InputError("units must be finite and not negative, and at least one positive")
    return found.expand(x.shape[1:]).clone()


@dataclass(frozen=True, eq=False)
class Threat:
    """What may change: an input, by up to a budget eps in `norm`, without leaving `domain`.

    With `units`, shaped like one sample, the norm is that of change / units, and a unit of 0 allows
    no change. Any `faults` sensors may also give arbitrary logits. With a table's `schema`, the
    budget is counted from each row that the input stands for. The budget is an argument of each
    method, since a radius search tries one for each sample.
    """

    norm: str
    domain: Domain = None
    units: Tensor | None = None
    faults: int = 0
    schema: Schema | None = None

    def __post_init__(self) -> None:
        if self.norm not in NORMS:
            raise InputError(f"norm must be 'linf' or 'l2', got {self.norm!r}")
        if not 0 <= self.faults < 1 << 31 or self.faults % 1:
            raise InputError(f"faults must be a number of sensors, got {self.faults}")

    @property
    def is_box(self) -> bool:
        """Whether each entry moves on its own, and as far as any other."""
        return self.norm == "linf" and self.units is None

    def box(self, x: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
        """A float64 box around every input within eps[b] of x[b], in either norm.

        Rounding is monotone, so the rounded ends still enclose every float64 inside the exact ones.
        """
        centre, reach, domain, units = x.double(), per_sample(eps, x), self.domain, self.units
        if units is not None:
            reach = (reach * units).nextafter(units * torch.inf).where(units > 0, 0)
        if domain is not None:  # an end such as 0.1 admits its float32 neighbour too
            low, high = torch.tensor(domain, dtype=torch.float32, device="cpu").tolist()
            domain = min(low, domain[0]), max(high, domain[1])
        lower, upper = centre - reach, centre + reach
        return (lower, upper) if domain is None else (lower.clamp_(*domain), upper.clamp_(*domain))

    def enclosing(self, lower: Tensor, upper: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
        """The centres of float64 boxes [batch, features], and budgets around them that reach every
        input within eps of the box. A budget is infinite if the box spans a fixed feature."""
        centre = lower + (upper - lower) / 2
        half = torch.maximum(upper - centre, centre - lower)
        steps = half if self.units is None else (half / self.units).where(half > 0, 0)
        steps = steps.clamp_min(1e-150).where(half > 0, 0)  # their squares must not underflow
        extra = torch.linalg.vector_norm(steps, NORMS[self.norm], 1)
        return centre, ((eps + extra) * (1 + 2.0**-26)).where(extra != 0, eps)

    def lengths(self, delta: Tensor) -> Tensor:
        """For each entry, the length that the budget limits. It broadcasts over `delta`."""
        if self.units is not None:
            delta = (delta / self.units).where(self.units > 0, 0).to(delta.dtype)
        if self.norm == "linf":
            return delta.abs()
        return per_sample(delta.flatten(1).norm(dim=1), delta)

    def steepest(self, direction: Tensor) -> Tensor:
        """The step of length 1 that goes furthest along `direction`."""
        if self.units is not None:
            step = Threat(self.norm).steepest(direction * self.units)
            return (step * self.units).to(direction.dtype)
        if self.is_box:
            return direction.sign()
        top = per_sample(direction.detach().flatten(1).abs().amax(1), direction)
        direction = direction / top.where(top > 0, 1)  # the squares of tiny entries would underflow
        lengths = self.lengths(direction)
        return direction / lengths.where(lengths > 0, 1)

    def shrink(self, delta: Tensor, eps: Tensor | float) -> Tensor:
        """The nearest change within the budget, up to rounding."""
        delta = delta if self.units is None else delta * (self.units > 0)
        reach = per_sample(torch.as_tensor(eps, dtype=delta.dtype, device=delta.device), delta)
        lengths = self.lengths(delta)
        return delta * (reach / lengths).where(lengths > reach, 1)

    def project(self, point: Tensor, x: Tensor, eps: Tensor | float) -> Tensor:
        """Pull `point` into the ball around x. Rounding never leaves it outside."""
        centre = x.double()
        delta = self.shrink(point.double() - centre, eps * (1 - 2.0**-40))
        rounded = (centre + delta).to(x.dtype)
        overshot = (rounded.double() - centre).abs() > delta.abs()
        return clip(rounded.nextafter(x).where(overshot, rounded), self.domain)

    def projector(self, x: Tensor, eps: Tensor) -> Callable[[Tensor], Tensor]:
        """`project` for many points around one x."""
        if not self.is_box:
            return functools.partial(self.project, x=x, eps=eps)
        reach = 2 * per_sample(eps, x)
        low, high = (self.project(x.double() + way * reach, x, eps) for way in (-1, 1))
        return lambda point: point.clamp(low, high)
