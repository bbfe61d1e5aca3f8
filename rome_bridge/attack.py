"""The full white-box attack on a receiver, through each symbol's own coupling."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lipsense import threat as input_threat
from lipsense.attack import Target, search
from rome_bridge.channel import Reception
from rome_bridge.threat import ENERGY, Power, Threat


@dataclass(frozen=True)
class _ThroughChannel:
    """A receiver of stacks [batch, 3, ...]: the jamming, the received signal and the `profile`.

    The search drops samples as it goes, so each must carry its channel with it.
    """

    receiver: Target

    def __call__(self, x: Tensor) -> Tensor:
        return self.receiver(self._jammed(x))

    def surrogate(self, x: Tensor, p: float) -> Tensor:
        return self.receiver.surrogate(self._jammed(x), p)

    def _jammed(self, x: Tensor) -> Tensor:
        return x[:, 1].detach() + x[:, 2].detach() * x[:, 0]


@dataclass(frozen=True, eq=False)
class _JammingAlone(input_threat.Threat):
    """Changes of such a stack's jamming, within `limit`."""

    limit: Threat = ENERGY

    @property
    def is_box(self) -> bool:
        return False

    def steepest(self, direction: Tensor) -> Tensor:
        return self._stacked(self.limit.steepest(direction[:, 0]))

    def shrink(self, delta: Tensor, eps: Tensor | float) -> Tensor:
        return self._stacked(self.limit.shrink(delta[:, 0], eps))

    def _stacked(self, jamming: Tensor) -> Tensor:
        return torch.stack([jamming, *[torch.zeros_like(jamming)] * 2], 1)


def fooled(
    receiver: Target,
    reception: Reception,
    labels: Tensor,
    threat: Threat,
    psr_db: Power,
    **effort: int,
) -> Tensor:
    """Boolean [batch]: the samples that PGD makes the receiver get wrong. `effort` is as in
    `lipsense.attack.search`."""
    signal, reach = reception.received, threat.equalised_budget(psr_db, reception)
    if not reception.is_selective:
        return search(receiver, signal, labels, threat, reach, **effort)[1]
    stack = torch.stack([torch.zeros_like(signal), signal, reception.profile.expand_as(signal)], 1)
    allowed = _JammingAlone(threat.norm, limit=threat)
    return search(_ThroughChannel(receiver), stack, labels, allowed, reach, **effort)[1]
