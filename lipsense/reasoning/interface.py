"""Clipping, thresholding and masking of sensor logits: the paper's defence against attacks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from lipsense.errors import InputError
from lipsense.reasoning.knowledge_base import MAX_LOGIT, KnowledgeBase

MAX_MASKED_SENSORS = 17  # certifying a mask lists every joint reading
_TIE = 1e-6


@dataclass(frozen=True)
class Interface:
    """No sensor gives more evidence than a logit of ±`limit`.

    With a `threshold` (the paper's w) a sensor is Boolean: it gives +limit if its probability is
    above that, else -limit. An input whose joint probability is under `floor` (d) is flagged. With
    `mask`, the sensor that lowers that probability most is then ignored.
    """

    limit: float = 3.0
    threshold: float | None = None
    floor: float = 0.0
    mask: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.limit <= MAX_LOGIT:
            raise InputError(f"the interface's limit must be positive and finite: {self.limit}")
        if not (0 <= self.floor <= 1 and (self.threshold is None or 0 < self.threshold < 1)):
            raise InputError("the interface's threshold and floor must be probabilities")
        if self.mask and not (self.threshold and self.floor):
            raise InputError(
                "masking needs Boolean sensors and flags: give a threshold and a floor"
            )

    def readings(self, logits: Tensor) -> Tensor:
        """Clipped or thresholded logits, monotone in each. A threshold passes gradients through."""
        logits = logits.double()
        if self.threshold is None:
            return logits.clamp(-self.limit, self.limit)
        above = logits > math.log(self.threshold / (1 - self.threshold))
        return (2 * above.double() - 1) * self.limit + (logits - logits.detach())

    def evidence(self, kb: KnowledgeBase, logits: Tensor) -> Tensor:
        """The readings, after any masking."""
        readings = self.readings(logits)
        if not self.mask:
            return readings
        log_joint, harm = _agreement(kb, readings.detach())
        chosen = F.one_hot(harm.argmax(1), len(kb.sensors)).bool()
        return readings * ~(chosen & (log_joint < math.log(self.floor))[:, None])

    def flagged(self, kb: KnowledgeBase, logits: Tensor) -> Tensor:
        log_joint = _agreement(kb, self.readings(logits).detach())[0]
        return log_joint < (math.log(self.floor) if self.floor else -math.inf)

    def outcomes(self, kb: KnowledgeBase, readings: Tensor) -> tuple[Tensor, Tensor]:
        """Every result that masking could give for these readings, and the row that each is for.

        Rounding could break a near tie either way, so both ways count.
        """
        log_joint, harm = _agreement(kb, readings)
        tie = _TIE + kb.rounding(readings.new_tensor(self.limit)) * (1 + self.limit)
        over = (log_joint - math.log(self.floor))[:, None]
        masked = (over < tie) & (harm > harm.amax(1, keepdim=True) - tie)
        rows, choice = torch.cat([masked, over > -tie], 1).nonzero().T
        return readings[rows] * (1 - F.one_hot(choice, len(kb.sensors) + 1)[:, :-1]), rows


def _agreement(kb: KnowledgeBase, readings: Tensor) -> tuple[Tensor, Tensor]:
    """The log probability that a world drawn from the rules and a draw from each sensor all agree,
    and how much each sensor lowers it, to first order."""
    total, marginals = kb.tree.infer(kb.spread(readings))
    prior = kb.tree.total(kb.spread(readings.new_zeros(1, len(kb.sensors))))
    gradient = marginals[:, kb.columns] - readings.sigmoid()
    return total - prior + F.logsigmoid(-readings).sum(1), -readings * gradient
