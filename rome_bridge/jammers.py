"""Jammers. Each maps a reception, its labels and a PSR to the jammed signal."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from lipsense.threat import per_sample
from rome_bridge.channel import Reception
from rome_bridge.models.generator import Generator
from rome_bridge.threat import ENERGY, Power, Threat, amplitude

Scores = Callable[[Tensor], Tensor]  # signals -> class scores


class Jammer(Protocol):
    def __call__(self, reception: Reception, labels: Tensor, psr_db: Power) -> Tensor: ...


def _at_full_power(threat: Threat, direction: Tensor, length: Tensor) -> Tensor:
    return threat.steepest(direction) * per_sample(length, direction).to(direction.dtype)


def _gradient(loss: Callable[[Tensor], Tensor], signal: Tensor) -> Tensor:
    with torch.enable_grad():
        point = signal.detach().requires_grad_()
        return torch.autograd.grad(loss(point).sum(), point)[0]


def log_odds_of_error(scores: Tensor, labels: Tensor) -> Tensor:
    """Rises with the cross-entropy, but its gradient does not vanish on confident samples."""
    own = F.one_hot(labels, scores.shape[1]).bool()
    return scores.masked_fill(own, -torch.inf).logsumexp(1) - scores[own]


def ascend(
    loss: Callable[[Tensor], Tensor],
    reception: Reception,
    threat: Threat,
    psr_db: Power,
    steps: int,
) -> Tensor:
    """A few projected steps up `loss`. Unlike `lipsense.attack`, it does not stop at success.

    A jammer that knows the channels undoes their phases, which leaves each symbol's gain.
    """
    signal, profile = reception.received, reception.profile
    reach = threat.equalised_budget(psr_db, reception)
    change, stride = torch.zeros_like(signal), reach * min(1, 2 / steps)
    for _ in range(steps):
        slopes = _gradient(loss, signal + profile * change) * profile
        change = threat.shrink(change + _at_full_power(threat, slopes, stride), reach)
    return signal + profile * change


@dataclass(frozen=True)
class Gaussian:
    """Random symbols, scaled to the budget."""

    threat: Threat = ENERGY

    def __call__(self, reception: Reception, labels: Tensor, psr_db: Power) -> Tensor:
        noise, budget = torch.randn_like(reception.sent), self.threat.budget(psr_db, reception)
        return reception.jammed(_at_full_power(self.threat, noise, budget))


@dataclass(frozen=True)
class OneSymbol:
    """All of the budget on the first symbol."""

    threat: Threat = ENERGY

    def __call__(self, reception: Reception, labels: Tensor, psr_db: Power) -> Tensor:
        spike = torch.zeros_like(reception.sent.flatten(1))
        spike[:, 0] = self.threat.budget(psr_db, reception)
        return reception.jammed(spike.view_as(reception.sent))


@dataclass(frozen=True)
class Tone:
    """The same value on every symbol."""

    threat: Threat = ENERGY

    def __call__(self, reception: Reception, labels: Tensor, psr_db: Power) -> Tensor:
        steady, budget = torch.ones_like(reception.sent), self.threat.budget(psr_db, reception)
        return reception.jammed(_at_full_power(self.threat, steady, budget))


@dataclass(frozen=True)
class Generated:
    """A generator's output, which knows neither the signal nor the channel's draw."""

    generator: Generator
    threat: Threat = ENERGY

    def __call__(self, reception: Reception, labels: Tensor, psr_db: Power) -> Tensor:
        direction = self.generator(amplitude(psr_db, reception.sent))
        budget = self.threat.budget(psr_db, reception)
        return reception.jammed(_at_full_power(self.threat, direction, budget))


@dataclass(frozen=True)
class Fgsm:
    """The sign of the victim's gradient, scaled to the budget."""

    victim: Scores
    threat: Threat = ENERGY

    def __call__(self, reception: Reception, labels: Tensor, psr_db: Power) -> Tensor:
        signs = _gradient(lambda y: log_odds_of_error(self.victim(y), labels), reception.received)
        reach = self.threat.equalised_budget(psr_db, reception)
        change = _at_full_power(self.threat, signs.sign(), reach)
        return reception.received + reception.profile * change


class UniversalPgd:
    """PGD on a few jamming signals that serve all samples alike, as a generator's output does.

    Each aims at one class, takes a step on every call, and now and then starts again, on a
    later class if there are more classes than signals. Steps are taken at a PSR of at most
    `ceiling`, because far past it any direction fools the victim.
    """

    count, step, restart = 10, 0.12, 0.005

    def __init__(self, victim: Scores, threat: Threat, ceiling: float) -> None:
        self.victim, self.threat, self.ceiling = victim, threat, ceiling
        self._state: tuple[Tensor, Tensor] | None = None  # the directions, and their classes

    def __call__(self, reception: Reception, labels: Tensor, psr_db: Power) -> Tensor:
        sent, threat, device = reception.sent, self.threat, labels.device
        directions = threat.steepest(sent.new_empty(self.count, *sent.shape[1:]).normal_())
        targets = torch.arange(self.count, device=device)
        if self._state:
            kept = torch.rand(self.count, device=device) > self.restart
            directions = self._state[0].where(per_sample(kept, directions), directions)
            targets = self._state[1] + self.count * ~kept
        slots = torch.arange(len(labels), device=device) % self.count

        def jammed(power: Power) -> Tensor:
            budget = threat.budget(power, reception)
            return reception.jammed(_at_full_power(threat, directions[slots], budget))

        def odds_of_target(signal: Tensor) -> Tensor:
            scores = self.victim(signal)
            return -log_odds_of_error(scores, targets[slots] % scores.shape[1])

        near = jammed(torch.as_tensor(psr_db, device=device).clamp_max(self.ceiling))
        slopes = _gradient(odds_of_target, near)
        pooled = torch.zeros_like(directions).index_add(0, slots, slopes.to(directions.dtype))
        self._state = threat.shrink(directions + self.step * threat.steepest(pooled), 1.0), targets
        return jammed(psr_db)


@dataclass(frozen=True)
class Pgd:
    """A white-box jammer, which knows the signal, the noise and both channels."""

    victim: Scores
    threat: Threat = ENERGY
    steps: int = 10

    def __call__(self, reception: Reception, labels: Tensor, psr_db: Power) -> Tensor:
        def loss(signal: Tensor) -> Tensor:
            return log_odds_of_error(self.victim(signal), labels)

        return ascend(loss, reception, self.threat, psr_db, self.steps)


@dataclass(frozen=True)
class Agent:
    """What defences train against: PGD for every second sample, and `universal` for the others.

    A defence that has met only jamming made for its own signal is less ready for a generator. PGD's
    power stops at `ceiling`, past which a classifier only unlearns the task.
    """

    victim: Scores
    threat: Threat
    steps: int
    universal: Jammer
    ceiling: float = math.inf

    def __call__(self, reception: Reception, labels: Tensor, psr_db: Power) -> Tensor:
        jammers = [Pgd(self.victim, self.threat, self.steps), self.universal]
        signal = reception.received.clone()
        powers = torch.as_tensor(psr_db, device=signal.device).expand(len(signal)).clone()
        powers[::2] = powers[::2].clamp_max(self.ceiling)
        for first, jammer in enumerate(jammers[: len(signal)]):
            signal[first::2] = jammer(reception[first::2], labels[first::2], powers[first::2])
        return signal
