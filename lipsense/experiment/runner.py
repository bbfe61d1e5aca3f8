"""Runs an experiment from its settings to its output folder."""

import hashlib
import importlib.metadata
import itertools
import platform
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from lipsense import backends, bounds, storage, training
from lipsense.certification import default_certifier
from lipsense.data import HELD_OUT, NAMES, Dataset, Split, load_dataset
from lipsense.devices import choose_device, describe
from lipsense.errors import InputError
from lipsense.experiment.evaluation import evaluate
from lipsense.experiment.results import Results, file_stem
from lipsense.experiment.settings import Settings, show_budget
from lipsense.model import Classifier
from lipsense.reasoning.decision import Reasoner
from lipsense.reasoning.knowledge_base import read_rules
from lipsense.rules import reasoner_for

_DEFAULT_BACKENDS = {"linf": "linf-dist", "l2": "groupsort"}
_PACKAGES = ("lipsense", "torch", "numba", "numpy")


def _was_trained_on(trained: str, tested: str) -> bool:
    """`mnist-5k` and every validation split are cut from a training set."""
    inside_mnist = trained.removesuffix(HELD_OUT) == "mnist" and tested.startswith("mnist-5k")
    return inside_mnist or tested == trained + HELD_OUT


def _default_dataset(checkpoint: Classifier | None) -> str:
    name = str(checkpoint.settings.get("dataset", NAMES[0]) if checkpoint else NAMES[0])
    if (name := name.removesuffix(HELD_OUT)) not in NAMES:
        raise InputError(f"the checkpoint was trained on {name!r}; give its folder as --dataset")
    return name


def _fitted(model: Classifier, settings: Settings, data: Dataset) -> Classifier:
    """The checkpoint, checked against the data and under any new rules."""
    if settings.backend or settings.epochs or settings.seconds:
        raise InputError(
            "--checkpoint skips training, so --backend, --epochs and --seconds do not apply"
        )
    if model.classes and [c.lower() for c in model.classes] != [c.lower() for c in data.classes]:
        raise InputError(f"the checkpoint has the classes {model.classes}, not {data.classes}")
    if _was_trained_on(trained := str(model.settings.get("dataset")), data.name):
        raise InputError(
            f"the checkpoint was trained on the test images of {data.name}; pass "
            f"--dataset {trained.removesuffix(HELD_OUT)}, without --validation"
        )
    if settings.rules:
        return model.with_rules(read_rules(settings.rules), data.classes, str(settings.rules))
    return model


def _methods(settings: Settings, reasoner: Reasoner | None) -> list[str]:
    offered = ["none"] if reasoner is None or reasoner.class_sensors is not None else []
    if reasoner:
        offered += ["lagrangian", "exact"] if reasoner.best_method == "exact" else ["lagrangian"]
    if missing := set(settings.reasoning) - set(offered):
        raise InputError(f"--reasoning {missing.pop()} is impossible or too costly for this model")
    return [method for method in offered if method in (settings.reasoning or offered)]


def _digest(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


class Experiment:
    """Making one checks every setting, so that nothing fails after the training."""

    def __init__(self, settings: Settings, data: Dataset | None = None) -> None:
        self.device = choose_device(settings.device)
        stored = storage.load(settings.checkpoint) if settings.checkpoint else None
        dataset = settings.dataset or _default_dataset(stored)
        data = data or load_dataset(dataset, settings.data_dir)
        self.data = data.for_validation() if settings.validation else data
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
            self.reasoner = reasoner_for(data.classes, data.rules, settings.rules)
        self.methods = _methods(settings, self.reasoner)
        self.index = self.data.test.spread_sample(settings.limit)
        chosen = self.data.test[self.index]
        self.test = Split(chosen.x.to(self.device), chosen.y.to(self.device))
        for name in self.settings.backend:
            self._check(name)

    def run(self) -> Results:
        settings = self.settings
        results = Results(settings.out or _new_folder(), self._description())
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
            for variant, methods in self._variants(model):
                certifiers = settings.certifier or [default_certifier(model, settings.norm)]
                for outcome in evaluate(
                    variant, self.test, settings.norm, eps, certifiers, methods, seed
                ):
                    results.add(fields, outcome, self.index, self.test.y)
            results.publish()
        return results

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
        return backends.create(name, task).to(self.device), self.data, self.reasoner

    def _train(self, name: str, eps: float, seed: int) -> Classifier:
        torch.manual_seed(seed)
        model = training.train(
            *self._backend(name, eps),
            epochs=self.settings.epochs,
            seconds=self.settings.seconds,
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

    def _description(self) -> dict[str, Any]:
        data, settings = self.data, self.settings
        tensors = (t.contiguous().numpy() for s in (data.train, data.test) for t in (s.x, s.y))
        return {
            "data": data.name,
            "settings": {k: v for k, v in asdict(settings).items() if k not in ("out", "data_dir")},
            "inputs": {
                "release": importlib.metadata.version("lipsense"),
                "data content": _digest(*tensors),
                "rule text": self.reasoner and _digest(self.reasoner.kb.text.encode()),
                "checkpoint content": settings.checkpoint
                and _digest(settings.checkpoint.read_bytes()),
            },
            "versions": {"python": platform.python_version()}
            | {name: importlib.metadata.version(name) for name in _PACKAGES},
            "hardware": describe(self.device),
        }


def _new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs"))
    return Path("runs", folder.name)
