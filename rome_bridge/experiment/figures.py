"""The measurements behind the counterparts of the ROME paper's Figures 9 to 16."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lipsense.data import Split
from lipsense.network import CHUNK
from lipsense.reporting.panels import points
from lipsense.reporting.tables import Row
from rome_bridge.channel import Channel, Reception
from rome_bridge.experiment.curves import ACCURACY
from rome_bridge.jammers import Fgsm, Gaussian, Generated, Jammer, Pgd
from rome_bridge.levels import GRID, Levels
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.training import attackers, defences
from rome_bridge.training.system import EXPERTS, System, as_receiver

POWERS = GRID[::2]
CASES = ("ideal", "general", "worst")
_DETECTION = "power level", "detection accuracy (%)"
_CHANNELS = "awgn", "rayleigh", "rician:1", "rician:2", "rician:3"


class FigureSetup:
    """One trained system, and the test signals that every figure shares."""

    def __init__(self, system: System, test: Split, seed: int) -> None:
        self.system, self.seed, self.labels = system, seed, test.y
        self.start = system.baseline().classifier
        self.undefended = as_receiver(self.start)
        self.sent = torch.cat([system.baseline().encoder(part) for part in test.x.split(CHUNK)])
        self.case = functools.cache(self._case)

    def generated(self, **options: object) -> Jammer:
        return Generated(self.system.against_baseline(**options), self.system.threat)  # type: ignore[arg-type]

    def jammed(
        self, jammer: Jammer, psr_db: Tensor | float, channel: Channel | None = None
    ) -> Iterator[Tensor]:
        """The test signals in chunks, under the same noise and fading on every call."""
        torch.manual_seed(self.seed)
        reception: Reception = (channel or self.system.channel)(self.sent)
        powers = torch.as_tensor(psr_db, device=self.sent.device).expand(len(reception))
        for rows in torch.arange(len(reception)).split(CHUNK):
            yield jammer(reception[rows], self.labels[rows], powers[rows])

    def accuracies(
        self,
        receivers: Sequence[Ensemble],
        jammer: Jammer,
        channel: Channel | None = None,
        powers: Sequence[float] = POWERS,
    ) -> list[list[float]]:
        """[receiver][power], in percent."""
        columns = []
        for psr_db in powers:
            parts = list(self.jammed(jammer, psr_db, channel))
            answers = [torch.cat([r.surrogate(y).argmax(1) for y in parts]) for r in receivers]
            columns.append([100 * (a == self.labels).double().mean().item() for a in answers])
        return [list(row) for row in zip(*columns, strict=True)]

    def curves(
        self,
        panel: str,
        receivers: dict[str, Ensemble],
        jammer: Jammer,
        channel: Channel | None = None,
    ) -> list[Row]:
        """Each row also carries its receiver's accuracy with no jammer."""
        found = self.accuracies(list(receivers.values()), jammer, channel, [-math.inf, *POWERS])
        return [
            row | {"clean": clean}
            for name, (clean, *ys) in zip(receivers, found, strict=True)
            for row in points(panel, ACCURACY, name, POWERS, ys)
        ]

    def level_probabilities(
        self, case: str, psr_db: Tensor | float, channel: Channel | None = None
    ) -> Tensor:
        receiver, jammer, _ = self.case(case)
        parts = self.jammed(jammer, psr_db, channel)
        return torch.cat([receiver.inspect(y)[1].softmax(1) for y in parts])

    def detection(self, panel: str, series: str, case: str, channel: Channel) -> list[Row]:
        levels, scores = self.case(case)[2], []
        for level in range(len(levels)):
            torch.manual_seed(self.seed + 1)
            psr_db = levels.draw(torch.full_like(self.labels, level))
            named = self.level_probabilities(case, psr_db, channel).argmax(1)
            scores.append(100 * (named == level).double().mean().item())
        names = [f"L{level}" for level in range(len(levels))]
        return points(
            panel, _DETECTION, series, [*names, "mean"], [*scores, sum(scores) / len(scores)]
        )

    def _case(self, name: str) -> tuple[Ensemble, Jammer, Levels]:
        """The receiver, its jammer and its levels."""
        system, jammer, levels = self.system, self.generated(), Levels.even(EXPERTS)
        if name == "ideal":
            levels = self._fitted_levels(jammer)
        receiver = system.rome(levels, ideal=name == "ideal")
        if name == "worst":
            known = receiver, system.against_baseline(), system.frozen()
            train = functools.partial(attackers.train_worst_case, *known)
            jammer = Generated(system.stage("worst-case", train), system.threat)
        return receiver, jammer, levels

    def _fitted_levels(self, jammer: Jammer) -> Levels:
        """From the experts' accuracies on training images."""
        experts, train = self.system.resnet_experts(ideal=True), self.system.data.train
        sample = FigureSetup(
            self.system, train[train.spread_sample(1000)].to(self.sent.device), self.seed
        )
        singles = [experts.expert(index) for index in range(EXPERTS)]
        return Levels.fitted(sample.accuracies(singles, jammer, powers=GRID))


def _attacks(setup: FigureSetup) -> Iterator[list[Row]]:
    threat, victim = setup.system.threat, setup.undefended
    fixed = {
        f"PG, trained at {psr_db:g} dB": setup.generated(span=(psr_db, psr_db), anticipates=False)
        for psr_db in (-15.0, -8.0, -1.0)
    }
    rivals: dict[str, Jammer] = {
        "Gaussian": Gaussian(threat),
        "FGSM": Fgsm(victim.surrogate, threat),
        "PGD": Pgd(victim.surrogate, threat),
        "PGM": setup.generated(anticipates=False),
    }
    for panel, jammers in ("(a) fixed-power generators", fixed), ("(b) other jammers", rivals):
        for name, jammer in ({"APG": setup.generated()} | jammers).items():
            yield setup.curves(panel, {name: victim}, jammer)


def _detector_output(setup: FigureSetup) -> Iterator[list[Row]]:
    means = torch.stack([setup.level_probabilities("general", p).mean(0) for p in GRID])
    for level, column in enumerate(100 * means.T):
        axes = "PSR (dB)", "mean probability (%)"
        yield points("general case", axes, f"L{level}", GRID, column.tolist())


def _detection_by_snr(setup: FigureSetup) -> Iterator[list[Row]]:
    for case in CASES:
        for snr_db in 7, 10, 13:
            channel = replace(setup.system.channel, snr_db=snr_db)
            yield setup.detection(f"{case} case", f"SNR {snr_db} dB", case, channel)


def _detection_by_channel(setup: FigureSetup) -> Iterator[list[Row]]:
    for name in _CHANNELS:
        yield setup.detection(
            "general case", name, "general", replace(setup.system.channel, name=name)
        )


def _cases(setup: FigureSetup) -> Iterator[list[Row]]:
    for case in CASES:
        receiver, jammer, _ = setup.case(case)
        experts = {f"G{index}": receiver.expert(index) for index in range(EXPERTS)}
        yield setup.curves(f"{case} case", {"ROME": receiver, **experts}, jammer)
    for case in CASES:
        receiver, jammer, _ = setup.case(case)
        for snr_db in 1, 4, 7, 13:
            channel = replace(setup.system.channel, snr_db=snr_db)
            named = {f"ROME, SNR {snr_db} dB": receiver}
            yield setup.curves(f"{case} case, by SNR", named, jammer, channel)


def _number_of_experts(setup: FigureSetup) -> Iterator[list[Row]]:
    receivers = {f"N = {count}": setup.system.rome(Levels.even(count)) for count in range(2, 6)}
    yield setup.curves("general case", {"N = 1": setup.undefended, **receivers}, setup.generated())


def _channels(setup: FigureSetup) -> Iterator[list[Row]]:
    receiver, jammer, _ = setup.case("general")
    for name in _CHANNELS:
        channel = replace(setup.system.channel, name=name)
        yield setup.curves("general case", {name: receiver}, jammer, channel)


def _defences(setup: FigureSetup) -> Iterator[list[Row]]:
    system, start, context = setup.system, setup.start, setup.system.frozen()
    pgm = system.against_baseline(anticipates=False)
    rivals = {
        "no defence": start,
        "adversarial training": system.hardened(Levels.even(2).spans[0]),
        "SemMixed": system.stage("semmixed", lambda: defences.sem_mixed(start, context, pgm)),
        "GAN-inspired": system.stage("gan", lambda: defences.gan_inspired(start, context)),
    }
    receivers = {name: as_receiver(model) for name, model in rivals.items()}
    receivers |= {f"ROME, {case} case": setup.case(case)[0] for case in CASES[:2]}
    yield setup.curves("under the APG", receivers, setup.generated())


FIGURES: dict[str, tuple[str, Callable[[FigureSetup], Iterator[list[Row]]]]] = {
    "9": ("Jammers against the undefended receiver", _attacks),
    "10": ("The detector's output", _detector_output),
    "11": ("Detection by case and SNR", _detection_by_snr),
    "12": ("Detection by channel", _detection_by_channel),
    "13": ("ROME and its experts", _cases),
    "14": ("The number of experts", _number_of_experts),
    "15": ("ROME by channel", _channels),
    "16": ("Defences", _defences),
}
