"""The `smoothing` certifier: Clopper-Pearson intervals for smoothed sensors."""

import math

import torch
from scipy.stats import beta
from torch import Tensor

from lipsense.bounds.base import Certifier
from lipsense.errors import InputError
from lipsense.layers import Smoothed
from lipsense.layers.smoothed import LOGIT_LIMIT
from lipsense.network import freeze, run
from lipsense.specification import Box, LogitBounds


def least_probability(counts: Tensor, draws: int, risk: float) -> Tensor:
    """The Clopper-Pearson lower bound, which is wrong with probability at most `risk`."""
    hits = counts.cpu().numpy()
    bound = torch.from_numpy(beta.ppf(risk, hits.clip(1), draws - hits + 1)).to(counts)
    return bound.where(counts > 0, 0)


class Smoothing(Certifier):
    """Both ends of every sensor's interval hold together, at the layer's confidence."""

    def set_up(self, example: Tensor) -> None:
        network, norm = self.network, self.norm
        if len(network) != 1 or not isinstance(layer := network[0], Smoothed):
            raise InputError("the network must be one Smoothed layer")
        run(freeze(layer.base), torch.cat([example] * 2))  # refuses one that would mix the draws
        self.layer, self.confidence = layer, layer.confidence
        self.risk = (1 - layer.confidence) / (2 * layer.count(example, 1, seed=0).shape[1])
        if layer.samples <= -math.log2(self.risk):
            raise InputError(
                f"{layer.samples} samples cannot certify anything at confidence {layer.confidence}:"
                f" even a unanimous vote needs {math.floor(-math.log2(self.risk)) + 1} of them"
            )
        # An l-infinity ball of radius eps lies inside the l2 ball of radius eps * sqrt(inputs).
        self.slope = (math.sqrt(example.numel()) if norm == "linf" else 1) / layer.sigma
        self.slope *= self.largest_unit

    def prepare(self, x: Tensor, logits: Tensor) -> Tensor:
        draws = self.layer.samples
        counts = self.layer.count(x, draws, seed=1)  # not the draws that chose the prediction
        both = torch.stack([counts, draws - counts], 1)
        return torch.special.ndtri(least_probability(both, draws, self.risk))

    def bounds(self, prepared: Tensor, eps: Tensor) -> LogitBounds:
        ends = (prepared - self.slope * eps[:, None, None]).clamp(-LOGIT_LIMIT, LOGIT_LIMIT)
        return Box(ends[:, 0], -ends[:, 1])
