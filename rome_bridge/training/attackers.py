"""Training the generators: the PG, the PGM and the APG."""

import copy
import math

from torch import Tensor
from torch.nn import functional as F

from rome_bridge.channel import Reception
from rome_bridge.jammers import Generated
from rome_bridge.levels import SPAN, uniform
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.models.generator import Generator
from rome_bridge.training.context import TrainingContext

_SOFTNESS = 0.3  # in log odds, of the worst case's smooth count of right answers


def untrained_generator(context: TrainingContext, anticipates: bool) -> Generator:
    sizes, width = context.preset.baseline, context.preset.generator_width
    if width is None and not context.images.layout.symbols:
        return Generator(
            list(context.images.train.x.shape[1:]), sizes.stem, sizes.stages, anticipates
        )
    (channels, *size), width = context.shape, width or sizes.stem
    return Generator([3, *size], width, [(width, 1, 1), (channels, 1, 1)], anticipates)


def train_generator(
    victim: Ensemble, context: TrainingContext, span: tuple[float, float], anticipates: bool
) -> Generator:
    """Maximise the victim's cross-entropy at PSRs within `span` (equation 7)."""
    jammer = Generated(untrained_generator(context, anticipates), context.threat)
    victim.requires_grad_(False)

    def loss(reception: Reception, labels: Tensor) -> Tensor:
        jammed = jammer(reception, labels, uniform(len(labels), span, labels.device))
        return -F.nll_loss(victim.surrogate(jammed, 128), labels)

    context.fit(
        [jammer.generator], loss, context.preset.generator_samples, "generator", untrained=True
    )
    return jammer.generator


def train_worst_case(receiver: Ensemble, start: Generator, context: TrainingContext) -> Generator:
    """An APG that knows every expert and the detector. It goes on from the general APG, `start`.

    It lowers a smooth count of the ensemble's right answers. Equation 16 would spend power on
    hiding, and on experts whose votes the detector has already discounted.
    """
    jammer = Generated(copy.deepcopy(start).requires_grad_(), context.threat)
    receiver.requires_grad_(False)

    def loss(reception: Reception, labels: Tensor) -> Tensor:
        jammed = jammer(reception, labels, uniform(len(labels), SPAN, labels.device))
        scores = receiver.surrogate(jammed)
        own = F.one_hot(labels, scores.shape[1]).bool()
        lead = (scores * own).sum(1) - scores.masked_fill(own, -math.inf).amax(1)
        return (lead / _SOFTNESS).sigmoid().mean()

    samples = context.preset.generator_samples
    context.fit([jammer.generator], loss, samples, "worst-case APG")
    return jammer.generator
