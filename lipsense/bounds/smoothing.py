"""The `smoothing` certifier: Clopper-Pearson intervals for smoothed sensors."""

import math

import torch
from torch import Tensor

from lipsense.bounds.base import Certifier
from lipsense.errors import InputError
from lipsense.layers import MajorityVote, Smoothed
from lipsense.layers.smoothed import LOGIT_LIMIT
from lipsense.network import freeze, run
from lipsense.network.registry import type_of
from lipsense.specification import Box, LogitBounds


class Smoothing(Certifier):
    """All the bounds of one sample hold together, at the layer's confidence."""

    def set_up(self, example: Tensor) -> None:
        network, norm = self.network, self.threat.norm
        if len(network) != 1 or not isinstance(layer := network[0], Smoothed):
            raise InputError("the network must be one Smoothed layer")
        for base, x in type_of(layer).paths(layer, torch.cat([example] * 2)):
            run(freeze(base), x)  # refuses one that would mix the draws
        if isinstance(layer, MajorityVote):
            layer.check_base(example)
        self.layer, self.confidence = layer, layer.confidence
        risk = layer.certificate_risk(layer.count(example[:0], 1, "shape").shape[1])
        if layer.samples <= -math.log2(risk):
            raise InputError(
                f"{layer.samples} samples cannot certify anything at confidence {layer.confidence}:"
                f" even a unanimous vote needs {math.floor(-math.log2(risk)) + 1} of them"
            )
        # An l-infinity ball of radius eps lies inside the l2 ball of radius eps * sqrt(inputs).
        self.slope = (math.sqrt(example.numel()) if norm == "linf" else 1) / layer.sigma
        self.slope *= self.largest_unit

    def prepare(self, x: Tensor, logits: Tensor) -> Tensor:
        layer = self.layer
        counts = layer.count(x, layer.samples, "certificate")  # not the draws that chose the class
        return torch.stack(layer.certificate_bounds(counts, logits), 1)

    def bounds(self, prepared: Tensor, eps: Tensor) -> LogitBounds:
        reach = self.slope * eps[:, None]
        ends = prepared[:, 0] - reach, prepared[:, 1] + reach
        return Box(*(end.clamp(-LOGIT_LIMIT, LOGIT_LIMIT) for end in ends))
