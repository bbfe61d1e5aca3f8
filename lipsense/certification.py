"""`certify`: the proof that a prediction holds within a budget."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lipsense import bounds
from lipsense.bounds.base import Certifier
from lipsense.devices import clock
from lipsense.layers import Smoothed
from lipsense.model import Classifier, as_classifier
from lipsense.reasoning.odds import check_method
from lipsense.search import holds, largest_radius
from lipsense.threat import check_budget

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


def _margins(
    model: Classifier,
    certifier: Certifier,
    method: str | None,
    y: int,
    prepared: Tensor,
    rows: Tensor,
    eps: Tensor,
) -> Tensor:
    return model.margins(certifier.bounds(prepared[rows], eps), y, method)


@torch.inference_mode(False)  # auto_LiRPA needs ordinary tensors
@torch.no_grad()
def certify(
    model: nn.Module,
    x: Tensor,
    norm: str = "linf",
    eps: float = 0.0,
    *,
    certifier: str | None = None,
    reasoning: str | None = None,
    search: bool = True,
) -> Certificate:
    """Certify `model` on the batch x against changes of at most eps, in x's own units.

    `model` is a `Classifier` or an `nn.Sequential`. `certifier` bounds the sensors, and defaults
    to the model's own. `reasoning` is "exact" or "lagrangian", and defaults to the tightest that
    is affordable. Without `search` only eps is tried, so each radius is eps or 0.
    """
    check_budget(norm, eps := float(eps))
    model = as_classifier(model)
    model.check_inputs(x)
    x = x.clone() if x.is_inference() else x
    model.check_weights()
    if reasoning is not None:
        check_method(reasoning)
    method = (reasoning or model.reasoner.best_method) if model.reasoner else None
    name = certifier or default_certifier(model, norm)
    example = x[:1] if len(x) else x.new_zeros(1, *x.shape[1:])
    logits = model.logits(x)
    engine = bounds.create(name, model.network, example, norm, model.domain)

    scores = model.decide(logits)
    prediction, sane = scores.argmax(1), scores.isfinite().all(1) & logits.isfinite().all(1)
    prepared = engine.prepare(x, logits)
    radius, certified = logits.new_zeros(len(x)), torch.zeros_like(sane)
    decided, search_seconds = torch.ones_like(sane), 0.0
    for y in prediction[sane].unique().tolist():  # samples of one class share their matrix C
        for members in (sane & (prediction == y)).nonzero()[:, 0].split(engine.batch_size):
            margins = functools.partial(_margins, model, engine, method, y, prepared[members])
            rows = torch.arange(len(members), device=x.device)
            budget = logits.new_full((len(members),), eps)
            at_eps = margins(rows, budget)
            certified[members] = holds(at_eps)
            radius[members] = budget * holds(at_eps)
            if search and engine.search_steps:
                start = clock(x.device)
                radius[members] = largest_radius(margins, budget, at_eps, engine.search_steps)
                search_seconds += clock(x.device) - start
            if engine.confidence is not None:
                decided[members] = holds(margins(rows, budget * 0)) | certified[members]
    prediction = prediction.where(decided, ABSTAIN)
    return Certificate(
        prediction, radius, certified, norm, eps, name, method, engine.confidence, search_seconds
    )
