"""The receiver: experts whose probabilities a detector mixes."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.model import Classifier, as_classifier
from lipsense.network import CHUNK
from rome_bridge.models.detector import PowerDetector
from rome_bridge.models.networks import Part

ScoresOf = Callable[[Classifier], Tensor]


class Ensemble(Part):
    """Signals -> float64 log p_E [batch, classes], in train and eval mode alike.

        p_E = sum_i w_i softmax(sharpness_i * expert_i(y))
        w = reserve + (1 - sum(reserve)) softmax(focus * detector(y))

    The defaults give the paper's equation 11. `reserve` is the part of the vote that the detector
    cannot move; without a detector it is all of it, and defaults to equal weights.
    """

    stored = ("experts", "detector", "reserve", "sharpness", "focus")

    def __init__(
        self,
        experts: Sequence[nn.Module],
        detector: nn.Module | None = None,
        reserve: Sequence[float] | None = None,
        sharpness: Sequence[float] | None = None,
        focus: float = 1.0,
    ) -> None:
        super().__init__()
        if not (count := len(experts)):
            raise InputError("an ensemble needs at least one expert")
        self.experts = nn.ModuleList(map(as_classifier, experts))
        if detector is not None and type(detector) is not PowerDetector:
            detector = as_classifier(detector)
        self.detector, self.focus = detector, float(focus)
        if reserve is None:
            reserve = [1 / count if detector is None else 0] * count
        self.reserve = [float(weight) for weight in reserve]
        self.sharpness = [float(s) for s in ([1] * count if sharpness is None else sharpness)]
        if not len(self.reserve) == len(self.sharpness) == count:
            raise InputError(f"reserve and sharpness need one value for each of {count} experts")
        if not all(0 < value < math.inf for value in (*self.sharpness, self.focus)):
            raise InputError("sharpness and focus must be positive and finite")
        spare = 1 - sum(self.reserve)
        if not (min(self.reserve) >= 0 and spare > -1e-9 and (detector or spare < 1e-9)):
            raise InputError(
                "reserve must hold weights that sum to 1, or with a detector to at most 1"
            )
        self.eval()

    @property
    def share(self) -> float:
        """The detector's part of the vote."""
        return max(1 - sum(self.reserve), 0.0) if self.detector else 0.0

    @property
    def members(self) -> list[Classifier]:
        """The experts, with their type."""
        members = [expert for expert in self.experts if isinstance(expert, Classifier)]
        if not len(members) == len(self.experts) == len(self.reserve) == len(self.sharpness):
            raise InputError("to change the experts, build a new Ensemble")
        return members

    def train(self, mode: bool = True) -> "Ensemble":
        return super().train(False)  # batch statistics would let one sample sway another

    def expert(self, index: int) -> "Ensemble":
        """One expert as a receiver."""
        return Ensemble([self.members[index]], sharpness=[self.sharpness[index]])

    def uniform(self) -> "Ensemble":
        """The same experts, with equal weights in place of the detector."""
        return Ensemble(self.members, sharpness=self.sharpness)

    def forward(self, signal: Tensor) -> Tensor:
        return self.decide(signal, lambda model: model(signal))

    def surrogate(self, signal: Tensor, p: float = math.inf) -> Tensor:
        """The same in the weights' dtype. A small p takes the geometric mean of the votes, for an
        attack: in the true mean, a sure expert passes no gradient."""
        return self.decide(signal, lambda model: model.surrogate(signal, p), geometric=p < 128)

    def decide(self, signal: Tensor, scores_of: ScoresOf, geometric: bool = False) -> Tensor:
        votes = self.votes(scores_of)
        weights = self.weights(self.level_logits(signal, votes, scores_of))[..., None]
        if geometric:
            return (votes * weights).sum(1)
        return (votes + weights.clamp_min(1e-300).log()).logsumexp(1)

    def votes(self, scores_of: ScoresOf) -> Tensor:
        """[batch, experts, classes]: log probabilities."""
        scores = [scores_of(expert) for expert in self.members]
        if len({each.shape[1:] for each in scores}) > 1:
            raise InputError("the experts differ in their number of classes")
        gaps = _below_top(torch.stack(scores, 1))
        return (gaps * gaps.new_tensor(self.sharpness)[:, None]).log_softmax(2)

    def level_logits(self, signal: Tensor, votes: Tensor, scores_of: ScoresOf) -> Tensor:
        """[batch, experts]. They are finite whatever the detector does, so w is a weighting."""
        if self.detector is None:
            return votes.new_zeros(votes.shape[:2])
        if isinstance(self.detector, Classifier):
            logits = scores_of(self.detector)
        elif torch.compiler.is_exporting():  # chunks would limit the program's batch size
            logits = self.detector(signal, votes.exp()).double()
        else:
            parts = zip(signal.split(CHUNK), votes.exp().split(CHUNK), strict=True)
            logits = torch.cat([self.detector(*part) for part in parts]).double()
        if logits.shape != votes.shape[:2]:
            raise InputError(f"the detector must score {votes.shape[1]} levels, one an expert")
        return (_below_top(logits) * self.focus).nan_to_num()

    def weights(self, level_logits: Tensor) -> Tensor:
        return level_logits.new_tensor(self.reserve) + self.share * level_logits.softmax(1)

    def inspect(self, signal: Tensor) -> tuple[Tensor, Tensor]:
        """The `votes` and the `level_logits`, in the weights' dtype."""

        def scores_of(model: Classifier) -> Tensor:
            return model.surrogate(signal, math.inf)

        votes = self.votes(scores_of)
        return votes, self.level_logits(signal, votes, scores_of)


def _below_top(scores: Tensor) -> Tensor:
    """Scaling differences, and not the scores, keeps rounding relative to the differences."""
    return scores - scores.detach().amax(-1, keepdim=True)
