"""Chooses how much of the vote the detector may move, so that the ensemble stays certifiable.

Around an unjammed signal no bound can show that the detector will notice a jammer, so the worst
weighting gives the detector's whole share to the weakest expert. One expert therefore keeps a fixed
minimum weight, the reserve, which limits how far a fooled detector can shift the vote.
"""

import itertools
import math

import torch
from torch import Tensor

from lipsense.bounds.margins import probability_margins
from lipsense.bounds.search import holds
from lipsense.model import Classifier
from rome_bridge.certification import PreparedReceiver, ReceiverCertifier
from rome_bridge.levels import GRID
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.training.context import TrainingContext
from rome_bridge.voting import vote_margins, weight_bounds

_SAMPLES = 1000
_RESERVES = (0.0, 0.3, 0.55, 0.75)
_SHARPENINGS = (1.0, 4.0, 16.0, 64.0)
_CLEAN_WORTH = 2  # a point of clean accuracy, in points of certified accuracy
_RESERVE_COST = 0.01  # among near equals, prefer the one that leaves the detector more


def _unit_sharpness(model: Classifier, signal: Tensor) -> float:
    """The factor that makes the median gap between the two best scores 3."""
    best, second = model(signal).topk(2).values.T
    return 3 / max((best - second).median().item(), 1e-6)


@torch.no_grad()
def balance(
    experts: list[Classifier], detector: Classifier, certifier: str, context: TrainingContext
) -> Ensemble:
    """Picks the ensemble whose clean and certified accuracies are closest to its best expert's."""
    reception, labels = context.draw(_SAMPLES)
    *units, focus = (_unit_sharpness(model, reception.received) for model in (*experts, detector))
    how = Ensemble(experts, detector), reception.received, certifier, context.threat
    prepared = PreparedReceiver(ReceiverCertifier.build(*how), reception)
    powers = [-math.inf, *GRID[::2]]
    bounds = (prepared.margin_bounds(labels, psr_db) for psr_db in powers)
    margins, gaps = map(torch.cat, zip(*bounds, strict=True))
    weights = weight_bounds(gaps * focus)
    scaled = margins * margins.new_tensor(units)[:, None]
    leads = {factor: probability_margins(scaled * factor) for factor in _SHARPENINGS}

    def accuracy(found: Tensor) -> Tensor:
        return holds(found).view(len(powers), -1).double().mean(1)

    best = torch.stack([accuracy(each) for each in margins.unbind(1)]).amax(0)

    def candidate(anchor: int, held: float, own: float, others: float) -> tuple[float, Ensemble]:
        indices = range(len(experts))
        reserve = [held * (index == anchor) for index in indices]
        factors = [own if index == anchor else others for index in indices]
        chosen = torch.stack([leads[factor][:, i] for i, factor in enumerate(factors)], 1)
        short = best - accuracy(vote_margins(chosen, weights, reserve, 1 - held))
        cost = _CLEAN_WORTH * short[0] + short[1:].max() + short.mean() + _RESERVE_COST * held
        sharpness = [unit * factor for unit, factor in zip(units, factors, strict=True)]
        return cost.item(), Ensemble(experts, detector, reserve, sharpness, focus)

    choices = itertools.product(range(len(experts)), _RESERVES, _SHARPENINGS, _SHARPENINGS[:2])
    return min(itertools.starmap(candidate, choices), key=lambda pair: pair[0])[1]
