"""Section IV of the ROME paper. These are diagnostics, not certificates.

The ensemble's figures hold the detector's weights still, though a jammer moves them too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lipsense.bounds.lirpa.certifiers import Crown
from rome_bridge.certification import ReceiverCertifier
from rome_bridge.channel import Reception
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.threat import ENERGY


@dataclass(frozen=True)
class Diagnostics:
    """For each expert and then for the ensemble, in l2, on the networks' logits."""

    distortion: Tensor  # [experts + 1, batch, logits]: B, equation 26
    worst_distortion: Tensor  # the same over all signals of that power, equation 27
    robustness: Tensor  # [experts + 1, batch]: r, equation 28


@torch.no_grad()
def diagnose(
    receiver: Ensemble, reception: Reception, psr_db: float, weights: Tensor
) -> Diagnostics:
    """From CROWN's planes over the ε + η ball. `weights` [batch, experts] mixes them (eq. 32)."""
    sent, planes = reception.sent, []
    certifier = ReceiverCertifier.build(receiver.uniform(), sent, "crown", ENERGY, "ball")
    radius = certifier.radii(reception, psr_db)[ENERGY]
    for certifiers, sharpness in zip(certifier.certifiers, receiver.sharpness, strict=True):
        engine = certifiers[ENERGY]
        assert isinstance(engine, Crown)
        found = map(engine.relaxation.planes, sent.split(1), radius.split(1))
        joined = [torch.cat([slopes, offsets[..., None]], 3) for slopes, offsets in found]
        planes.append(sharpness * torch.cat(joined, 1))
    mixed = torch.einsum("esbli,be->sbli", torch.stack(planes), weights.double())
    lower, upper = torch.stack([*planes, mixed]).unbind(1)
    steepness = lower[..., :-1].norm(dim=3) + upper[..., :-1].norm(dim=3)
    tilt, lift = (upper - lower)[..., :-1], (upper - lower)[..., -1]
    shared = radius[:, None] * steepness + lift
    return Diagnostics(
        distortion=shared + (tilt * sent.flatten(1)[:, None]).sum(3),
        worst_distortion=shared + ENERGY.budget(0, reception)[:, None] * tilt.norm(dim=3),
        robustness=-torch.stack([steepness, tilt.norm(dim=3), lift]).norm(dim=3).sum(0),
    )
