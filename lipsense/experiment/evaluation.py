"""Certifies and attacks one model on one test set."""

from collections.abc import Iterator, Sequence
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


def _survivors(
    model: Classifier, test: Split, proven: Tensor, norm: str, eps: float, seed: int
) -> Tensor:
    """Attack every sample briefly, which checks the certificates, and unproven ones in full."""
    alive = torch.ones_like(proven)
    with tqdm(total=len(test), desc="attack", unit="image", leave=False, disable=None) as bar:
        for group, effort in (proven, {"steps": _CROSS_CHECK_STEPS, "restarts": 1}), (~proven, {}):
            for rows in group.nonzero()[:, 0].split(_CHUNK):
                _, fooled = pgd(model, test.x[rows], test.y[rows], norm, eps, seed=seed, **effort)
                alive[rows] = ~fooled
                bar.update(len(rows))
    return alive


def evaluate(
    model: Classifier,
    test: Split,
    norm: str,
    eps: float,
    certifiers: Sequence[str | None],
    methods: Sequence[str | None],
    seed: int,
) -> Iterator[Outcome]:
    """An outcome for each certifier and reasoning method. They all share one attack."""
    timed = []
    pairs = [(name, method) for name in certifiers for method in methods]
    for name, method in tqdm(pairs, desc="certify", leave=False, disable=None):
        start = clock(test.x.device)
        found = certify(model, test.x, norm, eps, certifier=name, reasoning=method)
        timed.append((found, clock(test.x.device) - start - found.search_seconds))
    proven = torch.stack([c.certified & (c.prediction == test.y) for c, _ in timed]).any(0)
    alive = _survivors(model, test, proven, norm, eps, seed)
    for certificate, seconds in timed:
        clean = certificate.prediction == test.y
        certified = certificate.certified & clean
        if certificate.confidence is None and (broken := certified & ~alive).any():
            raise UnsoundCertificateError(
                f"an attack broke sample {int(broken.nonzero()[0])}, which {certificate.certifier} "
                f"certified at {norm} {eps}. This is a bug in the certifier: please report it"
            )
        yield Outcome(certificate, clean, clean & alive, certified & alive, seconds)
