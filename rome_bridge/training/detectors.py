"""Training detectors to name the jammer's power level."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from lipsense.data import Dataset, Split
from rome_bridge.channel import Reception
from rome_bridge.jammers import Agent, Generated, UniversalPgd, ascend
from rome_bridge.levels import MIDDLE, Levels
from rome_bridge.models.detector import PowerDetector
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.models.generator import Generator
from rome_bridge.training.context import TrainingContext

_HARDENED = 0.15  # the share of batches whose agent attacks the detector too


def _agent(experts: Ensemble, context: TrainingContext) -> Agent:
    """Its PGD attacks an expert picked at random, and its universal half attacks the first."""
    members, threat = experts.members, context.threat

    def any_expert(signal: Tensor) -> Tensor:
        return members[int(torch.randint(len(members), ()))].surrogate(signal, 32)

    universal = UniversalPgd(lambda signal: members[0].surrogate(signal, 32), threat, MIDDLE)
    return Agent(any_expert, threat, context.preset.agent_steps, universal)


def _receiver_loss(receiver: Ensemble, signal: Tensor, labels: Tensor, levels: Tensor) -> Tensor:
    """Equation 16: the cross-entropies of the experts' mean logits and of the detector.

    The second is capped, or a jammer would spend all its power on a detector it has already fooled.
    """
    votes, level_logits = receiver.inspect(signal)
    evasion = F.cross_entropy(level_logits, levels, reduction="none").clamp_max(3)
    return F.cross_entropy(votes.mean(1), labels) + evasion.mean()


def train_detector(
    experts: Ensemble, levels: Levels, context: TrainingContext, known: Generator | None = None
) -> PowerDetector:
    """Algorithm 1, against PGD or a `known` generator. Each sample draws its own level, because
    batch norm would erase a level that a whole batch shared."""
    preset, threat = context.preset, context.threat
    width, blocks = preset.baseline.expert_width, preset.detector_blocks
    detector = PowerDetector(context.shape[0], width, blocks, len(levels))
    receiver = Ensemble(experts.requires_grad_(False).members, detector)
    jammer = Generated(known, threat) if known else _agent(experts, context)

    @torch.no_grad()
    def jam(reception: Reception, labels: Tensor, drawn: Tensor) -> Tensor:
        psr_db = levels.draw(drawn)
        if known or torch.rand(()) > _HARDENED:
            return jammer(reception, labels, psr_db)
        detector.eval()
        jammed = ascend(
            lambda signal: _receiver_loss(receiver, signal, labels, drawn),
            reception,
            threat,
            psr_db,
            preset.agent_steps,
        )
        detector.train()
        return jammed

    def loss(reception: Reception, labels: Tensor) -> Tensor:
        drawn = torch.randint_like(labels, len(levels))
        return F.cross_entropy(receiver.inspect(jam(reception, labels, drawn))[1], drawn)

    context.fit([detector], loss, preset.detector_samples, "detector", untrained=True)
    return detector


@torch.no_grad()
def level_examples(experts: Ensemble, levels: Levels, context: TrainingContext) -> Dataset:
    """Jammed signals with their levels as labels, on which a sensing backend learns to detect."""
    signals, drawn, agent = [], [], _agent(experts, context)
    for _ in range(math.ceil(min(context.preset.detector_samples, 30_000) / 250)):
        reception, labels = context.draw(250)
        drawn.append(torch.randint_like(labels, len(levels)))
        signals.append(agent(reception, labels, levels.draw(drawn[-1])))
    split = Split(torch.cat(signals), torch.cat(drawn))
    return Dataset("levels", split, split[:0], [f"L{i}" for i in range(len(levels))], domain=None)
