"""Certifies and jams one receiver on one draw of the channel."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lipsense.devices import clock
from lipsense.experiment.evaluation import Outcome, check_outcome, survivors
from lipsense.reporting.tables import Row
from rome_bridge.attack import fooled
from rome_bridge.certification import (
    Certificate,
    PreparedReceiver,
    ReceiverCertifier,
    SharedNetworks,
)
from rome_bridge.channel import Reception
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.threat import Threat

QUICK = ("radius", "interval")  # the others are auto_LiRPA's
_LIRPA_STEP_DB = 0.1


@dataclass(frozen=True)
class Job:
    """A certifier, and the indices of its samples. Without `search` it tries only the PSRs asked
    for. `shared` serves the jobs of one certifier and sample set, across a link's receivers."""

    certifier: ReceiverCertifier
    rows: Tensor
    search: bool
    shared: SharedNetworks


@dataclass(frozen=True)
class Trial:
    """The test signals and jammers that all receivers of one encoder are evaluated on."""

    reception: Reception
    labels: Tensor
    threat: Threat
    jammed: Mapping[float, Mapping[str, Tensor]]  # by PSR, ascending, and by jammer
    effort: dict[str, int]  # of the white-box attack

    def white_box(self, receiver: Ensemble, psr_db: float, open_: Tensor, proven: Tensor) -> Tensor:
        """The samples among `open_` that survive PGD on the whole receiver."""

        def attack(rows: Tensor, **less: int) -> Tensor:
            labels, effort = self.labels[rows], self.effort | less
            return fooled(receiver, self.reception[rows], labels, self.threat, psr_db, **effort)

        return survivors(attack, open_, proven)


def _certificates(trial: Trial, job: Job) -> tuple[list[Certificate], float]:
    """One for each PSR, and the seconds that predicting and certifying at the first PSR take."""
    reception, device = trial.reception[job.rows], job.rows.device
    first, *others = trial.jammed
    start = clock(device)
    prepared = PreparedReceiver(job.certifier, reception, job.shared)
    best = prepared.proven(first)
    seconds = clock(device) - start + prepared.saved_seconds
    if job.search and job.certifier.name in QUICK:
        best = prepared.largest_psr()
    else:
        failed = torch.full_like(best, math.inf).where(best == first, first)
        for psr_db in others:  # a sample is not tried past a PSR at which it fails
            held = prepared.holds(psr_db, failed.isinf())
            best = best.masked_fill(held, psr_db)
            failed = failed.masked_fill(failed.isinf() & ~held, psr_db)
        if job.search:
            best = prepared.largest_psr(best, failed, _LIRPA_STEP_DB)
    return [prepared.certificate(psr_db, best) for psr_db in trial.jammed], seconds


@torch.no_grad()
def evaluate(trial: Trial, jobs: Sequence[Job]) -> Iterator[tuple[Row, Tensor, Outcome]]:
    """Yields (row fields, sample indices, outcome) for each PSR and job. The jobs share one
    receiver and one attack."""
    labels, reception, receiver = trial.labels, trial.reception, jobs[0].certifier.receiver
    certificates, times = zip(*(_certificates(trial, job) for job in jobs), strict=True)
    by_power = zip(*certificates, strict=True)
    clean = resisted = alive = receiver(reception.received).argmax(1) == labels
    for (psr_db, signals), found in zip(trial.jammed.items(), by_power, strict=True):
        proven = torch.zeros_like(clean)
        for job, certificate in zip(jobs, found, strict=True):
            proven[job.rows] |= certificate.certified
        # What a weaker jammer achieved, a stronger one can too.
        resisted = trial.white_box(receiver, psr_db, resisted, proven)
        right = {name: receiver(y).argmax(1) == labels for name, y in signals.items()}
        right["pgd"] = resisted
        alive = torch.stack([alive, *right.values()]).all(0)
        for job, certificate, seconds in zip(jobs, found, times, strict=True):
            rows = job.rows
            outcome = check_outcome(
                certificate, labels[rows], clean[rows], alive[rows], True, seconds
            )
            accuracy = {name: int(flags[rows].sum()) / len(rows) for name, flags in right.items()}
            yield {"psr_db": psr_db, "searched": job.search, "jammers": accuracy}, rows, outcome
