"""Training the generators: the PG, the PGM and the APG."""

from torch import Tensor
from torch.nn import functional as F

from rome_bridge.channel import Reception
from rome_bridge.jammers import Generated
from rome_bridge.levels import Levels, uniform
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.models.generator import Generator
from rome_bridge.training.context import TrainingContext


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


def receiver_loss(receiver: Ensemble, signal: Tensor, labels: Tensor, levels: Tensor) -> Tensor:
    """Equation 16: the cross-entropies of the experts' mean logits and of the detector.

    The second is capped, or a jammer would spend all its power on a detector it has already fooled.
    """
    votes, level_logits = receiver.inspect(signal)
    evasion = F.cross_entropy(level_logits, levels, reduction="none").clamp_max(3)
    return F.cross_entropy(votes.mean(1), labels) + evasion.mean()


def train_worst_case(receiver: Ensemble, levels: Levels, context: TrainingContext) -> Generator:
    """An APG that knows every expert and the detector."""
    jammer = Generated(untrained_generator(context, anticipates=True), context.threat)
    receiver.requires_grad_(False)

    def loss(reception: Reception, labels: Tensor) -> Tensor:
        drawn = labels.clone().random_(1, len(levels))
        return -receiver_loss(
            receiver, jammer(reception, labels, levels.draw(drawn)), labels, drawn
        )

    context.fit(
        [jammer.generator], loss, context.preset.generator_samples, "worst-case APG", untrained=True
    )
    return jammer.generator
