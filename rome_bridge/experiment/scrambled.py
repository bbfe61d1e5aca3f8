"""Certifies and jams one receiver behind a scrambler."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lipsense.devices import clock
from lipsense.experiment.evaluation import Outcome, check_outcome
from lipsense.reporting.tables import Row
from rome_bridge.certification import ReceiverCertifier
from rome_bridge.experiment.evaluation import Trial
from rome_bridge.jammers import Jammer, OneSymbol, Pgd, Tone
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.rays import Rays
from rome_bridge.scrambler import Scrambler


def _jammed(trial: Trial, receiver: Ensemble, psr_db: float) -> dict[str, Tensor]:
    """What each jammer makes of the received signals once they are descrambled.

    PGD sends what would work without the scrambler, for which it even knows the noise.
    """
    reception, threat = trial.reception, trial.threat
    more: dict[str, Jammer] = {
        "pgd": Pgd(receiver, threat),
        "one-symbol": OneSymbol(threat),
        "tone": Tone(threat),
    }
    signals = {name: jam(reception, trial.labels, psr_db) for name, jam in more.items()}
    signals = {**trial.jammed[psr_db], **signals}
    arriving = Scrambler().descramble_all([each - reception.received for each in signals.values()])
    return {name: reception.received + each for name, each in zip(signals, arriving, strict=True)}


@torch.no_grad()
def evaluate_scrambled(
    trial: Trial, certifier: ReceiverCertifier
) -> Iterator[tuple[Row, Outcome, dict[str, Tensor]]]:
    """Yields (row fields, outcome, further columns of the per-sample file) for each PSR.

    `flip_rate` is the share of the jammers' tries that changed an answer. It estimates a chance
    that `flip_bound`, the mean of the samples' bounds, is proven to exceed.
    """
    labels, receiver = trial.labels, certifier.receiver
    start = clock(labels.device)
    rays = Rays(certifier, trial.reception, max(trial.jammed))
    seconds = clock(labels.device) - start
    for psr_db in trial.jammed:
        found, signals = rays.certificate(psr_db), _jammed(trial, receiver, psr_db)
        answers = torch.stack([receiver(signal).argmax(1) for signal in signals.values()])
        right, clean = answers == labels, found.prediction == labels
        fields = {
            "psr_db": psr_db,
            "searched": True,
            "jammers": dict(zip(signals, right.double().mean(1).tolist(), strict=True)),
            "flip_rate": (answers != found.prediction).double().mean().item(),
            "flip_bound": found.flip_bound.mean().item(),
        }
        outcome = check_outcome(found, labels, clean, right.all(0), False, seconds)
        yield fields, outcome, {"max_psr_db": found.max_psr_db, "flip_bound": found.flip_bound}
