"""`certify`: the proof that no jammer of a given power changes the whole receiver's answer."""

import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lipsense import certification
from lipsense.bounds import create
from lipsense.bounds.base import Certifier
from lipsense.bounds.interval import Interval
from lipsense.bounds.lirpa.certifiers import AlphaCrown, Cap, Crown, CrownIbp, Ibp
from lipsense.bounds.margins import probability_margins
from lipsense.bounds.search import holds
from lipsense.devices import clock
from lipsense.errors import InputError
from lipsense.model import Classifier, as_classifier, by_class
from lipsense.network import refuse_hooks
from lipsense.specification import LogitBounds, Tightest
from rome_bridge.bound_cache import SKIPPED, BoundCache
from rome_bridge.channel import CONFIDENCE, ESTIMATE_RISK, Reception, as_columns, as_symbols
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.threat import Power, Threat, threat_named
from rome_bridge.voting import vote_margins, weight_bounds

NOISES = ("received", "ball")
_SEARCHED = -100.0, 60.0  # dB
_STEPS_A_DB = 100


@dataclass(frozen=True)
class Certificate(certification.Certificate):
    """No jammer of a PSR up to `max_psr_db` changes a sample's `prediction`; -inf proves nothing.

    `eps` and `radius` are the budgets at the PSR asked for and at `max_psr_db`, at the jammer's
    antenna. If the samples differ in power, `eps` is the weakest one's. The norm "linf" is the
    largest modulus of a complex symbol.
    """

    max_psr_db: Tensor


BallCertifiers = dict[Threat, Certifier]  # one network's, for each of `enclosing_balls`


def _ball_certifiers(
    name: str, model: Classifier, signal: Tensor, threat: Threat
) -> BallCertifiers:
    """Check one network, and build its certifier `name` for each ball."""
    if model.domain is not None:
        raise InputError("a receiver's networks must not declare an input domain")
    if model.ties:
        raise InputError("a signal is no table, so an expert's rules cannot name columns")
    model.check_inputs(signal)
    model.check_weights()
    example, found = signal.new_zeros(1, *signal.shape[1:]), {}
    certification.check_logits(model, example)
    for ball in threat.enclosing_balls:
        found[ball] = certifier = create(name, model.network, example, ball, model.precision)
        if certifier.confidence is not None:
            raise InputError("an ensemble's certificate needs bounds that are proofs")
        if isinstance(certifier, Interval):  # a box gains nothing from a second ball
            break
    return found


def _starts_from_box(certifier: Certifier) -> bool:
    """Whether it sees a budget only through `Threat.box`, so each symbol can have its own."""
    is_lirpa = type(certifier) in (Ibp, CrownIbp, Crown, Cap, AlphaCrown)
    return type(certifier) is Interval or (is_lirpa and certifier.threat.norm == "linf")


def _with_rounding(radius: Tensor, centre: Tensor) -> Tensor:
    """Adding the jamming in float32 can round the sum out of the exact ball around a centre of
    this length."""
    return radius + 2.0**-20 * (radius + centre)


def _bounded(receiver: Ensemble) -> list[Classifier]:
    """The experts, and then the detector if it can be bounded."""
    if isinstance(receiver.detector, Classifier) and receiver.detector.reasoner is None:
        return [*receiver.members, receiver.detector]
    return receiver.members


def _refuse_endings(receiver: Ensemble) -> None:
    """Bounds are on logits, so they say nothing of a vote on a softmax's or sigmoid's outputs."""
    for model in _bounded(receiver):
        if ending := model.precision.ending:
            raise InputError(
                f"an ensemble's networks must give logits, and one ends in a {ending}; "
                "lipsense.Classifier(model.network) leaves that out"
            )


@dataclass(frozen=True)
class ReceiverCertifier:
    """One receiver's Lipschitz constants or bound graphs. Its weights must not change later."""

    receiver: Ensemble
    name: str
    threat: Threat
    noise: str
    certifiers: list[BallCertifiers]  # of the experts, and then of a bounded detector

    @classmethod
    @torch.no_grad()
    def build(
        cls, receiver: nn.Module, signal: Tensor, name: str, threat: Threat, noise: str = "received"
    ) -> "ReceiverCertifier":
        """For an `Ensemble` or one network, on signals with the shape, dtype and device of
        `signal`."""
        if noise not in NOISES:
            raise InputError(f"noise must be 'received' or 'ball', got {noise!r}")
        if type(receiver) is Ensemble:
            _refuse_endings(receiver)
        else:
            receiver = Ensemble([as_classifier(receiver, signal)])
        certifiers = [_ball_certifiers(name, model, signal, threat) for model in _bounded(receiver)]
        return cls(receiver, name, threat, noise, certifiers)

    def expert(self, index: int) -> "ReceiverCertifier":
        """For one expert alone, sharing its certifiers."""
        return replace(
            self, receiver=self.receiver.expert(index), certifiers=[self.certifiers[index]]
        )

    def uniform(self) -> "ReceiverCertifier":
        """For the experts with equal weights and no detector."""
        experts = self.certifiers[: len(self.receiver.members)]
        return replace(self, receiver=self.receiver.uniform(), certifiers=experts)

    def radii(self, reception: Reception, psr_db: Power) -> dict[Threat, Tensor]:
        """The radius of each ball around the centre."""
        found = {}
        for ball in self.threat.enclosing_balls:
            noise = self._noise_limits(reception, ball).amax(1)
            radius = self.threat.reach(ball, psr_db, reception) + noise
            found[ball] = _with_rounding(radius, ball.least_budget(self.centre(reception)))
        return found

    def symbol_radii(self, reception: Reception, psr_db: Power) -> Tensor | None:
        """[batch, k]: how far each symbol can move from the centre. None if all move alike."""
        radii = self.threat.budget(psr_db, reception)[:, None] * reception.gains
        radii = radii + self._noise_limits(reception, self.threat)
        if radii.shape[1] == 1:
            return None
        return _with_rounding(radii, as_symbols(self.centre(reception).double()).abs())

    def centre(self, reception: Reception) -> Tensor:
        """The signal around which the certificate's balls lie."""
        return reception.received if self.noise == "received" else reception.sent

    def covered(self, reception: Reception) -> Tensor:
        """The samples whose noise and estimate are ones that the certificate allows for."""
        moved = as_symbols(reception.received.double() - self.centre(reception)).abs()
        inside = [
            (ball.limited(moved) <= self._noise_limits(reception, ball)).all(1)
            for ball in self.threat.enclosing_balls
        ]
        return torch.stack(inside).all(0)

    def _noise_limits(self, reception: Reception, ball: Threat) -> Tensor:
        """[batch, 1] or [batch, k]: the `ball.limited` lengths by which noise and the estimate's
        error may move the signal from the centre."""
        if self.noise == "received":
            return reception.deviation.new_zeros(len(reception), 1)
        if bool(reception.deviation.isnan().any()):
            raise InputError('the noise of a recording is unknown, so it needs noise="received"')
        risk, distortion = 1 - CONFIDENCE, reception.deviation.new_zeros(())
        if reception.estimate_error is not None:
            moduli = as_symbols(reception.sent.double()).abs() * as_columns(
                reception.estimate_error
            )
            risk, distortion = risk - ESTIMATE_RISK, ball.limited(moduli)
        return ball.noise_limits(reception, risk / len(self.threat.enclosing_balls)) + distortion


@dataclass(frozen=True)
class PreparedNetwork:
    """An expert or a detector on one reception, and the `seconds` that preparing it took."""

    logits: Tensor
    balls: dict[Threat, tuple[Certifier, Tensor]]
    seconds: float
    cache: BoundCache | None


SharedNetworks = dict[tuple[Certifier, ...], PreparedNetwork]  # by the network's certifiers


class PreparedReceiver:
    """One receiver on one reception, ready to be certified at any power.

    Receivers with the same reception and the same experts' certifiers may be given one `shared`
    dictionary, which starts empty. Each expert is then run and bounded once for all of them.
    """

    @torch.no_grad()
    def __init__(
        self,
        certifier: ReceiverCertifier,
        reception: Reception,
        shared: SharedNetworks | None = None,
    ) -> None:
        self.certifier, self.reception = certifier, reception
        self.receiver = receiver = certifier.receiver
        centre, self.bounded = certifier.centre(reception), _bounded(receiver)
        known = {} if shared is None else shared

        def now() -> float:  # reading a GPU's clock waits for its work
            return 0.0 if shared is None else clock(centre.device)

        self.networks: dict[Classifier, PreparedNetwork] = {}
        self._reused = 0.0
        for model, certifiers in zip(self.bounded, certifier.certifiers, strict=True):
            if (key := tuple(certifiers.values())) in known:
                self._reused += known[key].seconds
            else:
                model.check_inputs(centre)
                start, logits = now(), model.logits(centre)
                balls = {ball: (e, e.prepare(centre, logits)) for ball, e in certifiers.items()}
                cache = None if shared is None else BoundCache()
                known[key] = PreparedNetwork(logits, balls, now() - start, cache)
            self.networks[model] = known[key]

        def scores_of(model: Classifier) -> Tensor:
            network = self.networks.get(model)
            return model.decide(network.logits) if network else model(centre)

        scores = receiver.decide(centre, scores_of)
        self.prediction, self.classes = scores.argmax(1), scores.shape[1]
        self.certifiable = scores.isfinite().all(1) & certifier.covered(reception)
        self.batch_size = min(c.batch_size for each in certifier.certifiers for c in each.values())
        self._reused -= self._cache_seconds()

    @property
    def saved_seconds(self) -> float:
        """What the shared work that was reused since this was made would have cost."""
        return self._reused + self._cache_seconds()

    def _cache_seconds(self) -> float:
        return sum(each.cache.saved_seconds for each in self.networks.values() if each.cache)

    @torch.no_grad()
    def margin_bounds(self, classes: Tensor, psr_db: Power) -> tuple[Tensor, Tensor]:
        """Lower bounds on each expert's margins for `classes`, [batch, experts, rivals], and on
        the differences of the detector's scores, [batch, experts, experts]. A sample whose class
        is `SKIPPED` gets -inf."""
        radii, experts = self.certifier.radii(self.reception, psr_db), self.receiver.members
        blank = functools.partial(self.reception.deviation.new_full, fill_value=-torch.inf)
        box = self.certifier.symbol_radii(self.reception, psr_db)

        def bounds(model: Classifier, rows: Tensor) -> LogitBounds:
            found = []
            for ball, (engine, prepared) in self.networks[model].balls.items():
                eps = box if box is not None and _starts_from_box(engine) else radii[ball]
                found.append(engine.bounds(prepared[rows], eps[rows]))
            return Tightest.of(found)

        def bound_margins(expert: Classifier, wanted: Tensor) -> Tensor:
            found = blank((len(wanted), self.classes - 1))
            for y, rows in by_class(wanted, self.batch_size):
                found[rows] = expert.margins(bounds(expert, rows), y)
            return found

        def margins(expert: Classifier) -> Tensor:
            bound = functools.partial(bound_margins, expert)
            if cache := self.networks[expert].cache:
                powers = torch.as_tensor(psr_db, dtype=torch.float64, device=classes.device)
                return cache.margins(classes, powers.expand(len(classes)), bound)
            return bound(classes)

        gaps = blank((len(classes), len(experts), len(experts)))
        for detector in self.bounded[len(experts) :]:
            for rows in filter(len, (classes != SKIPPED).nonzero()[:, 0].split(self.batch_size)):
                gaps[rows] = detector.differences(bounds(detector, rows))
        return torch.stack([margins(expert) for expert in experts], 1), gaps

    def holds(self, psr_db: Power, wanted: Tensor | None = None) -> Tensor:
        """[batch]: whether the prediction is proven against every jammer of `psr_db`. Samples
        that are not `wanted` cost nothing, and get False."""
        wanted = self.certifiable if wanted is None else self.certifiable & wanted
        margins, gaps = self.margin_bounds(self.prediction.where(wanted, SKIPPED), psr_db)
        receiver = self.receiver
        leads = probability_margins(margins * margins.new_tensor(receiver.sharpness)[:, None])
        weights = weight_bounds(gaps * receiver.focus)
        return wanted & holds(vote_margins(leads, weights, receiver.reserve, receiver.share))

    def proven(self, psr_db: float) -> Tensor:
        """`psr_db` for the samples that are certified at it, and -inf for the others."""
        return torch.full_like(self.reception.power, psr_db).where(self.holds(psr_db), -math.inf)

    def largest_psr(
        self, held: Tensor | None = None, failed: Tensor | None = None, within_db: float = 0.0
    ) -> Tensor:
        """The largest multiple of 0.01 dB that was tried and held; -inf where none did.

        A slow certifier can start between a PSR that `held` and one that `failed`, and stop once
        the two are `within_db`. Votes saturate, which defeats the secants of `lipsense.search`,
        so this bisects.
        """
        least, most = (round(end * _STEPS_A_DB) for end in _SEARCHED)
        low, high = (torch.full_like(self.reception.power, end) for end in (least - 1, most + 1))
        best = torch.full_like(low, -torch.inf) if held is None else held
        low = low.maximum((best * _STEPS_A_DB).floor())
        high = high if failed is None else high.minimum((failed * _STEPS_A_DB).ceil())
        while (wanted := high - low > max(1, within_db * _STEPS_A_DB)).any():
            middle = ((low + high) / 2).floor()
            good = self.holds(middle / _STEPS_A_DB, wanted)
            best = (middle / _STEPS_A_DB).where(good, best)
            low, high = middle.where(good, low), high.where(good | ~wanted, middle)
        return best

    def certificate(self, psr_db: float, best: Tensor) -> Certificate:
        """`best` holds each sample's largest proven PSR."""
        certifier, reception = self.certifier, self.reception
        budgets = certifier.threat.budget(psr_db, reception)
        methods = {e.reasoner.best_method for e in self.receiver.members if e.reasoner}
        return Certificate(
            prediction=self.prediction,
            radius=certifier.threat.budget(best, reception),
            certified=best >= psr_db,
            norm=certifier.threat.norm,
            eps=min(budgets.tolist(), default=0.0),
            certifier=certifier.name,
            reasoning=max(methods, default=None),
            confidence=CONFIDENCE if certifier.noise == "ball" else None,
            max_psr_db=best,
        )


def _fresh_ensemble(receiver: Ensemble) -> Ensemble:
    """A fresh ensemble, which catches parts that were swapped in, hooked or set out of range."""
    for module in receiver, *(receiver.detector.modules() if receiver.detector else ()):
        refuse_hooks(module)
    return Ensemble(*(getattr(receiver, name) for name in receiver.stored))


def checked(
    receiver: nn.Module, reception: Reception, psr_db: float, threat: str, noise: str, name: str
) -> tuple[ReceiverCertifier, Reception]:
    """The certifier `name` and the reception, from a user's arguments."""
    if torch.as_tensor(psr_db).ndim:
        raise InputError("certify takes one PSR; compare max_psr_db with one for each sample")
    if not _SEARCHED[0] <= psr_db <= _SEARCHED[1]:
        raise InputError(f"the PSR must be from {_SEARCHED[0]:g} to {_SEARCHED[1]:g} dB: {psr_db}")
    if not isinstance(reception, Reception):
        raise InputError("certify takes a Reception, such as Channel()(encoder(images))")
    reception = reception[torch.arange(len(reception))]  # a copy is no inference tensor
    fresh = _fresh_ensemble(receiver) if type(receiver) is Ensemble else receiver
    how = fresh, reception.received, name, threat_named(threat), noise
    certifier = ReceiverCertifier.build(*how)
    if reception.sent_power is None and not bool(reception.sent.isfinite().all()):
        raise InputError("the sent signal holds a NaN or an infinity, so give its sent_power")
    return certifier, reception


@torch.inference_mode(False)  # auto_LiRPA needs ordinary tensors
def certify(
    receiver: nn.Module,
    reception: Reception,
    psr_db: float,
    *,
    threat: str = "energy",
    noise: str = "received",
    certifier: str = "radius",
    search: bool = True,
) -> Certificate:
    """Certify an `Ensemble`, or one network, against every jammer of at most `psr_db`.

    `threat` limits the jammer's mean power ("energy") or each symbol's ("peak"). With `noise`
    "received" the jammer knows this draw of the noise and of the estimate's error; with "ball" the
    certificate is centred on what was sent, and covers 99.9% of draws; a sample whose own draw is
    not among them is not certified. The search for `max_psr_db` costs 14 bounds a sample; without
    `search` only `psr_db` is tried.
    """
    prepared = PreparedReceiver(*checked(receiver, reception, psr_db, threat, noise, certifier))
    best = prepared.largest_psr() if search else prepared.proven(float(psr_db))
    return prepared.certificate(float(psr_db), best)
