"""Certifies and attacks one model on one test set."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from lipsense.attack import pgd
from lipsense.certification import Certificate, certify
from lipsense.data import Split
from lipsense.devices import clock
from lipsense.errors import UnsoundCertificateError
from lipsense.model import Classifier

_CROSS_CHECK_STEPS = 8
_CHUNK = 250


@dataclass(frozen=True)
class Outcome:
    """One table row, sample by sample: certified <= attacked <= clean."""

    certificate: Certificate
    clean: Tensor
    attacked: Tensor
    certified: Tensor
    seconds: float


def survivors(attack: Callable[..., Tensor], candidates: Tensor, proven: Tensor) -> Tensor:
    """Attack every candidate briefly, which checks the certificates, and unproven ones in full.

    `attack(rows, **effort)` says which of those rows it fools.
    """
    alive = candidates.clone()
    with tqdm(total=int(alive.sum()), desc="attack", leave=False, disable=None) as bar:
        for group, effort in (proven, {"steps": _CROSS_CHECK_STEPS, "restarts": 1}), (~proven, {}):
            for rows in filter(len, (group & candidates).nonzero()[:, 0].split(_CHUNK)):
                alive[rows] = ~attack(rows, **effort)
                bar.update(len(rows))
    return alive


def judge(
    certificate: Certificate,
    labels: Tensor,
    clean: Tensor,
    alive: Tensor,
    is_proof: bool,
    seconds: float,
) -> Outcome:
    """An attack may break a probabilistic certificate, but never a proof."""
    certified, alive = certificate.certified & (certificate.prediction == labels), alive & clean
    if is_proof and (broken := certified & ~alive).any():
        raise UnsoundCertificateError(
            f"an attack broke sample {int(broken.nonzero()[0])}, which {certificate.certifier} "
            f"certified at {certificate.norm} {certificate.eps}. This is a bug in the certifier: "
            "please report it"
        )
    return Outcome(certificate, clean, alive, certified & alive, seconds)


def evaluate(
    model: Classifier,
    test: Split,
    norm: str,
    eps: float,
    certifiers: Sequence[str | None],
    methods: Sequence[str | None],
    seed: int,
    **full: int,
) -> Iterator[Outcome]:
    """An outcome for each certifier and reasoning method. They share an attack of `full` effort."""
    timed = []
    pairs = [(name, method) for name in certifiers for method in methods]
    for name, method in tqdm(pairs, desc="certify", leave=False, disable=None):
        start = clock(test.x.device)
        found = certify(model, test.x, norm, eps, certifier=name, reasoning=method)
        timed.append((found, clock(test.x.device) - start - found.search_seconds))
    proven = torch.stack([c.certified & (c.prediction == test.y) for c, _ in timed]).any(0)

    def attack(rows: Tensor, **less: int) -> Tensor:
        return pgd(model, test.x[rows], test.y[rows], norm, eps, seed=seed, **full | less)[1]

    alive = survivors(attack, torch.ones_like(proven), proven)
    for found, seconds in timed:
        clean = found.prediction == test.y
        yield judge(found, test.y, clean, alive, found.confidence is None, seconds)
