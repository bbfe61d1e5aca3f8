"""The jammer's energy and peak limits as budgets, and the size of the channel's noise."""

import math
from dataclasses import dataclass

import torch
from scipy.stats import gamma
from torch import Tensor

from lipsense import threat
from lipsense.errors import InputError
from rome_bridge.channel import (
    Reception,
    as_columns,
    as_symbols,
    largest_modulus,
    per_value,
    symbol_count,
)

Power = Tensor | float  # a PSR in dB, for all samples or for each; -inf is no jamming
_TILTS = [step / 20 for step in range(1, 20)]  # tried in Chernoff's bound; each gives a valid one


def amplitude(psr_db: Power, like: Tensor) -> Tensor:
    """Float64 [batch]: the jammer's root mean power a symbol, when the signal's is 1."""
    decibels = torch.as_tensor(psr_db, dtype=torch.float64, device=like.device)
    return (10 ** (decibels / 20)).expand(len(like))


@dataclass(frozen=True, eq=False)
class Threat(threat.Threat):
    """A set of jamming signals. Every phase rotation maps it onto itself."""

    name: str = ""

    @property
    def is_box(self) -> bool:
        return False  # a peak limit joins the two parts of each symbol

    def box(self, x: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
        """`eps` may also be [batch, k], with a budget for each symbol."""
        reach = per_value(eps, x)
        return x.double() - reach, x.double() + reach

    def limited(self, moduli: Tensor) -> Tensor:
        """From each symbol's modulus [batch, k], the lengths that a budget limits: [batch, 1] if
        the symbols share it, and [batch, k] if each has it to itself."""
        raise NotImplementedError

    def budget_at_0_db(self, symbols: int) -> float:
        """The budget at a PSR of 0 dB, for a signal of unit power."""
        raise NotImplementedError

    def noise_radius(self, symbols: int, risk: float) -> float:
        """The length that noise of unit power a symbol passes with probability `risk`."""
        raise NotImplementedError

    def noise_limits(self, reception: Reception, risk: float) -> Tensor:
        """What the equalised noise's `limited` lengths stay within, but for a chance of `risk`."""
        return as_columns(reception.deviation) * self.noise_radius(
            symbol_count(reception.sent), risk
        )

    @property
    def enclosing_balls(self) -> tuple["Threat", ...]:
        """Threats whose `norm` balls, over real values, hold this one at the same power."""
        return (self,)

    def budget(self, psr_db: Power, reception: Reception) -> Tensor:
        """Float64 [batch]: the largest length that the jammer transmits."""
        radius = self.budget_at_0_db(symbol_count(reception.sent)) * reception.power.sqrt()
        return amplitude(psr_db, reception.sent) * radius

    def equalised_budget(self, psr_db: Power, reception: Reception) -> Tensor:
        """The largest length that arrives, once the receiver has divided by its estimate."""
        return self.budget(psr_db, reception) * reception.gains.amax(1)

    def reach(self, ball: "Threat", psr_db: Power, reception: Reception) -> Tensor:
        """Float64 [batch]: the radius of the least `ball`, one of `enclosing_balls`, that holds
        all that can arrive from this jammer."""
        return ball.equalised_budget(psr_db, reception)

    def least_budget(self, delta: Tensor) -> Tensor:
        """Float64 [batch]: the least budget that allows each `delta`."""
        return self.lengths(delta.double()).flatten(1).amax(1)


class _Energy(Threat):
    """The mean power over the symbols is limited."""

    def budget_at_0_db(self, symbols: int) -> float:
        return math.sqrt(symbols)

    def noise_radius(self, symbols: int, risk: float) -> float:
        return math.sqrt(gamma.isf(risk, symbols))

    def limited(self, moduli: Tensor) -> Tensor:
        return moduli.norm(dim=1, keepdim=True)

    def noise_limits(self, reception: Reception, risk: float) -> Tensor:
        """With unequal deviations, the squared length is top^2 sum(w_i E_i), for exponential E_i
        and w_i <= 1. By Chernoff, for each 0 < t < 1, the sum passes
        -(ln risk + sum(ln(1 - t w_i))) / t with a chance of at most `risk`."""
        as_if_equal = super().noise_limits(reception, risk).amax(1, keepdim=True)
        if reception.deviation.ndim == 1:
            return as_if_equal
        top = reception.deviation.amax(1, keepdim=True)
        weights = (reception.deviation / top).square().nan_to_num(1)
        sums = [-(math.log(risk) + (-t * weights).log1p().sum(1)) / t for t in _TILTS]
        return as_if_equal.minimum(top * torch.stack(sums, 1).amin(1, keepdim=True).sqrt())


class _Peak(Threat):
    """Each complex symbol's power is limited."""

    def lengths(self, delta: Tensor) -> Tensor:
        return per_value(as_symbols(delta).abs(), delta)

    def budget_at_0_db(self, symbols: int) -> float:
        return 1.0

    def noise_radius(self, symbols: int, risk: float) -> float:
        return largest_modulus(symbols, risk)

    def limited(self, moduli: Tensor) -> Tensor:
        return moduli

    def reach(self, ball: Threat, psr_db: Power, reception: Reception) -> Tensor:
        if ball is self:
            return self.equalised_budget(psr_db, reception)
        # This jammer cannot move its power to the symbol with the largest gain.
        return ball.budget(psr_db, reception) * reception.gains.square().mean(1).sqrt()

    @property
    def enclosing_balls(self) -> tuple[Threat, ...]:
        return self, ENERGY


ENERGY, PEAK = _Energy("l2", name="energy"), _Peak("linf", name="peak")


def threat_named(name: str) -> Threat:
    if name not in ("energy", "peak"):
        raise InputError(f"the threat must be 'energy' or 'peak', got {name!r}")
    return ENERGY if name == "energy" else PEAK
