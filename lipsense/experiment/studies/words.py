"""Handwritten words, read with and without a word list. Each reading has its own sensor."""

import functools
import itertools
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lipsense.certification import Certificate
from lipsense.data.samples import spread_sample
from lipsense.errors import InputError
from lipsense.experiment.evaluation import Outcome
from lipsense.experiment.results import Results
from lipsense.experiment.runner import Experiment
from lipsense.experiment.studies import groups
from lipsense.experiment.studies.handwriting import (
    ALPHABET,
    Words,
    read_folds,
    read_lexicon,
    spelled,
)
from lipsense.experiment.studies.settings import WordSettings
from lipsense.io.files import digest
from lipsense.model import Classifier
from lipsense.reporting.tables import FLAGS
from lipsense.structured import builders
from lipsense.structured.training import Examples

_EPOCHS = 26
_QUERY = "Symbol"


def _examples(train: Words, lexicon: list[str] | None) -> list[Examples]:
    """A training word that the list lacks is added to it, for training only."""
    allowed = lexicon and [*lexicon, *train.texts()]
    found = []
    for length in train.lengths.unique().tolist():
        words = groups.grouped(train.letters, train.of_length(length))
        found.append(Examples(builders.word(length, ALPHABET, allowed), words.x, {_QUERY: words.y}))
    return found


def _outcome(
    test: Words, model: Classifier, lexicon: list[str] | None, device: torch.device, **how: Any
) -> tuple[Outcome, list[str]]:
    """The outcome for all words, and their readings. A length that the list lacks is not read."""
    count, seconds = len(test.lengths), 0.0
    flags = {name: torch.zeros(count, dtype=torch.bool) for name in (*FLAGS, "proven")}
    radius, readings = torch.zeros(count, dtype=torch.float64), np.full(count, "", object)
    for length in test.lengths.unique().tolist():
        if lexicon is None or length in map(len, lexicon):
            words = groups.grouped(test.letters, test.of_length(length)).to(device)
            structure, rows = builders.word(length, ALPHABET, lexicon), test.lengths == length
            part = groups.outcome_of(structure, model, words, query=_QUERY, **how)
            found, seconds = part.certificate, seconds + part.seconds
            for name in FLAGS:
                flags[name][rows] = getattr(part, name).cpu()
            radius[rows], flags["proven"][rows] = found.radius.cpu(), found.certified.cpu()
            readings[rows.numpy()] = list(map(spelled, found.prediction.view(-1, length).tolist()))
    about = how["norm"], how["eps"], how["certifier"], "exact", None
    whole = Certificate(torch.zeros(count), radius, flags.pop("proven"), *about)
    return Outcome(whole, **flags, seconds=seconds), readings.tolist()


def _test_words(test: Words, experiment: Experiment) -> tuple[Words, int]:
    """The words to test on, and how many hold an image that a checkpoint was trained on."""
    left = Counter(np.asarray(experiment.data.test.names).tolist())
    unseen = torch.tensor([left[number] for number in test.numbers.tolist()]) == test.lengths
    if not unseen.any():
        raise InputError("every test word holds an image that the model was trained on")
    test, chosen = test.subset(unseen), spread_sample(int(unseen.sum()), experiment.settings.limit)
    return test.subset(torch.isin(torch.arange(len(test.lengths)), chosen)), int((~unseen).sum())


def run(settings: WordSettings) -> Results:
    if not (settings.dataset and settings.lexicon):
        raise InputError("give the letters with --dataset, and the word list with --lexicon")
    groups.check_backends(settings.backend)
    train, test, data = read_folds(Path(settings.dataset), settings.fold, settings.validation)
    lexicon = read_lexicon(settings.lexicon, train.texts())
    listed = digest("\n".join(lexicon).encode())
    settings = replace(settings, validation=False, lexicon_digest=listed)  # the folds are chosen
    if not settings.checkpoint:
        settings = replace(settings, epochs=settings.epochs or _EPOCHS)
    if not settings.checkpoint and settings.norm == "l2":
        backend, budgets = settings.backend or ["orthogonal"], settings.eps or [0.5, 1.0]
        settings = replace(settings, backend=backend, eps=budgets)
    experiment = Experiment(settings, replace(data, shift=settings.shift or 0))
    test, overlap = _test_words(test, experiment)
    rules, texts = {"none": None, "lexicon": lexicon}, test.texts()
    chosen = experiment.settings.backend, experiment.settings.eps, settings.seed, rules
    with experiment.open(groups.report("rule")) as results:
        for name, eps, seed, rule in itertools.product(*chosen):
            if results.has(**(cell := {"backend": name, "eps": eps, "seed": seed, "rule": rule})):
                continue
            examples = functools.partial(_examples, train, rules[rule])
            fields, model = groups.trained(experiment, results, examples, cell)
            fields |= {"overlap": overlap, "lexicon_words": rules[rule] and len(lexicon)}
            for certifier in groups.certifiers(experiment, model):
                how = {"norm": settings.norm, "eps": eps, "certifier": certifier, "seed": seed}
                outcome, read = _outcome(test, model, rules[rule], experiment.device, **how)
                both = np.array([texts, read])
                labels, numbers = torch.from_numpy(np.unique(both, return_inverse=True)[1]).view(
                    2, -1
                )
                outcome = groups.with_prediction(outcome, numbers)
                results.add(fields, outcome, test.numbers, labels, word=both[0], reading=both[1])
            results.publish()
    return results
