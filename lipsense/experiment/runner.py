"""Runs an experiment from its settings to its output folder."""

import functools
import itertools
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from lipsense import backends, bounds, storage, training
from lipsense.backends.regional import Grid
from lipsense.certification import default_certifier
from lipsense.data import Dataset
from lipsense.devices import choose_device
from lipsense.errors import InputError
from lipsense.experiment import tables
from lipsense.experiment.checkpoints import check_checkpoint, choose_data
from lipsense.experiment.evaluation import evaluate
from lipsense.experiment.plots import radius_plots
from lipsense.experiment.results import Layout, Results, describe_run, file_stem
from lipsense.experiment.settings import Settings, show_budget
from lipsense.files import read_text
from lipsense.model import Classifier
from lipsense.objective import Objective
from lipsense.reasoning.decision import Reasoner
from lipsense.rules import reasoner_for

_DEFAULT_BACKENDS = {"linf": "linf-dist", "l2": "groupsort"}
_LAYOUT = Layout(tables.KEYS, tables.accuracies, radius_plots)


def _fitted(model: Classifier, settings: Settings, data: Dataset) -> Classifier:
    """The checkpoint, checked against the data and under any new rules."""
    check_checkpoint(settings, model.settings, model.classes, data)
    if settings.seconds or settings.regions or settings.learn_weights:
        raise InputError(
            "--checkpoint skips training, so --seconds, --regions and --learn-weights do not apply"
        )
    if settings.rules:
        model = model.with_rules(read_text(settings.rules), data.classes, str(settings.rules))
    if settings.decision and model.reasoner:
        model.reasoner = model.reasoner.replace(decision=settings.decision)
    return model


def _methods(settings: Settings, reasoner: Reasoner | None) -> list[str]:
    offered = ["none"] if reasoner is None or reasoner.class_sensors is not None else []
    if reasoner:
        offered += ["lagrangian", "exact"] if reasoner.best_method == "exact" else ["lagrangian"]
    if missing := set(settings.reasoning) - set(offered):
        raise InputError(f"--reasoning {missing.pop()} is impossible or too costly for this model")
    return [method for method in offered if method in (settings.reasoning or offered)]


class Experiment:
    """Making one checks every setting, so that nothing fails after the training."""

    def __init__(self, settings: Settings, data: Dataset | None = None) -> None:
        self.device = choose_device(settings.device)
        stored = storage.load(settings.checkpoint) if settings.checkpoint else None
        dataset, self.data = choose_data(settings, stored.settings if stored else {}, data)
        self.loaded = _fitted(stored, settings, self.data) if stored else None
        made = self.loaded.settings if self.loaded else {}
        names = [str(made.get("backend", "checkpoint"))] if self.loaded else settings.backend
        own_eps = made.get("eps", 0.1) if made.get("norm") == settings.norm else 0.1
        self.settings = replace(
            settings,
            dataset=dataset,
            backend=list(dict.fromkeys(names or [_DEFAULT_BACKENDS[settings.norm]])),
            certifier=list(dict.fromkeys(settings.certifier)),
            eps=list(dict.fromkeys(settings.eps or [own_eps])),
            seed=list(dict.fromkeys(settings.seed)),
        )
        if self.loaded:
            self.reasoner = self.loaded.to(self.device).reasoner
        else:
            self.reasoner = reasoner_for(self.data.classes, self.data.rules, settings.rules)
            self.reasoner = self.reasoner.replace(decision=settings.decision or "marginal")
            Objective(self.reasoner, self.device, settings.learn_weights)
        self.methods = _methods(settings, self.reasoner)
        self.index = self.data.test.spread_sample(settings.limit)
        self.test = self.data.test[self.index].to(self.device)
        for name in self.settings.backend:
            self._check(name)

    def run(self) -> Results:
        settings, results = self.settings, self.open(_LAYOUT)
        for fields, eps, model in self.models(results):
            for variant, methods in self._variants(model):
                certifiers = settings.certifier or [default_certifier(model, settings.norm)]
                for outcome in evaluate(
                    variant, self.test, settings.norm, eps, certifiers, methods, fields["seed"]
                ):
                    results.add(fields, outcome, self.index, self.test.y)
            results.publish()
        return results

    def open(self, layout: Layout) -> Results:
        rules = self.reasoner.kb.text if self.reasoner else None
        run = describe_run(self.settings, self.data, rules, self.device)
        return Results(self.settings.out, run, layout)

    def models(self, results: Results) -> Iterator[tuple[tables.Row, float, Classifier]]:
        """Each model that has no rows yet, with its rows' fields and its budget."""
        settings = self.settings
        cells = list(itertools.product(settings.backend, settings.eps, settings.seed))
        for name, eps, seed in cells:
            if any((r["backend"], r["eps"], r["seed"]) == (name, eps, seed) for r in results.rows):
                print(f"{results.folder} has {name} at {show_budget(eps)} already", file=sys.stderr)
                continue
            stem = (
                "model" if len(cells) == 1 or self.loaded else file_stem("model", name, eps, seed)
            )
            path = results.folder / f"{stem}.safetensors"
            if not path.exists():
                storage.save(self.loaded or self._train(name, eps, seed), path)
            model = storage.load(path, self.device)  # what is certified is what was stored
            fields = {"backend": name, "seed": seed, "model": path.name}
            fields |= {key: model.settings.get(key) for key in ("train_seconds", "epochs")}
            yield fields, eps, model

    def _variants(self, model: Classifier) -> list[tuple[Classifier, list[Any]]]:
        """Each way of deciding, with its bounds' methods."""
        reasoned = [method for method in self.methods if method != "none"]
        plain = [(model.without_reasoning(), [None])] if "none" in self.methods else []
        return [*plain, (model, reasoned)] if reasoned else [*plain]

    def _backend(self, name: str, eps: float) -> tuple[backends.Backend, Dataset, Reasoner]:
        assert self.reasoner is not None  # only a checkpoint may lack one
        task = training.task_for(
            self.data, self.reasoner, self.settings.norm, eps, self.settings.preset
        )
        create, cuts = functools.partial(backends.create, name), self.settings.regions
        backend = Grid(create, task, cuts) if cuts else create(task)
        return backend.to(self.device), self.data, self.reasoner

    def _train(self, name: str, eps: float, seed: int) -> Classifier:
        torch.manual_seed(seed)
        model = training.train(
            *self._backend(name, eps),
            epochs=self.settings.epochs,
            seconds=self.settings.seconds,
            learn_weights=self.settings.learn_weights,
            label=f"train {name}, eps {show_budget(eps)}",
        )
        model.settings |= {"backend": name, "seed": seed}
        return model

    @torch.no_grad()
    def _check(self, name: str) -> None:
        """Try each certifier on the untrained model."""
        norm, example = self.settings.norm, self.test.x[:1]
        try:
            model = self.loaded or training.assemble(*self._backend(name, self.settings.eps[0]), 2)
            model.check_inputs(self.test.x)
            if (found := model(example).shape[1]) != len(self.data.classes):
                raise InputError(f"it has {found} classes, and the data {len(self.data.classes)}")
            for certifier in self.settings.certifier or [default_certifier(model, norm)]:
                bounds.create(certifier, model.network, example, norm, model.domain)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
