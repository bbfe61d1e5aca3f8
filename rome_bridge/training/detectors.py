"""Training detectors to name the jammer's power level."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from lipsense.data import Dataset, Split
from rome_bridge.channel import Reception
from rome_bridge.jammers import Agent, Generated, UniversalPgd
from rome_bridge.levels import MIDDLE, Levels
from rome_bridge.models.detector import PowerDetector
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.models.generator import Generator
from rome_bridge.training.context import TrainingContext


def _agent(experts: Ensemble, context: TrainingContext) -> Agent:
    """Its PGD attacks an expert picked at random, and its universal half attacks the first."""
    members, threat = experts.members, context.threat

    def any_expert(signal: Tensor) -> Tensor:
        return members[int(torch.randint(len(members), ()))].surrogate(signal, 32)

    universal = UniversalPgd(lambda signal: members[0].surrogate(signal, 32), threat, MIDDLE)
    return Agent(any_expert, threat, context.preset.agent_steps, universal)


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

    def loss(reception: Reception, labels: Tensor) -> Tensor:
        drawn = torch.randint_like(labels, len(levels))
        with torch.no_grad():
            jammed = jammer(reception, labels, levels.draw(drawn))
        return F.cross_entropy(receiver.inspect(jammed)[1], drawn)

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
