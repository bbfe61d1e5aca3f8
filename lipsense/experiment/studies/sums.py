"""Sums of handwritten digits: the sensor trains on sums alone, and the sum is certified."""

import functools
import itertools
from dataclasses import replace

import torch
from torch import Tensor, nn

from lipsense.data import Split
from lipsense.data.samples import spread_sample
from lipsense.devices import clock
from lipsense.errors import InputError
from lipsense.experiment.results import Results
from lipsense.experiment.runner import Experiment
from lipsense.experiment.studies import groups
from lipsense.experiment.studies.settings import SumSettings
from lipsense.model import Classifier
from lipsense.structured import builders
from lipsense.structured.reader import Reader
from lipsense.structured.structure import Structure
from lipsense.structured.training import Examples

_LEAST_EPOCHS = 12
_QUERY = "Sum"


def _powers(places: int, like: Tensor) -> Tensor:
    return 10 ** torch.arange(places - 1, -1, -1, device=like.device)


def draw_sums(images: Split, length: int, places: int) -> Split:
    """Fixed random groups in which no image is used twice. A label is the answer to `Sum`."""
    size = length * places
    if len(images) < size:
        raise InputError(f"a sum needs {size} images, and there are only {len(images)}")
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    sums = groups.grouped(images, order[: len(order) // size * size].view(-1, size))
    powers = _powers(places, sums.y)
    columns = (sums.y.view(-1, length, places) * powers).sum((1, 2))[:, None] // powers
    sums.y = torch.cat([columns[:, :1], columns[:, 1:] % 10], 1)
    return sums


def _examples(structure: Structure, images: Split, length: int, places: int) -> list[Examples]:
    sums = draw_sums(images, length, places)
    return [Examples(structure, sums.x, {_QUERY: sums.y})]


@torch.no_grad()
def _rules_seconds(structure: Structure, model: Classifier, x: Tensor) -> float:
    """The time a sample to find the radius with no network: the scores stand in for the images."""
    scores = model(x.flatten(0, 1)).unflatten(0, x.shape[:2])
    reader = Reader(structure, {builders.SENSOR: Classifier(nn.Identity(), classes=model.classes)})
    start = clock(x.device)
    reader.certify(scores, query=_QUERY)
    return (clock(x.device) - start) / len(x)


def run(settings: SumSettings) -> Results:
    groups.check_backends(settings.backend)
    if not (settings.backend or settings.checkpoint):
        default = "interval-net" if settings.norm == "linf" else "orthogonal"
        settings = replace(settings, backend=[default])
    experiment, places = Experiment(settings), settings.places
    data, norm = experiment.data, experiment.settings.norm
    if data.classes != list("0123456789"):
        raise InputError(f"a sum needs the classes 0 to 9, not {data.classes}")
    tests = {length: draw_sums(data.test, length, places) for length in settings.length}
    structures = {length: builders.addition(length, places) for length in tests}
    report = groups.report("length", rules_seconds=("rules, ms a sample", 1000, 2))
    chosen = experiment.settings.backend, experiment.settings.eps, settings.seed, tests
    with experiment.open(report) as results:
        for name, eps, seed, length in itertools.product(*chosen):
            if results.has(
                **(cell := {"backend": name, "eps": eps, "seed": seed, "length": length})
            ):
                continue
            structure, index = structures[length], spread_sample(len(tests[length]), settings.limit)
            examples = functools.partial(_examples, structure, data.train, length, places)
            fields, model = groups.trained(experiment, results, examples, cell, _LEAST_EPOCHS)
            test = tests[length][index].to(experiment.device)
            powers = _powers(places, test.y)
            for certifier in groups.certifiers(experiment, model):
                how = {"query": _QUERY, "certifier": certifier, "seed": seed}
                outcome = groups.outcome_of(structure, model, test, norm, eps, **how)
                total = (outcome.certificate.prediction.view(test.y.shape) * powers).sum(1)
                fields |= {
                    "places": places,
                    "rules_seconds": _rules_seconds(structure, model, test.x),
                }
                labels = (test.y * powers).sum(1)
                results.add(fields, groups.with_prediction(outcome, total), index, labels)
            results.publish()
    return results
