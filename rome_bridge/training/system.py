"""Every part of the system, trained when first asked for."""

import functools
import math
from collections.abc import Callable
from dataclasses import astuple, replace

from torch import nn

from lipsense import backends
from lipsense.backends.orthogonal import OrthogonalNet
from lipsense.data import Dataset
from lipsense.experiment.provenance import own_code, user_code
from lipsense.io.files import digest
from lipsense.model import Classifier
from lipsense.reasoning.decision import Reasoner
from lipsense.rules import reasoner_for
from lipsense.training import trainer
from rome_bridge.channel import Channel
from rome_bridge.levels import SPAN, Levels
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.models.generator import Generator
from rome_bridge.models.iq import Conv1dNet, OnIqRows, is_sequence
from rome_bridge.models.link import Link
from rome_bridge.models.networks import Baseline, ResNet
from rome_bridge.models.orthogonal import DenseOrthogonal, enclosing_l2
from rome_bridge.models.relu_experts import RELU_EXPERTS
from rome_bridge.presets import Preset
from rome_bridge.threat import Threat
from rome_bridge.training import attackers, defences, detectors, transmitters
from rome_bridge.training.balance import balance
from rome_bridge.training.context import TrainingContext
from rome_bridge.training.stages import Stages

RESNET, CONV1D, NOISE_TRAINED = "resnet", "conv1d", "noise-trained"
EXPERTS = 4
EXPERT_STAGES = "expert", "sensor"  # the paper's kind, and a sensing backend's


def sensor_backend(
    name: str, sensors: int, psr_db: float, shape: tuple[int, ...], threat: Threat, preset: Preset
) -> backends.Backend:
    """A sensing backend for signals of unit power, whose budget is the jammer's at `psr_db`."""
    eps = 10 ** (psr_db / 20) * threat.budget_at_0_db(math.prod(shape) // 2)
    task = backends.Task(shape, sensors, threat.norm, eps, preset.sensors, None, 0, math.sqrt(0.5))
    if name in RELU_EXPERTS:
        return RELU_EXPERTS[name](task)
    if name == CONV1D:
        return OnIqRows(Conv1dNet, task)
    if name == "orthogonal":
        if is_sequence(shape):
            return OnIqRows(lambda rows: OrthogonalNet(enclosing_l2(rows)), task)
        return DenseOrthogonal(task)
    create = functools.partial(backends.create, name)
    return OnIqRows(create, task) if is_sequence(shape) else create(task)


def as_receiver(*experts: ResNet) -> Ensemble:
    return Ensemble([expert.network for expert in experts])


def _fingerprint(module: nn.Module) -> str:
    return digest(*(t.cpu().contiguous().numpy() for t in module.state_dict().values()))


class System:
    """`rules` gives each Lipschitz expert a reasoning layer."""

    def __init__(
        self,
        data: Dataset,
        preset: Preset,
        channel: Channel,
        threat: Threat,
        seed: int,
        stages: Stages,
        rules: Reasoner | None = None,
    ) -> None:
        self.data, self.preset, self.channel, self.threat = data, preset, channel, threat
        self.stages, self.device, self.rules = stages, stages.device, rules
        self.reasoner = rules or reasoner_for(data.classes, None)
        self.seed, samples = seed, (data.digest, data.classes, data.shift, data.flip)
        self._inputs = own_code(), samples, astuple(channel), astuple(preset.baseline)
        self._contexts: dict[str, TrainingContext] = {}

    def stage[Module: nn.Module](
        self, name: str, train: Callable[[], Module], *variant: object, needs: object = None
    ) -> Module:
        """`variant` tells parts of one name apart, and `needs` adds to what they depend on."""
        inputs = self._inputs, astuple(self.preset), self.threat.name, needs
        return self.stages.get((name, self.seed, *variant), inputs, train)

    def baseline(self) -> Baseline:
        arguments = self.data, self.channel, self.preset.baseline, self.device
        train = functools.partial(transmitters.train_baseline, *arguments)
        return self.stages.get(("baseline", self.seed), self._inputs, train)

    def context(self, encoder: nn.Module) -> TrainingContext:
        if (key := _fingerprint(encoder)) not in self._contexts:
            self._contexts = dict(list(self._contexts.items())[:1])  # each holds a training set
            setting = self.data, self.channel, self.threat, self.preset, self.device
            self._contexts[key] = TrainingContext(encoder, *setting)
        return self._contexts[key]

    def frozen(self) -> TrainingContext:
        return self.context(self.baseline().encoder)

    def against_baseline(
        self, span: tuple[float, float] = SPAN, anticipates: bool = True
    ) -> Generator:
        """The APG by default."""
        victim = as_receiver(self.baseline().classifier)
        return self._generator(victim, self.frozen().encoder, span, anticipates)

    def against_link(self, link: Link) -> Generator:
        """An APG trained on the link's first expert, as in the paper's general case."""
        return self._generator(link.receiver.expert(0), link.encoder, SPAN, True)

    def hardened(self, span: tuple[float, float], ideal: bool = False) -> ResNet:
        """G0 after adversarial training: against PGD, or in the ideal case against the APG."""
        start, known = self.baseline().classifier, self.against_baseline() if ideal else None
        train = functools.partial(defences.adversarial_training, start, self.frozen(), span, known)
        return self.stage("expert", train, span, ideal)

    def resnet_experts(self, count: int = EXPERTS, ideal: bool = False) -> Ensemble:
        hardened = (self.hardened(span, ideal) for span in Levels.even(count).spans)
        return as_receiver(self.baseline().classifier, *hardened)

    def rome(self, levels: Levels, ideal: bool = False) -> Ensemble:
        """The paper's receiver, with a detector for `levels`."""
        experts = self.resnet_experts(len(levels), ideal)
        known = self.against_baseline() if ideal else None
        train = functools.partial(detectors.train_detector, experts, levels, self.frozen(), known)
        return Ensemble(experts.members, self.stage("detector", train, levels.edges, ideal))

    def encoder(self, backend: str, mode: str) -> nn.Module:
        baseline = self.baseline()
        if mode == "frozen":
            return baseline.encoder
        if mode == NOISE_TRAINED:
            noisy = functools.partial(transmitters.noise_train, baseline, self.frozen())
            return self.stages.get((mode, self.seed), self._inputs, noisy).encoder

        def train() -> nn.Module:
            top = Levels.even(EXPERTS).centres[-1]
            expert = self._backend(backend, self.reasoner, top, self.frozen())
            return transmitters.co_train(baseline, expert, self.reasoner, self.frozen())

        return self.stage("co-trained", train, backend, needs=self._sensing(backend))

    def receiver(self, backend: str, mode: str) -> Ensemble:
        """Experts and a detector of one sensing backend, or the paper's general case."""
        if backend == RESNET:
            return self.rome(Levels.even(EXPERTS))
        context = self.context(self.encoder(backend, mode))
        levels = Levels.even(EXPERTS).capped(context.ceiling)
        stage = functools.partial(self.stage, needs=(self._sensing(backend), levels.edges))

        def sensor(data: Dataset, rules: Reasoner | None, psr_db: float, part: float) -> Classifier:
            reasoner = rules or reasoner_for(data.classes, None)
            model = trainer.train(
                self._backend(backend, reasoner, psr_db, context),
                data,
                reasoner,
                epochs=part * self.preset.sensor_samples / len(data.train),
                seconds=self.preset.sensor_seconds and part * self.preset.sensor_seconds,
                label=f"{backend}, {mode}, {psr_db:.0f} dB",
            )
            return model if rules else model.without_reasoning()

        def expert(psr_db: float) -> Classifier:
            def train() -> Classifier:
                return sensor(context.signals, self.rules, psr_db, 1)

            return stage("sensor", train, backend, mode, psr_db)

        experts = [expert(psr_db) for psr_db in levels.centres]

        def train_detector() -> Classifier:
            examples = detectors.level_examples(Ensemble(experts), levels, context)
            return sensor(examples, None, levels.centres[0], 0.4)

        detector = stage("sensing-detector", train_detector, backend, mode)
        own = str(detector.metadata.certifier)
        certifier = "crown-ibp" if own in ("cap", "alpha-crown") else own  # those take too long
        train = functools.partial(balance, experts, detector, certifier, context)
        return stage("ensemble", train, backend, mode)

    def _sensing(self, backend: str) -> object:
        """The extra cache key of a sensing backend's parts: the rules and the backend's code."""
        return self.rules and self.rules.kb.text, user_code(backend)

    def _generator(
        self, victim: Ensemble, encoder: nn.Module, span: tuple[float, float], anticipates: bool
    ) -> Generator:
        def train() -> Generator:
            return attackers.train_generator(victim, self.context(encoder), span, anticipates)

        needs = _fingerprint(victim), victim.sharpness, _fingerprint(encoder)
        return self.stage("generator", train, span, anticipates, needs=needs)

    def _backend(
        self, name: str, reasoner: Reasoner, psr_db: float, context: TrainingContext
    ) -> backends.Backend:
        sensors = len(reasoner.kb.sensors)
        backend = sensor_backend(name, sensors, psr_db, context.shape, self.threat, self.preset)
        backend.recipe = replace(backend.recipe, batch_size=min(backend.recipe.batch_size, 256))
        return backend.to(self.device)
