"""Strings of digits that end in a Luhn check digit, certified with and without that rule."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lipsense import rules
from lipsense.attack import pgd
from lipsense.certification import certify, default_certifier
from lipsense.data import Split
from lipsense.devices import clock
from lipsense.errors import InputError
from lipsense.experiment.evaluation import Outcome, check_outcome, file_outcome
from lipsense.experiment.results import Report, Results
from lipsense.experiment.runner import Experiment
from lipsense.experiment.studies.settings import CodeSettings
from lipsense.reporting import tables
from lipsense.reporting.panels import draw, points
from lipsense.reporting.tables import show_budget
from lipsense.rules.builders import luhn_term
from lipsense.structured.strings import StringReader

_KEYS = ("backend", "certifier", "rule", "norm", "eps", "length")
_RULES = {"none": rules.symbols, "Luhn": rules.luhn}


def _plots(results: Results) -> dict[str, bytes]:
    rows: list[tables.Row] = []
    for row in results.rows:
        panel = f"{row['backend']}, {row['certifier']}, ε = {show_budget(row['eps'])}"
        for measure in "clean", "certified":
            series, axes = f"{measure}, rule: {row['rule']}", ("digits", "whole strings (%)")
            rows += points(panel, axes, series, [row["length"]], [100 * row[measure]])
    return draw(rows, results.run["data"], "strings_by_length")


def draw_strings(labels: Tensor, length: int, count: int) -> Tensor:
    """[count, length] rows of random images that spell uniformly random valid strings."""
    digits = torch.randint(10, (count, length))
    terms = [luhn_term(digits[:, place], place, length) for place in range(length - 1)]
    digits[:, -1] = -torch.stack(terms).sum(0) % 10
    sizes = labels.bincount(minlength=10)
    if not sizes.all():
        raise InputError(f"the test images lack the digit {int(sizes.argmin())}")
    picks = (torch.rand(digits.shape, dtype=torch.float64) * sizes[digits]).long()
    return labels.argsort(stable=True)[(sizes.cumsum(0) - sizes)[digits] + picks]


def _number(digits: Tensor) -> Tensor:
    return (digits * 10 ** torch.arange(digits.shape[1], device=digits.device).flip(0)).sum(1)


def _outcomes(
    reader: StringReader, strings: Split, attacked: Tensor, settings: CodeSettings, eps: float
) -> Iterator[Outcome]:
    labels, device = _number(strings.y), strings.y.device
    alive, padded = _number(reader(attacked)) == labels, strings.padded(eps, settings.norm)
    for certifier in settings.certifier or [default_certifier(reader.model, settings.norm)]:
        reader.certify(strings.x[:1], settings.norm, padded, certifier=certifier, search=False)
        start = clock(device)
        reader.certify(strings.x, settings.norm, padded, certifier=certifier, search=False)
        seconds = clock(device) - start
        found = reader.certify(strings.x, settings.norm, padded, certifier=certifier)
        found = replace(found, prediction=_number(found.prediction))
        outcome = check_outcome(found, labels, found.prediction == labels, alive, True, seconds)
        yield file_outcome(outcome, strings, eps)


def run(settings: CodeSettings) -> Results:
    experiment = Experiment(settings)
    test = experiment.test.to(experiment.device)
    if experiment.data.classes != list("0123456789"):
        raise InputError(f"a check digit needs the classes 0 to 9, not {experiment.data.classes}")
    if "cnn-smoothing" in settings.backend or settings.strings > 20_000:
        raise InputError("strings need a backend with proofs, and at most 20000 of them")
    draw_strings(test.y.cpu(), 2, 1)
    report = Report(_KEYS, functools.partial(tables.accuracies, keys=_KEYS), _plots)
    with experiment.open(report) as results:
        for fields, eps, model in experiment.models(results):
            fooling, seed = test.x.clone(), fields["seed"]
            weak = ~certify(model, test.x, settings.norm, eps, search=False).certified
            x, y = test.x[weak], test.y[weak]
            fooling[weak] = pgd(model, x, y, settings.norm, eps, seed=seed)[0]
            for length in dict.fromkeys(settings.length):
                torch.manual_seed(seed)
                rows = draw_strings(test.y.cpu(), length, settings.strings).to(experiment.device)
                strings, index = test[rows], torch.arange(len(rows))
                if strings.stretch is not None:  # a string takes the worst of its files
                    strings.stretch = strings.stretch.max(1)
                for rule, text in _RULES.items():
                    reader = StringReader(model, text(length), length)
                    for outcome in _outcomes(reader, strings, fooling[rows], settings, eps):
                        named = fields | {"rule": rule, "length": length}
                        results.add(named, outcome, index, _number(strings.y))
            results.publish()
    return results
