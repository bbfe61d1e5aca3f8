"""Hardening G0: adversarial training, which also makes ROME's experts, and the rival defences."""

import copy
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from rome_bridge.channel import Reception
from rome_bridge.jammers import Agent, Generated, Jammer, UniversalPgd
from rome_bridge.levels import MIDDLE, SPAN, uniform
from rome_bridge.models.generator import Generator
from rome_bridge.models.networks import ResNet
from rome_bridge.training.attackers import untrained_generator
from rome_bridge.training.context import TrainingContext


def _agent(model: ResNet, start: ResNet, context: TrainingContext) -> Agent:
    """Its universal half attacks `start`, the G0 that a jammer is taken to know."""

    def scores(signal: Tensor) -> Tensor:  # the attack's passes must not move the statistics
        found = model.eval()(signal)
        model.train()
        return found

    ceiling = max(context.ceiling, MIDDLE)
    universal = UniversalPgd(start, context.threat, ceiling)
    return Agent(scores, context.threat, context.preset.agent_steps, universal, ceiling)


def adversarial_training(
    start: ResNet,
    context: TrainingContext,
    span: tuple[float, float],
    known: Generator | None = None,
) -> ResNet:
    """Equation 12 at PSRs within `span`, against PGD or against a `known` generator."""
    model = copy.deepcopy(start).requires_grad_()
    jammer = Generated(known, context.threat) if known else _agent(model, start, context)

    def loss(reception: Reception, labels: Tensor) -> Tensor:
        with torch.no_grad():
            jammed = jammer(reception, labels, uniform(len(labels), span, labels.device))
        return F.cross_entropy(model(jammed), labels)

    context.fit([model], loss, context.preset.defence_samples, "adversarial training")
    return model


def sem_mixed(start: ResNet, context: TrainingContext, pgm: Generator) -> ResNet:
    """A third of each batch is clean, a third under the PGM and a third under PGD."""
    model = copy.deepcopy(start).requires_grad_()
    jammers: list[Jammer] = [Generated(pgm, context.threat), _agent(model, start, context)]

    def loss(reception: Reception, labels: Tensor) -> Tensor:
        signal, psr_db = reception.received.clone(), uniform(len(labels), SPAN, labels.device)
        for first, jammer in enumerate(jammers):
            rows = slice(first, None, 3)
            with torch.no_grad():
                signal[rows] = jammer(reception[rows], labels[rows], psr_db[rows])
        return F.cross_entropy(model(signal), labels)

    context.fit([model], loss, context.preset.defence_samples, "SemMixed")
    return model


def gan_inspired(start: ResNet, context: TrainingContext) -> ResNet:
    """A generator learns to fool the classifier and to evade a two-class detector, while both of
    those learn against it."""
    model = copy.deepcopy(start).requires_grad_()
    detector = ResNet(start.channels, start.width, 2)
    jammer = Generated(untrained_generator(context, anticipates=False), context.threat)

    def loss(reception: Reception, labels: Tensor) -> Tensor:
        attacked = torch.rand(len(labels), device=labels.device) < 0.5
        psr_db = uniform(len(labels), SPAN, labels.device).where(attacked, -math.inf)
        signal = jammer(reception, labels, psr_db)
        signal = 2 * signal.detach() - signal  # the same value, with the gradient reversed
        noticed = F.cross_entropy(detector(signal), attacked.long())
        return F.cross_entropy(model(signal), labels) + 0.1 * noticed

    modules = [model, detector, jammer.generator]
    context.fit(modules, loss, context.preset.defence_samples, "GAN-inspired")
    return model
