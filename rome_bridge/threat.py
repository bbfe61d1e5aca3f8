"""The jammer's energy and peak limits as budgets, and the size of the channel's noise."""

import math
from dataclasses import dataclass

import torch
from scipy.stats import gamma
from torch import Tensor

from lipsense import threat
from lipsense.errors import InputError
from rome_bridge.channel import Reception, as_symbols, symbol_count

Power = Tensor | float  # a PSR in dB, for all samples or for each; -inf is no jamming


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

    def budget_at_0_db(self, symbols: int) -> float:
        """The budget at a PSR of 0 dB, for a signal of unit power."""
        raise NotImplementedError

    def noise_radius(self, symbols: int, risk: float) -> float:
        """The length that noise of unit power a symbol passes with probability `risk`."""
        raise NotImplementedError

    @property
    def enclosing_balls(self) -> tuple["Threat", ...]:
        """Threats whose `norm` balls, over real values, hold this one at the same power."""
        return (self,)

    def budget(self, psr_db: Power, reception: Reception) -> Tensor:
        """Float64 [batch]: the largest length that the jammer transmits."""
        radius = self.budget_at_0_db(symbol_count(reception.sent)) * reception.power.sqrt()
        return amplitude(psr_db, reception.sent) * radius

    def equalised_budget(self, psr_db: Power, reception: Reception) -> Tensor:
        """`budget` as it arrives after the receiver has divided by the signal's channel."""
        return self.budget(psr_db, reception) * reception.coupling.abs()

    def least_budget(self, delta: Tensor) -> Tensor:
        """Float64 [batch]: the least budget that allows each `delta`."""
        return self.lengths(delta.double()).flatten(1).amax(1)


class _Energy(Threat):
    """The mean power over the symbols is limited."""

    def budget_at_0_db(self, symbols: int) -> float:
        return math.sqrt(symbols)

    def noise_radius(self, symbols: int, risk: float) -> float:
        return math.sqrt(gamma.isf(risk, symbols))


class _Peak(Threat):
    """Each complex symbol's power is limited."""

    def lengths(self, delta: Tensor) -> Tensor:
        return as_symbols(delta).abs().repeat_interleave(2, 1).view(delta.shape)

    def budget_at_0_db(self, symbols: int) -> float:
        return 1.0

    def noise_radius(self, symbols: int, risk: float) -> float:
        return math.sqrt(-math.log(-math.expm1(math.log1p(-risk) / symbols)))

    @property
    def enclosing_balls(self) -> tuple[Threat, ...]:
        return self, ENERGY


ENERGY, PEAK = _Energy("l2", name="energy"), _Peak("linf", name="peak")


def threat_named(name: str) -> Threat:
    if name not in ("energy", "peak"):
        raise InputError(f"the threat must be 'energy' or 'peak', got {name!r}")
    return ENERGY if name == "energy" else PEAK
