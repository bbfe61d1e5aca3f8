"""`certify`: the proof that a prediction holds within a budget."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lipsense import bounds
from lipsense.bounds.interval import propagate
from lipsense.devices import clock
from lipsense.errors import InputError
from lipsense.layers import Regions, Smoothed
from lipsense.model import Classifier, as_classifier
from lipsense.network import freeze, run
from lipsense.reasoning.odds import Method
from lipsense.search import Margins, holds, largest_radius
from lipsense.threat import GivenUnits, check_budget, checked_units

ABSTAIN = -1


@dataclass(frozen=True)
class Certificate:
    """One entry a sample. No input within `radius` of a sample changes its `prediction`.

    `certified` says that the radius reaches `eps`. A radius of 0 proves nothing. `confidence` is
    None for a proof; a probabilistic certifier predicts -1 where it abstains.
    """

    prediction: Tensor
    radius: Tensor
    certified: Tensor
    norm: str
    eps: float
    certifier: str
    reasoning: str | None
    confidence: float | None
    search_seconds: float  # the part of the call that went on radii, beyond the answer at eps


def default_certifier(model: Classifier, norm: str) -> str:
    if any(isinstance(layer, Smoothed) for layer in model.network):
        return "smoothing"
    if model.settings.get("norm") == norm and "certifier" in model.settings:
        return model.settings["certifier"]
    return "interval" if norm == "linf" else "radius"


def _gives_probabilities(network: nn.Sequential, example: Tensor) -> bool:
    if not set(map(type, network.modules())) & {Regions, Smoothed}:
        everywhere = torch.full_like(example, 1e30, dtype=torch.float64)
        lower, upper = propagate(network, -everywhere, everywhere)
        return bool(((lower > -1e-6) & (upper < 1 + 1e-6)).all())
    if isinstance(first := network[0], Regions):
        parts = map(_gives_probabilities, map(freeze, first.networks), first.crops(example))
        return all(parts) if first.summed else any(parts)
    return isinstance(last := network[-1], Smoothed) and _gives_probabilities(
        freeze(last.base), run(network[:-1], example)
    )


def check_logits(model: Classifier, example: Tensor) -> None:
    """A lone output, a sensor and a smoothed vote decide at 0, where a probability says yes."""
    kinds = set(map(type, model.network.modules()))
    if (
        kinds & {nn.Hardtanh, nn.Sigmoid, nn.Tanh}
        and (Smoothed in kinds or model.reasoner or model.logits(example).shape[1] == 1)
        and _gives_probabilities(model.network, example)
    ):
        raise InputError(
            "the network's outputs lie in [0, 1], and each must be a logit; "
            "lipsense.convert drops a last sigmoid"
        )


def by_class(classes: Tensor, chosen: Tensor, size: int) -> Iterator[tuple[int, Tensor]]:
    """The chosen rows in batches of one class, because those share their matrix C."""
    for y in classes[chosen].unique().tolist():
        for rows in (chosen & (classes == y)).nonzero()[:, 0].split(size):
            yield y, rows


class Sensing:
    """One batch under one certifier, ready to bound its margins at any budget."""

    def __init__(
        self,
        model: nn.Module,
        x: Tensor,
        norm: str,
        certifier: str | None,
        units: GivenUnits = None,
    ) -> None:
        self.model = model = as_classifier(model, x)
        model.check_inputs(x)
        model.check_weights()
        x = x.clone() if x.is_inference() else x
        self.norm, self.certifier = norm, certifier or default_certifier(model, norm)
        example, logits = x[:1] if len(x) else x.new_zeros(1, *x.shape[1:]), model.logits(x)
        check_logits(model, example)
        threat = norm, model.domain, checked_units(units, model.settings.get("units"), x)
        engines = [
            bounds.create(n, model.network, example, *threat) for n in self.certifier.split("+")
        ]
        self.engine, self._stages = engines[0], [(e, e.prepare(x, logits)) for e in engines]
        self.scores = model.decide(logits)
        self.sane = self.scores.isfinite().all(1) & logits.isfinite().all(1)

    def margins(self, rows: Tensor, eps: Tensor, classes: Tensor, **options: Any) -> Tensor:
        """[rows, classes - 1]: lower bounds on the score of classes[row] minus each other one.

        Each certifier after the first bounds only the rows that are still unproven.
        """
        found = eps.new_full((len(rows), self.scores.shape[1] - 1), torch.nan)
        wanted, unproven = classes[rows], self.sane[rows]
        for engine, prepared in self._stages:
            for y, part in by_class(wanted, unproven, engine.batch_size):
                reach = engine.bounds(prepared[rows[part]], eps[part])
                found[part] = found[part].fmax(self.model.margins(reach, y, **options))
            unproven = unproven & ~holds(found)
        return found

    def certificate(
        self, margins: Margins, prediction: Tensor, eps: float, reasoning: str | None, search: bool
    ) -> Certificate:
        """`margins(rows, eps)` must be positive for a prediction to hold."""
        engine, device = self.engine, prediction.device
        rows = torch.arange(len(prediction), device=device)
        budget = self.scores.new_full(rows.shape, eps)
        at_eps, seconds = margins(rows, budget), 0.0
        certified = holds(at_eps)
        radius = budget * certified
        if search and engine.search_steps:
            start, self._stages = clock(device), self._stages[:1]  # the rest are too slow to search
            radius = largest_radius(margins, budget, at_eps, engine.search_steps)
            seconds = clock(device) - start
        if engine.confidence is not None:
            prediction = prediction.where(holds(margins(rows, budget * 0)) | certified, ABSTAIN)
        how = self.norm, eps, self.certifier, reasoning, engine.confidence, seconds
        return Certificate(prediction, radius, certified, *how)


@torch.inference_mode(False)  # auto_LiRPA needs ordinary tensors
@torch.no_grad()
def certify(
    model: nn.Module,
    x: Tensor,
    norm: str = "linf",
    eps: float = 0.0,
    *,
    units: GivenUnits = None,
    certifier: str | None = None,
    reasoning: str | None = None,
    branches: int = 0,
    faults: int = 0,
    search: bool = True,
) -> Certificate:
    """Certify `model` on the batch x against changes of at most eps, in x's own units.

    `model` is a `Classifier` or any module that `convert` takes. With `units`, one a feature,
    the norm is that of change / units; they default to those that the model was trained in, and
    "raw" counts the data's own. `certifier` bounds the sensors, and defaults to the model's
    own; "interval+crown" tries the second only where the first fails at eps. `reasoning` is "exact"
    or "lagrangian", and defaults to the tightest that is affordable; `branches` tightens the
    latter. The certificate also holds if any `faults` sensors give arbitrary logits. Without
    `search` only eps is tried, so each radius is eps or 0.
    """
    check_budget(norm, eps := float(eps))
    if not 0 <= faults < 1 << 31 or faults % 1:
        raise InputError(f"faults must be a number of sensors, got {faults}")
    asked = None if reasoning is None else Method(reasoning, branches)
    sensing = Sensing(model, x, norm, certifier, units)
    reasoner, prediction = sensing.model.reasoner, sensing.scores.argmax(1)
    method = (asked or Method(reasoner.best_method, branches)) if reasoner else None
    margins = functools.partial(sensing.margins, classes=prediction, method=method, faults=faults)
    return sensing.certificate(margins, prediction, eps, str(method) if method else None, search)
