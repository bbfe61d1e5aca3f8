"""Runs `certify_jamming.py` from its settings to its output folder."""

import functools
import itertools
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from lipsense.distributed import progress_bar
from lipsense.errors import InputError
from lipsense.experiment.checkpoints import check_checkpoint
from lipsense.experiment.folder import describe_run, file_digest
from lipsense.experiment.results import Results, file_stem
from lipsense.model import Classifier
from lipsense.rules import reasoner_for
from rome_bridge.certification import ReceiverCertifier, SharedNetworks
from rome_bridge.channel import Channel, symbol_count
from rome_bridge.experiment.evaluation import QUICK, Job, Trial, evaluate
from rome_bridge.experiment.report import report_for
from rome_bridge.experiment.scenario import Scenario
from rome_bridge.experiment.scrambled import evaluate_scrambled
from rome_bridge.experiment.settings import JammingSettings
from rome_bridge.jammers import Gaussian, Generated, Jammer
from rome_bridge.models import storage
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.models.iq import is_sequence
from rome_bridge.models.link import Link, LinkMetadata
from rome_bridge.models.networks import DecidingEncoder
from rome_bridge.models.relu_experts import RELU_EXPERTS
from rome_bridge.rays import NEEDS_FLAT_FADING
from rome_bridge.training.system import (
    CONV1D,
    EXPERT_STAGES,
    NOISE_TRAINED,
    RESNET,
    System,
    as_receiver,
    sensor_backend,
)
from rome_bridge.training.transmitters import codeword_control, untrained_baseline

_SLOW = {"cap", "crown", "alpha-crown"}
_CONTEST = {  # by threat: the best experts that we found for the radius, for IBP and for CROWN
    "energy": ("orthogonal", "dense-ibp", "dense-crown"),
    "peak": ("linf-dist", "interval-net", "dense-crown"),
}
_CONTROL = "linear", "codeword"  # the backend and encoder of the transmitter that classifies
_UNDEFENDED = "undefended", "frozen"  # the control for scrambling: the paper's G0 alone


def _cells(settings: JammingSettings, scenario: Scenario) -> list[tuple[str, str]]:
    """Each backend with each encoder. With neither named, the threat's contest on a frozen one."""
    given = scenario.data.layout.symbols  # co-training would replace their encoder
    is_iq = given and is_sequence(scenario.data.train.shape)
    backends = settings.backend or ((CONV1D, RESNET) if is_iq else _CONTEST[scenario.threat.name])
    both = settings.backend and not given
    modes = settings.encoder or (("frozen", "co-trained") if both else ("frozen",))
    if given and NOISE_TRAINED in modes:
        raise InputError("the data are symbols, so there is no encoder to train in noise")
    pairs = dict.fromkeys(itertools.product(backends, modes))
    if not (cells := [cell for cell in pairs if cell[0] != RESNET or cell[1] == "frozen"]):
        raise InputError("resnet keeps the paper's frozen encoder: it has no certified margin")
    return cells


def _receivers(whole: ReceiverCertifier, cell: tuple[str, str]) -> dict[str, ReceiverCertifier]:
    """The whole receiver first, and then its parts."""
    if cell[1] == _CONTROL[1]:
        return {"codeword": whole}
    if cell == _UNDEFENDED:
        return {"undefended": whole}
    experts = {f"expert-{i}": whole.expert(i) for i in range(len(whole.receiver.members))}
    return {"ensemble": whole, **experts, "uniform": whole.uniform()}


class Jamming:
    """One run. The constructor checks every setting, so that nothing fails after training.

    A cell is a (backend, encoder mode) pair, and gets one link for each seed.
    """

    def __init__(self, settings: JammingSettings) -> None:
        self.settings, self.loaded = settings, None
        if settings.scramble and settings.noise != "received":
            raise InputError(
                "--scramble certifies the received signal, so it takes no --noise ball"
            )
        if settings.checkpoint:
            self.loaded = storage.load_link(settings.checkpoint)
        metadata = self.loaded.metadata if self.loaded else LinkMetadata()
        self.scenario = scenario = Scenario(settings, metadata)
        if settings.scramble and scenario.channel.subcarriers > 1:
            raise InputError(NEEDS_FLAT_FADING)
        self.rules = None
        if self.loaded:
            self.cells = self._checkpoint_cells(self.loaded.to(scenario.device))
        else:
            if settings.rules:
                self.rules = reasoner_for(scenario.data.classes, None, settings.rules)
            self.cells = _cells(settings, scenario)
            modes = {mode for _, mode in self.cells}
            self.cells += [_UNDEFENDED] * (settings.scramble and "frozen" in modes) + [_CONTROL]
        self.certifiers = {backend: self._certifiers(backend) for backend, _ in self.cells}

    def run(self) -> Results:
        settings, scenario = self.settings, self.scenario
        text = self.rules.kb.text if self.rules else None
        checkpoint = file_digest(settings.checkpoint)
        run = describe_run(settings, scenario.data, text, scenario.device, checkpoint)
        report = report_for(several_snrs=len(scenario.channels) > 1)
        with Results(settings.out, run | {"data": scenario.title}, report) as results:
            for seed in settings.seed:
                system = scenario.system(results.folder, seed, self.rules)
                for backend, mode in self.cells:
                    if not results.has(backend=backend, encoder=mode, seed=seed):
                        self._run_cell(system, backend, mode, results)
        return results

    def _run_cell(self, system: System, backend: str, mode: str, results: Results) -> None:
        links = [cell for cell in self.cells if cell not in (_CONTROL, _UNDEFENDED)]
        alone = links == [(backend, mode)] and len(self.settings.seed) == 1
        stem = file_stem("model", backend, mode, system.seed)
        stem = "model" if alone else stem
        train = functools.partial(self._link, system, backend, mode)
        path = results.model_file(stem, train, storage.save)
        cell = {"backend": backend, "encoder": mode, "seed": system.seed, "model": path.name}
        link = storage.load(path, system.device)
        for channel in self.scenario.channels:
            self._evaluate(link, self._trial(link, system, channel), channel, cell, results)
        results.publish()

    def _checkpoint_cells(self, link: Link) -> list[tuple[str, str]]:
        settings, metadata = self.settings, link.metadata
        if settings.seconds:
            raise InputError("the link is trained, so --seconds does not apply")
        check_checkpoint(settings, metadata, link.classes, self.scenario.data)
        cell = str(metadata.backend or "checkpoint"), str(metadata.encoder or "own")
        link.metadata = replace(metadata, backend=cell[0], encoder=cell[1])
        if settings.rules or set(settings.encoder) - {cell[1]}:
            raise InputError(f"the checkpoint brings its own rules and its {cell[1]} encoder")
        link.encode(self.scenario.test.x[:1])
        with_control = isinstance(link.encoder, DecidingEncoder) and cell != _CONTROL
        return [cell, _CONTROL] if with_control else [cell]

    @torch.no_grad()
    def _certifiers(self, backend: str) -> list[str]:
        """The certifiers for a backend, each tried on an untrained expert."""
        if backend == _CONTROL[0]:
            return ["radius"]  # exact for a linear receiver
        if backend == _UNDEFENDED[0]:
            return ["radius"]  # it is there to be attacked
        scenario, images = self.scenario, self.scenario.test.x[:1]
        if self.loaded:
            signal, expert = self.loaded.encode(images), self.loaded.receiver.members[0]
            own = expert.metadata.certifier
        else:
            baseline = untrained_baseline(scenario.data, scenario.preset.baseline).eval()
            signal = baseline.encoder(images.cpu())
            expert, own = Classifier(baseline.classifier.network), None
            if backend != RESNET:
                shape = tuple(signal.shape[1:])
                untrained = sensor_backend(backend, 2, -10, shape, scenario.threat, scenario.preset)
                expert, own = Classifier(untrained.eval().finish(signal)), untrained.certifier

        def refusal(name: str) -> InputError | None:
            try:
                ReceiverCertifier.build(Ensemble([expert]), signal, name, scenario.threat)
            except InputError as error:
                return InputError(f"{backend}: {error}")
            return None

        if not (names := list(self.settings.certifier)):
            names = ["radius", *["interval"] * (own == "interval"), "ibp", "crown"]
            names += [own] if own and own not in names else []
            if own == "interval" and refusal("ibp"):  # auto_LiRPA has no distance layers
                names = names[:2]
            if backend == CONV1D or is_sequence(signal.shape[1:]):  # CROWN takes seconds a sample
                names = [name for name in names if name not in _SLOW or name == own]
        for error in filter(None, map(refusal, names)):
            raise error
        return names

    def _link(self, system: System, backend: str, mode: str) -> Link:
        scenario, loaded = self.scenario, self.loaded
        if loaded and (backend, mode) == self.cells[0]:
            return loaded
        system.stages.used.clear()
        encoder: nn.Module
        if (backend, mode) == _CONTROL:
            baseline = (
                cast(DecidingEncoder, loaded.encoder).baseline if loaded else system.baseline()
            )
            encoder, receiver = codeword_control(baseline, system.context(baseline.encoder).shape)
        elif (backend, mode) == _UNDEFENDED:
            encoder, receiver = system.baseline().encoder, as_receiver(system.baseline().classifier)
        else:
            encoder, receiver = system.encoder(backend, mode), system.receiver(backend, mode)
        metadata = LinkMetadata(
            dataset=scenario.data.name,
            layout=scenario.data.layout,
            domain=scenario.data.domain,
            preset=self.settings.preset,
            channel=scenario.channel.name,
            snr_db=scenario.channel.snr_db,
            subcarriers=scenario.channel.subcarriers,
            estimate_mse=scenario.channel.estimate_mse,
            threat=scenario.threat.name,
            seed=system.seed,
            train_seconds=system.stages.seconds(),
            expert_seconds=system.stages.seconds(*EXPERT_STAGES) or None,
        )
        if loaded:  # its control shares its origin, and none of its experts
            metadata = replace(loaded.metadata, train_seconds=None, expert_seconds=None)
        metadata = replace(metadata, backend=backend, encoder=mode)
        return Link(encoder, receiver, scenario.test.x.shape[1:], scenario.data.classes, metadata)

    @torch.no_grad()
    def _trial(self, link: Link, system: System, channel: Channel) -> Trial:
        test, threat, preset, seed = self.scenario.test, system.threat, system.preset, system.seed
        jammers: dict[str, Jammer] = {
            "gaussian": Gaussian(threat),
            "apg": Generated(system.against_link(link), threat),
        }
        effort = {"steps": preset.attack_steps, "restarts": preset.attack_restarts, "seed": seed}
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            reception = channel(link.encode(test.x))
            jammed = {
                psr_db: {name: jam(reception, test.y, psr_db) for name, jam in jammers.items()}
                for psr_db in sorted(self.settings.psr)
            }
        return Trial(reception, test.y, threat, jammed, effort)

    def _jobs(self, backend: str) -> list[tuple[str, Tensor]]:
        """Quick certifiers run on all samples. If there is a slow one, all run on the subset."""
        scenario, names = self.scenario, self.certifiers[backend]
        everything = torch.arange(len(scenario.test), device=scenario.device)
        slow = _SLOW - {"crown"} if backend in RELU_EXPERTS else _SLOW  # they have one hidden layer
        if len(scenario.subset) == len(everything) or not slow & set(names):
            return [(name, everything) for name in names]
        jobs = [(name, everything) for name in names if name not in slow]
        return jobs + [(name, scenario.subset.to(scenario.device)) for name in names]

    def _evaluate(
        self, link: Link, trial: Trial, channel: Channel, cell: dict, results: Results
    ) -> None:
        scenario, jobs = self.scenario, self._jobs(cell["backend"])
        fields = cell | {
            "train_seconds": link.metadata.train_seconds,
            "expert_seconds": link.metadata.expert_seconds,
            "snr_db": channel.snr_db,
            "channel": channel.name,
            "subcarriers": channel.subcarriers,
            "estimate_mse": channel.estimate_mse,
            "threat": scenario.threat.name,
            "noise": self.settings.noise,
            "scrambled": False,
            "symbols": symbol_count(trial.reception.sent),
        }
        receivers: dict[str, dict[str, ReceiverCertifier]] = {}
        for certifier in self.certifiers[cell["backend"]]:
            how = trial.reception.received, certifier, scenario.threat, self.settings.noise
            whole = ReceiverCertifier.build(link.receiver, *how)
            receivers[certifier] = _receivers(whole, (cell["backend"], cell["encoder"]))
        label = f"certify {cell['backend']}, {cell['encoder']}"
        shared: list[SharedNetworks] = [{} for _ in jobs]
        searched = (*QUICK, link.receiver.members[0].metadata.certifier)
        for place, name in enumerate(progress_bar(receivers[certifier], desc=label)):
            own = [
                Job(receivers[c][name], rows, place == 0 or c in searched, networks)
                for (c, rows), networks in zip(jobs, shared, strict=True)
                if name != "uniform" or len(rows) == len(jobs[0][1])
            ]
            for at, rows, outcome in evaluate(trial, own):
                samples = scenario.index[rows.cpu()], trial.labels[rows]
                largest = vars(outcome.certificate)["max_psr_db"]
                results.add(fields | {"receiver": name} | at, outcome, *samples, max_psr_db=largest)
        if self.settings.scramble:
            name, whole = next(iter(receivers[self.certifiers[cell["backend"]][0]].items()))
            if whole.name not in QUICK:  # rays take a thousand bounds a sample
                how = trial.reception.received, "radius", scenario.threat, "received"
                whole = ReceiverCertifier.build(link.receiver, *how)
            for at, outcome, columns in evaluate_scrambled(trial, whole):
                row = fields | {"receiver": name, "scrambled": True} | at
                results.add(row, outcome, scenario.index, trial.labels, **columns)
