"""`certify`: the proof that a prediction holds within a budget."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lipsense import bounds
from lipsense.bounds.base import Certifier
from lipsense.bounds.interval import Interval
from lipsense.bounds.search import holds, largest_radius
from lipsense.errors import InputError
from lipsense.layers import Regions, Smoothed
from lipsense.model import ABSTAIN, Classifier, as_classifier, best_class, by_class
from lipsense.network import freeze, propagate, run
from lipsense.network.frozen import copy_of, gains_along
from lipsense.network.snapshot import Snapshot
from lipsense.reasoning.columns import Ties
from lipsense.reasoning.odds import Method
from lipsense.specification import LogitBounds
from lipsense.threat import MAX_BUDGET, GivenUnits, Threat, check_budget

_LEADERS = 3  # a class with a lower score seldom stays ahead of one that these do not


@dataclass(frozen=True)
class Certificate:
    """One entry a sample. No input within `radius` of a sample changes its `prediction`.

    `certified` says that the radius reaches `eps`. A radius of 0 proves nothing. `confidence` is
    None for a proof; a probabilistic certifier predicts -1 where it abstains. For a table's model,
    `covers` says what else may differ, in categories and missing cells.
    """

    prediction: Tensor
    radius: Tensor
    certified: Tensor
    norm: str
    eps: float
    certifier: str
    reasoning: str | None
    confidence: float | None
    covers: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class PossibleClasses:
    """No input within `eps` of a sample is given a class outside `possible` [batch, classes].

    `holds` [batch, atoms] marks the `atoms` of the rules that each of those classes implies.
    `statement` is each sample's class if only one is possible, or else the finest such atom, or
    None. `confidence` is None for a proof.
    """

    prediction: Tensor
    possible: Tensor
    atoms: list[str]
    holds: Tensor
    statement: list[str | None]
    norm: str
    eps: float
    confidence: float | None


def default_certifier(model: Classifier, norm: str) -> str:
    if any(isinstance(layer, Smoothed) for layer in model.network):
        return "smoothing"
    if model.metadata.norm == norm and model.metadata.certifier:
        return model.metadata.certifier
    return "interval" if norm == "linf" else "radius"


def gives_probabilities(network: nn.Sequential, example: Tensor) -> bool:
    if not set(map(type, network.modules())) & {Regions, Smoothed}:
        everywhere = torch.full_like(example, 1e30, dtype=torch.float64)
        lower, upper = propagate(network, -everywhere, everywhere)
        return bool(((lower > -1e-6) & (upper < 1 + 1e-6)).all())
    if isinstance(first := network[0], Regions):
        parts = map(gives_probabilities, map(freeze, first.networks), first.crops(example))
        return all(parts) if first.summed else any(parts)
    return isinstance(last := network[-1], Smoothed) and gives_probabilities(
        freeze(last.base), run(network[:-1], example)
    )


def check_logits(model: Classifier, example: Tensor) -> None:
    """A lone output, a sensor and a smoothed vote decide at 0, where a probability says yes."""
    kinds = set(map(type, model.network.modules()))
    if (
        kinds & {nn.Hardtanh, nn.Sigmoid, nn.Tanh}
        and (Smoothed in kinds or model.reasoner or model.logits(example).shape[1] == 1)
        and gives_probabilities(model.network, example)
    ):
        raise InputError(
            "the network's outputs lie in [0, 1], and each must be a logit; "
            "lipsense.convert drops a last sigmoid"
        )


class _WithTies(Certifier):
    """A certifier of the network, extended to the sensors that read a table's columns."""

    def __init__(self, learned: Certifier, ties: Ties, example: Tensor) -> None:
        self.learned, self.ties = learned, ties
        self.batch_size, self.search_steps = learned.batch_size, learned.search_steps
        super().__init__(learned.network, example, learned.threat, learned.precision)

    def set_up(self, example: Tensor) -> None:
        self.width = example.shape[1]

    def prepare(self, x: Tensor, logits: Tensor) -> Tensor:
        return torch.cat([x, self.learned.prepare(x, logits)], 1)

    def bounds(self, prepared: Tensor, eps: Tensor) -> LogitBounds:
        x, rest = prepared[:, : self.width], prepared[:, self.width :].contiguous()
        return self.ties.bounds(self.learned.bounds(rest, eps), *self.threat.box(x, eps))


class ModelCertifier:
    """The checks and constants of a model that does not change while they are in use."""

    @torch.inference_mode(False)  # auto_LiRPA needs ordinary tensors
    @torch.no_grad()
    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        norm: str | Threat = "linf",
        *,
        units: GivenUnits = None,
        certifier: str | None = None,
        reasoning: str | None = None,
        branches: int = 0,
        faults: int = 0,
        category_changes: int | None = None,
    ) -> None:
        asked = None if reasoning is None else Method(reasoning, branches)
        self.model = model = as_classifier(model, example)
        model.check_inputs(model.filled(example[:1] if isinstance(example, Tensor) else example))
        model.check_weights()
        self.form = example.shape[1:], example.dtype, example.device
        example = example[:2].clone() if len(example) else example.new_zeros(1, *self.form[0])
        model.logits(example)  # names a layer that does not fit
        self.example = example = model.filled(example[:1])
        check_logits(model, example)
        self.threat = threat = model.threat(norm, example, units, faults, category_changes)
        self.name = certifier or default_certifier(model, threat.norm)
        self.stages = [
            bounds.create(name, model.network, example, threat, model.precision)
            for name in self.name.split("+")
        ]
        if ties := model.ties:
            self.stages = [_WithTies(stage, ties, example) for stage in self.stages]
        if threat.schema and threat.schema.changes and self.stages[0].confidence is not None:
            raise InputError("category changes need a model that is not smoothed")
        reasoner = model.reasoner
        self.method = (asked or Method(reasoner.best_method, branches)) if reasoner else None

    def __call__(self, x: Tensor, eps: float = 0.0, *, search: bool = True) -> Certificate:
        with torch.inference_mode(False), torch.no_grad():
            return self.prepare(x).certificate(eps, search)

    def prepare(self, x: Tensor) -> "PreparedBatch":
        self.model.check_inputs(self.model.filled(x))
        if (form := (x.shape[1:], x.dtype, x.device)) != self.form:
            raise InputError(f"this certifier is for samples of {self.form}, and not of {form}")
        return PreparedBatch(self, x.clone() if x.is_inference() else x)

    def margins(self, reach: LogitBounds, y: int) -> Tensor:
        return self.model.margins(reach, y, self.method, self.threat.faults)

    @functools.cached_property
    def _interval(self) -> Certifier:
        model = self.model
        return bounds.create("interval", model.network, self.example, self.threat, model.precision)

    def box_margins(
        self, stage: Certifier, lower: Tensor, upper: Tensor, eps: Tensor, y: int
    ) -> Tensor:
        """Margins within eps of boxes of a table's rows: the better of intervals on the box itself,
        and of `stage` on a ball around it."""
        model, threat, interval = self.model, self.threat, self._interval
        assert isinstance(interval, Interval)
        box = threat.box(lower, eps)[0], threat.box(upper, eps)[1]
        reach = interval.between(*box)
        found = self.margins(model.ties.bounds(reach, *box) if model.ties else reach, y)
        centre, wider = threat.enclosing(lower, upper, eps)
        if self.name != "interval" and len(rows := (wider <= MAX_BUDGET).nonzero()[:, 0]):
            prepared = stage.prepare(centre[rows], model.outputs(centre[rows]))
            found[rows] = found[rows].fmax(self.margins(stage.bounds(prepared, wider[rows]), y))
        return found


class BatchCertifier:
    """`certify` for many batches of one model: the checks and constants are worked out once.

    `example` is a batch with the shape, dtype and device of those to come. The other arguments are
    those of `certify`. It keeps a copy of the weights, and starts afresh when the model changes.
    """

    def __init__(
        self, model: nn.Module, example: Tensor, norm: str | Threat = "linf", **options: Any
    ) -> None:
        self._model = model
        self._make = functools.partial(ModelCertifier, model, example, norm, **options)
        self._start()

    def _start(self) -> None:
        self._certifier, self._snapshot = self._make(), Snapshot(self._model)
        frozen = self._certifier.model
        with torch.inference_mode(False):  # widening them once saves doing so in every pass
            frozen.network = nn.Sequential(*map(_widened, frozen.network))

    def __call__(self, x: Tensor, eps: float = 0.0, *, search: bool = True) -> Certificate:
        if not self._snapshot.is_current():
            self._start()
        return self._certifier(x, eps, search=search)


def _widened(layer: nn.Module) -> nn.Module:
    return copy_of(layer).double() if isinstance(layer, nn.Linear | nn.Conv2d) else layer


class PreparedBatch:
    """One batch after its forward pass, ready to bound its margins at any budget."""

    def __init__(self, certifier: ModelCertifier, x: Tensor) -> None:
        self.certifier, self.x, schema = certifier, x, certifier.threat.schema
        self.is_open = schema.is_open(x) if schema else None
        outputs = certifier.model.outputs(x := certifier.model.filled(x))
        self.stages = [(stage, stage.prepare(x, outputs)) for stage in certifier.stages]
        logits = certifier.model.with_columns(outputs, x)
        self.scores = certifier.model.decide(logits)
        self.sane = torch.cat([self.scores, logits], 1).isfinite().all(1)
        self.prediction = best_class(self.scores)

    def margins(self, rows: Tensor, eps: Tensor, stages: int | None, classes: Tensor) -> Tensor:
        """[rows, classes - 1]: lower bounds on the score of classes[row] minus each other one.

        They are the best of the first `stages` certifiers. With None, each certifier bounds only
        the rows that those before it leave unproven.
        """
        found = eps.new_full((len(rows), self.scores.shape[1] - 1), torch.nan)
        wanted, owner = classes.where(self.sane, ABSTAIN)[rows], self.certifier
        for index, (stage, prepared) in enumerate(self.stages[:stages]):
            if index and stages is None:
                wanted = wanted.masked_fill(holds(found), ABSTAIN)
            plain = wanted
            if self.is_open is not None:
                plain = wanted.masked_fill(self.is_open[rows], ABSTAIN)
                others = wanted.masked_fill(~self.is_open[rows], ABSTAIN)
                found = found.fmax(self._open_margins(stage, rows, eps, others))
            for y, part in by_class(plain, stage.batch_size):
                margins = owner.margins(stage.bounds(prepared[rows[part]], eps[part]), y)
                found[part] = found[part].fmax(margins) if index else margins
        return found

    def _open_margins(self, stage: Certifier, rows: Tensor, eps: Tensor, classes: Tensor) -> Tensor:
        """The least margins over all the rows that each of a table's rows stands for. They are NaN
        for the class -1, and for a smoothed model."""
        found = eps.new_full((len(rows), self.scores.shape[1] - 1), torch.nan)
        schema = self.certifier.threat.schema
        assert schema is not None
        for y, part in by_class(classes, len(rows)) if stage.confidence is None else ():
            least, budgets = found[part].fill_(torch.inf), eps[part]
            for cases in schema.cases(self.x, rows[part]):
                for lower, upper, owner in cases.split(stage.batch_size):
                    margins = self.certifier.box_margins(stage, lower, upper, budgets[owner], y)
                    margins = margins.where(margins.isfinite(), -torch.inf)
                    least.scatter_reduce_(0, owner[:, None].expand_as(margins), margins, "amin")
            found[part] = least
        return found

    def possible(self, eps: Tensor, known: Certificate | None = None) -> Tensor:
        """Boolean [batch, classes]: the classes that may be predicted within eps[b] of sample b.

        A class is ruled out where one of the leading classes is proven to stay ahead of it.
        `known` is a certificate of this batch, whose radii save work.
        """
        possible = torch.ones_like(self.scores, dtype=torch.bool)
        classes = torch.arange(possible.shape[1], device=possible.device)
        if known:
            proven = known.certified & (known.radius >= eps) & (known.prediction != ABSTAIN)
            possible = (classes == known.prediction[:, None]) | ~proven[:, None]
        for leader in self.scores.argsort(dim=1, descending=True, stable=True).T[:_LEADERS]:
            rows = ((possible.sum(1) > 1) & (eps <= MAX_BUDGET)).nonzero()[:, 0]
            margins = self.margins(rows, eps[rows], None, leader)
            rivals = classes[:-1] + (classes[:-1] >= leader[rows, None])
            possible[rows[:, None], rivals] &= ~((margins > 0) & margins.isfinite())
        return possible

    def certificate(self, eps: float, search: bool, tried: Tensor | None = None) -> Certificate:
        """Without `search`, a sample is `tried` at its own budget, where that is above eps."""
        margins = functools.partial(self.margins, classes=self.prediction)
        reasoning = str(self.certifier.method) if self.certifier.method else None
        return self.certificate_of(margins, self.prediction, eps, search, reasoning, tried)

    def certificate_of(
        self,
        margins: Callable[..., Tensor],
        prediction: Tensor,
        eps: float,
        search: bool,
        reasoning: str | None,
        tried: Tensor | None = None,
    ) -> Certificate:
        """`margins(rows, eps, stages)` must be positive for a prediction to hold.

        The search never sees eps, so a sample has one radius whichever budget is asked for.
        """
        owner = self.certifier
        eps = check_budget(eps)
        rows = torch.arange(len(prediction), device=prediction.device)
        radius = self.scores.new_zeros(rows.shape)
        if search:
            certified = torch.zeros_like(rows, dtype=torch.bool)
            for count, stage in enumerate(owner.stages, 1):  # each goes on from the last's radius
                bound = functools.partial(margins, stages=count)
                certified |= holds(at_start := bound(rows, radius))
                radius = largest_radius(bound, radius, at_start, stage.search_steps)
            certified &= radius >= eps
        else:
            budgets = radius + eps
            budgets = budgets if tried is None else budgets.fmax(tried).clamp_max(MAX_BUDGET)
            certified = holds(margins(rows, budgets, None))
            radius = budgets.where(certified, 0)
        if (confidence := owner.stages[0].confidence) is not None:
            prediction = prediction.where(holds(margins(rows, radius * 0, None)), ABSTAIN)
        how = owner.threat.norm, eps, owner.name, reasoning, confidence
        covers = schema.covers(confidence is not None) if (schema := owner.threat.schema) else None
        return Certificate(prediction, radius, certified, *how, covers=covers)


def certify(
    model: nn.Module,
    x: Tensor,
    norm: str | Threat = "linf",
    eps: float = 0.0,
    *,
    units: GivenUnits = None,
    certifier: str | None = None,
    reasoning: str | None = None,
    branches: int = 0,
    faults: int = 0,
    category_changes: int | None = None,
    search: bool = True,
) -> Certificate:
    """Certify `model` on the batch x against changes of at most eps.

    `model` is a `Classifier`, or any module that `convert` takes, which is certified in its own
    dtype. With `units`, one a feature, the norm is that of change / units. They default to those
    that the model was trained in, and "raw" counts x's own. `certifier` bounds the sensors, and
    defaults to the model's own; "interval+crown" takes the better of two. `reasoning` is "exact" or
    "lagrangian", and defaults to the tightest that is affordable; `branches` tightens the latter.
    The certificate also holds if any `faults` sensors give arbitrary logits. Without `search` only
    eps is tried, so each radius is eps or 0.

    For a model that was trained on a table, it also holds for any value of a missing (NaN) cell in
    the training range, and if `category_changes` categories change, by default as many as in
    training.
    """
    check_budget(eps)
    options = {"certifier": certifier, "reasoning": reasoning, "branches": branches}
    options |= {"category_changes": category_changes}
    once = ModelCertifier(model, x, norm, units=units, faults=faults, **options)  # type: ignore[arg-type]
    return once(x, eps, search=search)


def possible_classes(
    model: nn.Module, x: Tensor, norm: str | Threat = "linf", eps: float = 0.0, **options: Any
) -> PossibleClasses:
    """The classes that a change of at most eps may lead to, and what the rules say of them all.

    `options` are `units`, `certifier`, `reasoning`, `branches`, `faults` and `category_changes`,
    as in `certify`.
    """
    eps, certifier = check_budget(eps), ModelCertifier(model, x, norm, **options)
    with torch.inference_mode(False), torch.no_grad():
        batch = certifier.prepare(x)
        possible = batch.possible(batch.scores.new_full((len(x),), eps))
    hierarchy = certifier.model.hierarchy(possible.shape[1])
    said = hierarchy.atoms, hierarchy.holding(possible), hierarchy.finest(possible)
    how = certifier.threat.norm, eps, certifier.stages[0].confidence
    return PossibleClasses(batch.prediction, possible, *said, *how)


def layer_constants(model: nn.Module, x: Tensor, norm: str = "linf") -> list[tuple[str, float]]:
    """Each frozen layer's name and proven Lipschitz constant in `norm`, on inputs shaped like x."""
    norm = Threat(norm).norm
    network = as_classifier(model).network
    run(network, x[:1])  # names a layer that does not fit
    pairs = zip(network, gains_along(network, x), strict=True)
    return [(type(layer).__name__, float(getattr(gain, norm))) for layer, gain in pairs]
