"""Certifies and attacks one model on one test set."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lipsense import distributed
from lipsense.attack import pgd
from lipsense.certification import Certificate, ModelCertifier, PreparedBatch
from lipsense.data import Split
from lipsense.devices import clock, device_of, work_clock
from lipsense.distributed import progress_bar
from lipsense.errors import UnsoundCertificateError
from lipsense.experiment.autoattack import autoattack
from lipsense.io.container import Header, Tensors, within
from lipsense.io.resuming import ResumeStore
from lipsense.model import Classifier
from lipsense.threat import Threat

_CROSS_CHECK_STEPS = 8
_CHUNK = 250
_KEPT_VALUES = 1 << 24  # of the counter-examples for one test set


@dataclass(frozen=True)
class _Search:
    """A chunk's radii. A certifier that draws noise also keeps its draws, and what they took."""

    radii: Certificate
    drawn: tuple[PreparedBatch, float] | None


# By seed and chunk, and then by certifier and reasoning method.
Searches = dict[tuple[int, int], dict[object, _Search]]


@dataclass(frozen=True)
class Outcome:
    """One table row, sample by sample: certified <= attacked <= clean.

    `possible` [samples, classes] marks the classes that remain possible. `family` [samples, 3] is
    clean, attacked and certified for an answer that need only be in the label's family. The samples
    that `has_example` marks have, in order, the counter-`examples` and `example_classes`.
    """

    certificate: Certificate
    clean: Tensor
    attacked: Tensor
    certified: Tensor
    seconds: float
    possible: Tensor | None = None
    family: Tensor | None = None
    has_example: Tensor | None = None
    examples: Tensor | None = None
    example_classes: Tensor | None = None


def survivors(attack: Callable[..., Tensor], candidates: Tensor, proven: Tensor) -> Tensor:
    """Boolean: the candidates that no attack fools. `attack(rows, **effort)` says which it fools.

    Proven samples get a short attack, as a check on the certifier, and the others a full one.
    """
    alive = candidates.clone()
    with progress_bar(total=int(alive.sum()), desc="attack", leave=False) as bar:
        for group, effort in (proven, {"steps": _CROSS_CHECK_STEPS, "restarts": 1}), (~proven, {}):
            for rows in filter(len, (group & candidates).nonzero()[:, 0].split(_CHUNK)):
                alive[rows] = ~attack(rows, **effort)
                bar.update(len(rows))
    return alive


def check_outcome(
    certificate: Certificate,
    labels: Tensor,
    clean: Tensor,
    alive: Tensor,
    is_proof: bool,
    seconds: float,
) -> Outcome:
    """Joins a certificate with the attack's result, and raises if the attack broke a proof."""
    certified, alive = certificate.certified & (certificate.prediction == labels), alive & clean
    if is_proof and (broken := certified & ~alive).any():
        raise UnsoundCertificateError(
            f"an attack broke sample {int(broken.nonzero()[0])}, which {certificate.certifier} "
            f"certified at {certificate.norm} {certificate.eps}. This is a bug in the certifier: "
            "please report it"
        )
    return Outcome(certificate, clean, alive, certified & alive, seconds)


def file_certificate(found: Certificate, samples: Split, eps: float) -> Certificate:
    """The certificate for the samples' image files, from one for their tensors at
    `samples.padded(eps)`. Samples that are not from image files keep theirs."""
    if samples.stretch is None:
        return found
    radius = samples.file_radius(found.radius, found.norm)
    return replace(found, radius=radius, certified=found.certified & (radius >= eps), eps=eps)


def file_outcome(outcome: Outcome, samples: Split, eps: float) -> Outcome:
    found = file_certificate(outcome.certificate, samples, eps)
    return replace(outcome, certificate=found, certified=outcome.certified & found.certified)


def _with_sets(
    outcomes: list[Outcome], sets: list[Tensor], family: Tensor, attack: Callable[..., Tensor]
) -> Iterator[Outcome]:
    """Adds each outcome's possible classes, and its result on the labels' `family` [samples,
    classes]. `attack(rows, allowed, **effort)` says which rows it takes out of `allowed`."""
    proven = torch.ones_like(family)
    for outcome, possible in zip(outcomes, sets, strict=True):
        proven &= possible | (outcome.certificate.confidence is not None)
    checked = torch.stack([outcome.certified for outcome in outcomes]).any(0)
    unchecked, within = ~checked & ~proven.all(1), ~(proven & ~family).any(1)
    kept = survivors(functools.partial(attack, allowed=proven), unchecked, unchecked)
    alive = torch.stack([outcome.attacked for outcome in outcomes]).any(0)
    wider = ~alive & (family.sum(1) > 1)
    alive |= survivors(functools.partial(attack, allowed=family), wider, within)
    if (broken := (unchecked & ~kept) | (wider & within & ~alive)).any():
        raise UnsoundCertificateError(
            f"an attack gave sample {int(broken.nonzero()[0])} a class that was proven "
            "impossible. This is a bug in the certifier: please report it"
        )
    for outcome, possible in zip(outcomes, sets, strict=True):
        answer = outcome.certificate.prediction
        clean = family.gather(1, answer.clamp_min(0)[:, None])[:, 0] & (answer >= 0)
        flags = clean, clean & alive, clean & alive & ~(possible & ~family).any(1)
        yield replace(outcome, possible=possible, family=torch.stack(flags, 1))


def _with_examples(
    outcome: Outcome, model: Classifier, points: Tensor, most: int, seed: int
) -> Outcome:
    """Adds the attacks' points for the first `most` correct samples that they fooled."""
    kept = outcome.clean & ~outcome.attacked
    kept &= kept.cumsum(0) <= most
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(seed)  # a smoothed model then repeats the answer that the attack saw
        classes = model.predict(points[kept]) if kept.any() else kept[:0].long()
    return replace(outcome, has_example=kept, examples=points[kept], example_classes=classes)


def _outcomes(
    model: Classifier,
    test: Split,
    threat: Threat,
    eps: float,
    pairs: Sequence[tuple[str | None, str | None]],
    effort: dict[str, Any],
    searched: dict[object, _Search] | None,
    families: Tensor | None,
    covering: Tensor,
    second_attack: bool,
    most_examples: int,
) -> Iterable[Outcome]:
    timed, sets = [], []
    now = functools.partial(clock, test.x.device, work_clock(test.x.device))
    for name, method in pairs:
        start = now()
        with torch.no_grad(), torch.random.fork_rng():
            torch.manual_seed(effort["seed"])  # smoothing draws its noise from this seed
            if (known := (searched or {}).get((name, method))) and known.drawn:
                batch, seconds = known.drawn
            else:
                certifier = ModelCertifier(model, test.x, threat, certifier=name, reasoning=method)
                batch = certifier.prepare(test.x)
                found = batch.certificate(eps, False, covering)  # the search is not timed
                seconds = now() - start
            if searched is not None:
                if not known:  # the radii do not depend on eps
                    radii = batch.certificate(0, search=True)
                    known = _Search(radii, (batch, seconds) if radii.confidence else None)
                searched[name, method], found = known, known.radii
            sets += [] if families is None else [batch.possible(covering, found)]
        found = replace(found, eps=float(eps), certified=found.certified & (found.radius >= eps))
        timed.append((found, seconds))
    proven = torch.stack([c.certified & (c.prediction == test.y) for c, _ in timed]).any(0)

    points = test.x.clone()

    def attack(rows: Tensor, allowed: Tensor = test.y, **less: Any) -> Tensor:
        found, fooled = pgd(model, test.x[rows], allowed[rows], threat, eps, **effort | less)
        if allowed is test.y:
            points[rows] = found
        return fooled

    correct = torch.stack([found.prediction == test.y for found, _ in timed]).any(0)
    alive = survivors(attack, correct, proven)
    if second_attack and (rows := alive & ~proven).any():
        given = model, test.x[rows], test.y[rows], threat, eps
        points[rows], fooled = autoattack(*given, seed=effort["seed"])
        alive[rows] = ~fooled
    outcomes = [
        check_outcome(found, test.y, found.prediction == test.y, alive, not found.confidence, spent)
        for found, spent in timed
    ]
    outcomes[0] = _with_examples(outcomes[0], model, points, most_examples, effort["seed"])
    if families is None:
        return outcomes
    return _with_sets(outcomes, sets, families.to(test.y.device)[test.y], attack)


def _pack(outcomes: Iterable[Outcome]) -> tuple[Header, Tensors]:
    """A chunk's outcomes as a header and tensors, which a `ResumeStore` can hold."""
    flat: dict[str, Any] = {}
    for index, outcome in enumerate(outcomes):
        flat |= {f"{index}.proof.{name}": v for name, v in vars(outcome.certificate).items()}
        flat |= {f"{index}.own.{k}": v for k, v in vars(outcome).items() if k != "certificate"}
    tensors = {name: value.cpu() for name, value in flat.items() if isinstance(value, Tensor)}
    return {"values": {name: v for name, v in flat.items() if name not in tensors}}, tensors


def _unpack(entries: list[tuple[Header, Tensors]], index: int, device: torch.device) -> Outcome:
    """Outcome number `index`, concatenated over the packed chunks."""
    flat: dict[str, Any] = {
        name: torch.cat([t[name] for _, t in entries]).to(device) for name in entries[0][1]
    }
    for name, value in entries[0][0]["values"].items():
        flat[name] = sum(h["values"][name] for h, _ in entries) if "seconds" in name else value
    proof, own = (within(flat, f"{index}.{part}") for part in ("proof", "own"))
    return Outcome(Certificate(**proof), **own)  # type: ignore[arg-type]


def evaluate(
    model: Classifier,
    test: Split,
    threat: Threat,
    eps: float,
    certifiers: Sequence[str | None],
    methods: Sequence[str | None],
    seed: int,
    *,
    resume_store: ResumeStore = ResumeStore(),  # noqa: B008
    search: bool = True,
    searches: Searches | None = None,
    families: Tensor | None = None,
    attack: str = "pgd",
    **full: int,
) -> list[Outcome]:
    """An outcome for each certifier and reasoning method. They share an attack of `full` effort,
    whose counter-examples the first one holds. The `attack` "autoattack" follows PGD.

    Calls with the same model, test set and `searches` share their search for the radii.
    Without `search` only eps is tried, so each radius is eps or 0.
    With each class's family, as Boolean [classes, classes], it also finds the possible classes.
    For image files, eps and the radii measure changes to the file.
    Chunks are evaluated independently, so results do not depend on the process count or resuming.
    """
    pairs, spans = list(itertools.product(certifiers, methods)), test.spans()
    padded, device = test.padded(eps, threat.norm), device_of(model)

    def work(span: slice) -> tuple[Header, Tensors]:
        searched = {} if searches is None else searches.setdefault((seed, span.start), {})
        chunk, effort = test[span].to(device), full | {"seed": seed}
        covering = chunk.covering(eps, threat.norm).clamp_min(padded).to(device)
        most = math.ceil(_KEPT_VALUES / math.prod(test.shape) * len(chunk) / len(test))
        how = searched if search else None, families, covering, attack == "autoattack", most
        return _pack(_outcomes(model, chunk, threat, padded, pairs, effort, *how))

    def one_round(chunks: list[slice]) -> list[Any]:
        """Each process takes one chunk, unless its result is stored."""
        stores, own = [resume_store / span.start for span in chunks], distributed.rank()
        saved = distributed.lead(lambda: [store.read() for store in stores])
        done = distributed.gather(lambda: own < len(chunks) and (saved[own] or work(chunks[own])))
        new = [(s, entry) for s, entry, old in zip(stores, done, saved, strict=False) if not old]
        distributed.lead(lambda: [store.write(*entry) for store, entry in new])  # type: ignore[misc]
        return done[: len(chunks)]

    size = distributed.size()
    starts = progress_bar(range(0, len(spans), size), desc="certify", leave=False)
    entries = [entry for start in starts for entry in one_round(spans[start : start + size])]
    outcomes = (_unpack(entries, index, test.y.device) for index in range(len(pairs)))
    return [file_outcome(outcome, test, eps) for outcome in outcomes]
