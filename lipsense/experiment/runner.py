"""Runs an experiment from its settings to its output folder."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lipsense import backends, distributed
from lipsense.backends.regional import Grid
from lipsense.certification import certify, default_certifier
from lipsense.data import Dataset, hashing, load_dataset
from lipsense.devices import choose_device, describe
from lipsense.errors import InputError
from lipsense.experiment import checkpoints, knowledge
from lipsense.experiment.autoattack import check_autoattack
from lipsense.experiment.evaluation import Outcome, Searches, evaluate
from lipsense.experiment.fields import attribute_fields, set_fields
from lipsense.experiment.folder import describe_run, file_digest
from lipsense.experiment.inputs import (
    choose_data,
    metadata_of,
    reading_for,
    with_budget,
)
from lipsense.experiment.results import Report, Results, file_stem
from lipsense.experiment.settings import READING, TABLE_READING, Settings
from lipsense.io.files import digest
from lipsense.io.resuming import ResumeStore
from lipsense.layers import Smoothed
from lipsense.model import Classifier, check_range
from lipsense.reasoning.decision import Reasoner
from lipsense.reasoning.hierarchy import Hierarchy
from lipsense.reporting import tables
from lipsense.reporting.attributes import attribute_files
from lipsense.reporting.classes import class_tables
from lipsense.reporting.comparison import comparisons
from lipsense.reporting.counterexamples import Counterexamples
from lipsense.reporting.overview import overview
from lipsense.reporting.plots import comparison_plots
from lipsense.reporting.tables import show_budget
from lipsense.rules import reasoner_for
from lipsense.smoothing import DRAWS, is_storable, smooth
from lipsense.storage import model_file
from lipsense.storage.onnx import OnnxModule
from lipsense.threat import Threat, checked_units
from lipsense.training import trainer
from lipsense.training.objective import Objective


def _table(rows: list[tables.Row]) -> tables.Table:
    families = {f"family_{flag}": (f"family {flag} %", 100, 2) for flag in tables.FLAGS}
    return tables.accuracies(rows, tables.KEYS, **families)


def _files(results: Results) -> dict[str, bytes]:
    plots = comparison_plots(comparisons({"": results}))
    return plots | class_tables(results) | attribute_files(results.rows)


def _overview(results: Results) -> list[tables.Table]:
    return list(map(overview, comparisons({"": results})))


_REPORT = Report(tables.KEYS, _table, _files, overview=_overview)


def _default_backend(norm: str, data: Dataset) -> str:
    """Tables get interval-net: linf-dist takes maxima, so it cannot add up weak features."""
    if norm == "l2":
        return "groupsort"
    return "interval-net" if len(data.train.shape) == 1 else "linf-dist"


def _new_reasoner(
    settings: Settings, data: Dataset, device: torch.device
) -> tuple[Reasoner, Dataset]:
    """The reasoner, and the data with any classes that only the rules define."""
    # A user's architecture has an output for each class or atom, and none for other attributes.
    is_fixed = any(map(backends.is_architecture, settings.backend))
    reasoner = reasoner_for(data.classes, None if is_fixed else data.rules, settings.rules)
    if not is_fixed:
        reasoner = knowledge.with_attribute_labels(reasoner, data)
    reasoner = knowledge.with_columns(reasoner, data)
    if not is_fixed:
        reasoner, data = knowledge.with_defined_classes(reasoner, data)
    reasoner = reasoner.replace(decision=settings.decision or "marginal")
    Objective(reasoner, device, settings.learn_weights)  # refuses rules that it cannot train on
    return reasoner, data


def _smoothed(given: nn.Module, settings: Settings, data: Dataset, example: Tensor) -> Classifier:
    """The checkpoint's majority vote under `--sigma`."""
    assert settings.sigma is not None
    if settings.rules or settings.decision:
        raise InputError("--sigma votes on the model's own answer, so it takes no other rules")
    base = given.classifier(example.shape[1:]).network if isinstance(given, OnnxModule) else given
    model = smooth(base, example, settings.sigma, draws=settings.draws or DRAWS)
    if not isinstance(given, Classifier):
        model.domain = data.domain
        model.metadata = replace(model.metadata, backend=str(settings.checkpoint))
    return model


def _fingerprint(model: Classifier, checkpoint: Path | None) -> str:
    if is_storable(model):
        return model_file.fingerprint(model)
    tensors = (t.cpu().reshape(-1).view(torch.uint8).numpy() for t in model.state_dict().values())
    return digest(str(file_digest(checkpoint)).encode(), *tensors)


def _checked_model(
    given: nn.Module, settings: Settings, data: Dataset, classes: Sequence[str] | None
) -> Classifier:
    classes = classes or data.classes
    checkpoints.check_checkpoint(settings, metadata_of(given), classes, data)
    if settings.seconds or settings.regions or settings.learn_weights:
        raise InputError("--seconds, --regions and --learn-weights do not apply to a --checkpoint")
    if settings.train_eps is not None:
        raise InputError("--train-eps does not apply to a --checkpoint")
    example = data.test[data.test.spread_sample(32)].x
    if settings.sigma:
        given = _smoothed(given, settings, data, example)
    model = checkpoints.prepare(given, settings, example, data.domain, classes, data.layout)
    model.metadata = checkpoints.metadata_to_save(model, settings, data)
    return model


def _methods(settings: Settings, reasoner: Reasoner | None) -> list[str]:
    offered = ["none"] if reasoner is None or reasoner.class_sensors is not None else []
    if reasoner:
        offered += ["lagrangian", "exact"] if reasoner.best_method == "exact" else ["lagrangian"]
    if missing := set(settings.reasoning) - set(offered):
        raise InputError(f"--reasoning {missing.pop()} is impossible or too costly for this model")
    # With "exactly one class" as the only rule, reasoning changes no answer.
    idle = "none" in offered and reasoner and not reasoner.kb.program.rules
    return [m for m in offered if m in (settings.reasoning or (["none"] if idle else offered))]


class Experiment:
    """One run. The constructor checks every setting, so that nothing fails after training.

    Without `tests` it only trains, and does not check the test set for training samples.
    """

    def __init__(self, settings: Settings, data: Dataset | None = None, tests: bool = True) -> None:
        if settings.epochs and settings.seconds:
            raise InputError("give --epochs or --seconds, not both")
        if (settings.draws and not settings.sigma) or (settings.sigma and not settings.checkpoint):
            raise InputError("--sigma smooths a trained model, and --draws goes with --sigma")
        if settings.sigma:
            settings = replace(settings, norm=settings.norm or "l2")
        self.device, given = choose_device(settings.device), checkpoints.read_checkpoint(settings)
        metadata = metadata_of(given)
        settings = with_budget(settings, metadata)
        reading = reading_for(settings, given)
        reading = replace(reading, test_only=metadata.is_trained and not settings.validation)
        dataset, data = choose_data(settings, metadata, reading, data, tests)
        if isinstance(given, Classifier) and reading.budgets is None:  # count eps in its units
            layout = replace(data.layout, unit=metadata.unit)
            data = replace(data, units=metadata.units, layout=layout)
        if reading.classes and list(reading.classes[: len(data.classes)]) == data.classes:
            data = replace(data, classes=list(reading.classes))  # rules may have defined more
        self.data, self.loaded = data, None
        self.reasoner: Reasoner | None
        if given is None:
            names = settings.backend or [_default_backend(settings.norm, data)]
            self.reasoner, self.data = _new_reasoner(settings, data, self.device)
        else:
            self.loaded = _checked_model(given, settings, data, reading.classes).to(self.device)
            names = [str(self.loaded.metadata.backend or "checkpoint")]
            self.reasoner = self.loaded.reasoner
        self.settings = replace(settings, dataset=dataset, backend=names)
        self.methods = _methods(settings, self.reasoner)
        self._searches = collections.defaultdict[str, Searches](dict)  # by backend
        self.index = self.data.test.spread_sample(settings.limit)
        self.test = self.data.test.subset(self.index) if settings.limit else self.data.test
        domain = self.loaded.domain if self.loaded else self.data.domain
        example, moving = self.test[:1].x.to(self.device), not data.layout.categories
        units = checked_units(data.units, example, moving) if data.units else None
        self.threat = Threat(settings.norm, domain, units)
        for split in [self.test] if self.loaded else [self.data.train, self.test]:
            for x in map((self.loaded or self.data).filled, split.chunks()):
                check_range(x, domain)
                if self.reasoner and self.reasoner.ties:
                    self.reasoner.ties.check(x)
        for name in self.settings.backend:
            self._check(name)

    def run(self, out: Path | None = None) -> Results:
        with self.open(_REPORT, out) as results:
            for fields, eps, model in self.models(results):
                self._evaluate(model, eps, fields, results)
                results.publish()
        return results

    def open(self, report: Report, out: Path | None = None) -> Results:
        """The output folder, which a `with` statement locks. `out` overrides the settings."""
        return Results(out or self.settings.out, self.describe(), report)

    def describe(self) -> dict[str, Any]:
        """The `run` part of the folder's index."""
        rules = self.reasoner.kb.text if self.reasoner else None
        columns = self.data.layout.as_dict()
        columns.pop("training_samples", None)
        inputs: dict[str, Any] = {"units": self.data.units, "columns": columns}
        inputs["domain"] = self.threat.domain
        inputs["test samples"] = digest(hashing.sample_hashes(self.test).tobytes())
        if self.data.attributes:
            labels = (split.attributes for split in (self.data.train, self.data.test))
            parts = (each.tobytes() for each in labels if each is not None)
            inputs["attribute labels"] = [self.data.attributes, digest(*parts)]
        if self.loaded:
            inputs["checkpoint"] = _fingerprint(self.loaded, self.settings.checkpoint)
        elif distributed.size() > 1:  # it decides how batches are split, and so the weights
            inputs["number of processes"] = distributed.size()
        elif self.settings.seconds:
            inputs["hardware, which --seconds depends on"] = describe(self.device)
        run = describe_run(self.settings, self.data, rules, self.device, **inputs)
        if any(other != run["inputs"] for other in distributed.gather(lambda: run["inputs"])):
            raise InputError("the processes differ in their data, rules, model or release")
        return run

    def pending(self, results: Results) -> Iterator[tuple[str, float, int]]:
        """Each backend, budget and seed that has no rows yet."""
        settings = self.settings
        for name, eps, seed in itertools.product(settings.backend, settings.eps, settings.seed):
            if not results.has(backend=name, eps=eps, seed=seed):
                yield name, eps, seed

    def models(self, results: Results) -> Iterator[tuple[tables.Row, float, Classifier]]:
        """Each model that has no rows yet, with its rows' fields and its budget."""
        settings = self.settings
        budgets = len(settings.eps) if settings.train_eps is None else 1
        alone = self.loaded or len(settings.backend) * budgets * len(settings.seed) == 1
        for name, eps, seed in self.pending(results):
            trained_at = settings.trained_at(eps)
            stem = "model" if alone else file_stem("model", name, trained_at, seed)
            make = functools.partial(
                self.train, name, trained_at, seed, results.resume_store / stem
            )
            unsaved = None if self.loaded is None or is_storable(self.loaded) else self.loaded
            model = unsaved or results.model(stem, make, self.device)
            is_smoothed = any(isinstance(layer, Smoothed) for layer in model.network)
            fields = {
                "backend": name,
                "seed": seed,
                "model": None if unsaved else f"{stem}.safetensors",
                "unit": self.data.layout.unit,
                "train_seconds": model.metadata.train_seconds,
                "epochs": model.metadata.epochs,
                "category_changes": model.schema and model.schema.changes,
                "covers": model.schema and model.schema.covers(is_smoothed),
            }
            yield fields, eps, model

    def train(self, name: str, eps: float, seed: int, resume_store: ResumeStore) -> Classifier:
        if self.loaded:
            return self.loaded
        torch.manual_seed(seed)
        model = trainer.train(
            *self._untrained(name, eps),
            epochs=self.settings.epochs,
            seconds=self.settings.seconds,
            learn_weights=self.settings.learn_weights,
            label=f"train {name}, eps {show_budget(eps)}",
            resume_store=resume_store,
        )
        model.metadata = replace(model.metadata, backend=name, seed=seed)
        return model

    def _evaluate(
        self, model: Classifier, eps: float, fields: tables.Row, results: Results
    ) -> None:
        names = {} if self.test.names is None else {"sample": self.test.names}
        seed, hierarchy = fields["seed"], Hierarchy(model.reasoner, self.data.classes)
        fields = fields | attribute_fields(model, self.test, self.data.attributes, seed)
        search = not self.settings.eps_only
        serves_every_eps = self.loaded or self.settings.train_eps is not None
        for variant, methods in self._variants(model):
            how = self.test, self.threat, eps, self._certifiers(model), methods, seed
            store = results.resume_store / file_stem(fields["backend"], eps, seed, *methods)
            found = evaluate(
                variant,
                *how,
                resume_store=store,
                search=search,
                searches=self._searches[fields["backend"]] if serves_every_eps else None,
                families=hierarchy.families if search else None,
                attack=self.settings.attack,
            )
            stem = file_stem(fields["backend"], "rules" if variant.reasoner else "plain", eps, seed)
            saved = self._save_counterexamples(found[0], f"counterexamples/{stem}", results)
            for outcome in found:
                shares, columns = set_fields(outcome, hierarchy)
                radii = outcome.certificate.radius * outcome.clean
                shares["average_radius"] = radii.mean().item() if search else None
                shares |= {"attack": self.settings.attack, "counterexamples": saved}
                results.add(fields | shares, outcome, self.index, self.test.y, **names, **columns)

    def _save_counterexamples(self, outcome: Outcome, stem: str, results: Results) -> str | None:
        """The name of their file, or None if the attack found none."""
        assert outcome.has_example is not None
        if not len(rows := outcome.has_example.nonzero()[:, 0].cpu()):
            return None
        samples, data = self.test[rows], self.data
        parts = self.index[rows], samples.x, outcome.examples, samples.y, outcome.example_classes
        found = Counterexamples(*(part.cpu().numpy() for part in parts))  # type: ignore[union-attr]

        def write() -> None:
            about = data.classes, self.threat.domain, data.layout.features, data.units
            results.write(f"{stem}.npz", found.as_npz())
            results.write(f"{stem}.png", found.as_png(*about))

        distributed.lead(write)
        return f"{stem}.npz"

    def _certifiers(self, model: Classifier) -> Sequence[str]:
        return self.settings.certifier or [default_certifier(model, self.settings.norm)]

    def _variants(self, model: Classifier) -> list[tuple[Classifier, list[Any]]]:
        """The model without and with its rules, each with the reasoning methods to certify by."""
        reasoned = [method for method in self.methods if method != "none"]
        plain = [(model.without_reasoning(), [None])] if "none" in self.methods else []
        return [*plain, (model, reasoned)] if reasoned else [*plain]

    def backend(self, name: str, eps: float, data: Dataset, reasoner: Reasoner) -> backends.Backend:
        """An untrained backend on the run's device."""
        task = trainer.task_for(data, reasoner, self.settings.norm, eps, self.settings.preset)
        create, cuts = functools.partial(backends.create, name), self.settings.regions
        if cuts and len(task.input_shape) == 1:
            raise InputError("--regions cuts images, and these samples are vectors")
        return (Grid(create, task, cuts) if cuts else create(task)).to(self.device)

    def _untrained(self, name: str, eps: float) -> tuple[backends.Backend, Dataset, Reasoner]:
        assert self.reasoner is not None  # only a checkpoint may lack one
        return self.backend(name, eps, self.data, self.reasoner), self.data, self.reasoner

    @torch.no_grad()
    def _check(self, name: str) -> None:
        """Try each certifier on the untrained model. That loads its kernels before any timing."""
        example = self.test[:1].x.to(self.device)
        try:
            eps = self.settings.trained_at(self.settings.eps[0])
            model = self.loaded or trainer.assemble(*self._untrained(name, eps), 2)
            if (found := model(example).shape[1]) != len(self.data.classes):
                raise InputError(f"it has {found} classes, and the data {len(self.data.classes)}")
            if self.settings.attack == "autoattack":
                check_autoattack(model, example, self.threat)
            for certifier in self._certifiers(model):
                certify(model, example, self.threat, certifier=certifier, search=False)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None


def train(
    data: Any = "mnist-5k",
    *,
    norm: str = "linf",
    eps: float = 0.1,
    backend: str | None = None,
    rules: str | Path | None = None,
    seed: int = 0,
    **options: Any,
) -> Classifier:
    """Train on a `lipsense.data.Dataset`, or on any source that `load_dataset` takes.

    `options` are `preset`, `epochs`, `seconds`, `device` and the others of `lipsense train`.
    """
    chosen = {"backend": [backend] if backend else [], "rules": rules and Path(rules)}
    settings = Settings(norm=norm, eps=[eps], dataset="given", **chosen | options)  # type: ignore[arg-type]
    with distributed.joined(), torch.random.fork_rng():
        if not isinstance(data, Dataset):
            data = load_dataset(data, settings.data_dir, reading_for(settings, None))
        elif unused := [name for name in (*READING, *TABLE_READING) if name in options]:
            raise InputError(f"the data is loaded already, so give {unused[0]} to load_dataset")
        experiment = Experiment(settings, data, tests=False)
        name = experiment.settings.backend[0]
        return experiment.train(name, settings.trained_at(eps), seed, ResumeStore())
