"""Figure 2 of the sensing-reasoning paper: some attribute sensors train on poisoned labels."""

import functools
import itertools
from dataclasses import replace

import torch
from scipy.linalg import hadamard
from torch import Tensor

from lipsense import layers, rules
from lipsense.bounds.margins import probability_margins
from lipsense.certification import ModelCertifier
from lipsense.data import Split
from lipsense.errors import InputError, UnsoundCertificateError
from lipsense.experiment.evaluation import evaluate, file_certificate
from lipsense.experiment.results import Report, Results
from lipsense.experiment.studies.settings import AttackedSettings
from lipsense.experiment.studies.study import Study, attribute_table, coded
from lipsense.model import Classifier
from lipsense.reasoning.decision import Reasoner
from lipsense.reasoning.interface import Interface
from lipsense.reasoning.knowledge_base import KnowledgeBase
from lipsense.reporting import tables
from lipsense.reporting.panels import draw, points
from lipsense.reporting.tables import show_budget
from lipsense.training import trainer

MOST_POISONED = 4
_KEYS = ("backend", "masking", "norm", "eps", "poisoned")
_SAMPLES = 50_000  # that each sensor trains on, unless --epochs or --seconds says otherwise
_POOL = 20_000  # images in a sensor's balanced training set
_EXTRA = {
    "defence": ("defence", 1, 3),
    "flagged": ("flagged %", 100, 1),
    "guaranteed": ("any k wrong %", 100, 2),
}


def _plots(results: Results) -> dict[str, bytes]:
    rows: list[tables.Row] = []
    measures = {"defence": "1 + P(true) - P(rival)", "certified": "certified accuracy (%)"}
    for row, (field, label) in itertools.product(results.rows, measures.items()):
        series = f"{row['backend']}, masking {row['masking']}"
        value = row[field] * (100 if label.endswith("(%)") else 1)
        panel = f"{field} at ε = {show_budget(row['eps'])}"
        rows += points(panel, ("poisoned sensors", label), series, [row["poisoned"]], [value])
    return draw(rows, results.run["data"], "figure2")


def _sensor(study: Study, name: str, eps: float, holds: Tensor, poison: float) -> Classifier:
    """Trains one attribute's sensor. Its training set is balanced, so its logit decides at 0."""
    truth = holds[study.data.train.y].long()
    rows = torch.multinomial(1 / truth.bincount()[truth].double(), _POOL, replacement=True)
    split = Split(study.data.train.x[rows], truth[rows] ^ (torch.rand(_POOL) < poison))
    data = replace(study.data, train=split, classes=["no", "yes"])
    kb = KnowledgeBase.parse(rules.one_of(range(2)), ["Class(1)"])
    reasoner, epochs = Reasoner(kb, kb.atoms), study.settings.epochs
    samples = epochs * len(study.data.train) if epochs else _SAMPLES
    backend = study.experiment.backend(name, eps, data, reasoner)
    seconds, label = study.settings.seconds, f"{name} sensor"
    passes = None if seconds else samples / _POOL
    return trainer.train(backend, data, reasoner, epochs=passes, seconds=seconds, label=label)


@torch.no_grad()
def _defence(model: Classifier, test: Split, norm: str, eps: float) -> float:
    """The paper's measure: 1 plus the mean certified lead of the true class's probability."""
    batch = ModelCertifier(model, test.x, norm).prepare(test.x)
    rows = torch.arange(len(test)).to(test.y)
    margins = batch.margins(rows, test.reach(eps, norm).to(batch.scores), None, test.y)
    return 1 + probability_margins(margins).amin(1).mean().item()


def _measure(study: Study, table: Tensor, poison: float, name: str, eps: float, seed: int) -> None:
    def sensor(index: int, poisoned: bool) -> Classifier:
        train = functools.partial(_sensor, study, name, eps, table[:, index], poison * poisoned)
        return study.model(train, seed, name, "poisoned" if poisoned else "honest", index, eps)

    test, norm, count = study.test, study.settings.norm, table.shape[1]
    victims = torch.randperm(count, generator=torch.Generator().manual_seed(seed)).tolist()
    # Between the joint probabilities of readings that fit a class, and of ones that miss by one.
    floor = 0.3 * torch.tensor(Interface.limit).sigmoid().item() ** count / len(table)
    reasoner, honest = coded(table, class_sensors=False), dict[bool, Classifier]()
    for poisoned, mask in itertools.product(range(min(MOST_POISONED, count) + 1), (False, True)):
        sensors = [sensor(index, index in victims[:poisoned]) for index in range(count)]
        model = Classifier(
            layers.Regions([[]] * count, [each.network for each in sensors]),
            reasoner.replace(interface=Interface(threshold=0.5, floor=floor, mask=mask)),
            domain=study.data.domain,
            settings=sensors[0].metadata,
        )
        how = test, study.experiment.threat, eps, [None], [None], seed
        search = not study.settings.eps_only
        (outcome,) = evaluate(model, *how, search=search, steps=10, restarts=1)
        with torch.no_grad():
            intact = ModelCertifier(honest.setdefault(mask, model), test.x, norm, faults=poisoned)
            covering = test.covering(eps, norm).to(test.x.device)
            ahead = intact.prepare(test.x).certificate(eps, False, covering)
        guaranteed = file_certificate(ahead, test, eps).certified & (ahead.prediction == test.y)
        if (guaranteed & ~outcome.attacked).any():
            raise UnsoundCertificateError(f"{poisoned} poisoned sensors broke a certificate")
        fields = {
            "backend": name,
            "seed": seed,
            "masking": "on" if mask else "off",
            "poisoned": poisoned,
            "defence": _defence(model, test, norm, eps),
            "flagged": model.flagged(test.x).double().mean().item(),
            "guaranteed": guaranteed.double().mean().item(),
            "train_seconds": sum(each.metadata.train_seconds or 0 for each in sensors),
        }
        study.results.add(fields, outcome, study.experiment.index, test.y)


def run(settings: AttackedSettings) -> Results:
    study = Study(settings, ["groupsort", "cnn-ibp"])
    if "cnn-smoothing" in settings.backend:
        raise InputError("separate sensors need a backend whose bounds are proofs")
    if settings.code == "rules":
        table = attribute_table(study.reasoner)
    else:
        classes = len(study.data.classes)
        table = torch.from_numpy(hadamard(1 << (classes - 1).bit_length())[:classes, 1:] > 0)
    coded(table, False).replace(interface=Interface(threshold=0.5, floor=0.5, mask=True))
    report = Report(_KEYS, lambda rows: tables.accuracies(rows, _KEYS, **_EXTRA), _plots)
    return study.run(report, functools.partial(_measure, study, table, settings.poison))
