"""Trains the sensors of a reader through its rules, from whatever labels there are."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lipsense import backends, distributed
from lipsense.backends import Backend, Recipe
from lipsense.backends.groupsort import RadiusLoss
from lipsense.data import Dataset, Split
from lipsense.devices import choose_device
from lipsense.errors import InputError, listing
from lipsense.io.resuming import ResumeStore
from lipsense.layers.muon import stiefel_weights
from lipsense.model import Classifier, as_classifier, check_range, check_shape
from lipsense.network.frozen import copy_of
from lipsense.rules import reasoner_for
from lipsense.specification import Goal
from lipsense.structured.objective import BoundLoss, Part, goal_against, rule_goal
from lipsense.structured.reader import Reader
from lipsense.structured.sensors import Sensor
from lipsense.structured.structure import Inputs, SensorLayout, Structure
from lipsense.threat import Domain, Threat, check_budget
from lipsense.training import trainer
from lipsense.training.loop import optimise

_STATISTICS_SAMPLES = 4000
_MOST_EPOCHS = 300
_PRESETS = ("quick", "standard", "paper")
Labels = Mapping[str | None, Any]


class Examples:
    """Samples of one structure. `labels` holds their answers to some queries, NaN where unknown."""

    def __init__(self, structure: Structure, x: Inputs, labels: Labels) -> None:
        self.structure, self.parts = structure, structure.split(x)
        if not isinstance(labels, Mapping) or not labels or not len(self):
            raise InputError("training needs samples, and their answers to at least one query")
        queries = [structure.query(text) for text in labels]
        formulas = [query.worlds for query in queries if query.worlds is not structure.worlds]
        if len(formulas) > 1:
            raise InputError("labels can answer one formula; give the others atoms in the rules")
        self.worlds = formulas[0] if formulas else structure.worlds
        self.observed = torch.full((len(self), len(self.worlds.atoms)), torch.nan, device="cpu")
        clashes = torch.zeros(len(self), dtype=torch.bool, device="cpu")
        for query, answers in zip(queries, labels.values(), strict=True):
            if len(said := query.observed(answers).float().cpu()) != len(self):
                raise InputError(f"there are {len(self)} samples and {len(said)} labels")
            known = self.observed[:, : said.shape[1]]
            clashes |= ((known - said).abs() > 0).any(1)
            known.copy_(known.fmax(said))
        for rows in torch.arange(len(self), device="cpu").split(10_000):
            observed = self.observed[rows]
            clashes[rows] |= self.worlds.best(torch.zeros_like(observed), observed)[0].isinf()
        if clashes.any():
            raise InputError(
                f"the labels of sample {int(clashes.nonzero()[0])} contradict each other, the hard "
                "rules or the word list"
            )

    def __len__(self) -> int:
        return len(self.parts[0])


@dataclass(frozen=True)
class Learner:
    """A backend that is to be trained. `data` has its training inputs; no label of it is read."""

    backend: Backend
    data: Dataset

    @classmethod
    def create(
        cls, name: str, data: Dataset, outputs: int, norm: str, eps: float, preset: str
    ) -> "Learner":
        task = trainer.task_for(data, reasoner_for("01", None), norm, eps, preset)
        backend = backends.create(name, replace(task, sensors=outputs))
        if backend.certifier == "smoothing":
            raise InputError(f"{name} is smoothed, and a reader needs bounds that are proofs")
        if isinstance(own := getattr(backend, "criterion", None), RadiusLoss):
            backend.criterion = BoundLoss(own)  # type: ignore[assignment]
        return cls(backend, data)

    def finish(self, layout: SensorLayout, **metadata: Any) -> Classifier:
        ruled = trainer.assemble(
            self.backend, self.data, reasoner_for("01", None), _STATISTICS_SAMPLES
        )
        return Classifier(
            ruled.network,
            input_shape=ruled.input_shape,
            domain=ruled.domain,
            classes=layout.classes,
            settings=replace(ruled.metadata, **metadata),
        ).eval()


def _joint_recipe(learners: Sequence[Learner]) -> Recipe:
    """One recipe for all. Each backend keeps its own learning rate, as a share of this one's."""
    recipes = [learner.backend.recipe for learner in learners]
    recipe = max(recipes, key=lambda each: (each.vector_share is not None, each.samples))
    for learner, own in zip(learners, recipes, strict=True):
        if stiefel_weights(learner.backend):
            recipe = replace(recipe, learning_rate=own.learning_rate, muon_rate=own.muon_rate)
    return recipe


class _Step:
    """The loss of one batch: each backend's own, with the other sensors' scores held still."""

    def __init__(
        self, examples: Sequence[Examples], sensors: Mapping[str, Learner | Classifier]
    ) -> None:
        self.examples, self.layouts = examples, examples[0].structure.sensors
        self.learners = {n: each for n, each in sensors.items() if isinstance(each, Learner)}
        self.fixed = {
            name: Sensor(name, each, self.layouts[name])
            for name, each in sensors.items()
            if not isinstance(each, Learner)
        }
        self.device = next(next(iter(self.learners.values())).backend.parameters()).device
        self.preprocessing = {
            name: trainer.Preprocessing(e.data, e.backend.task.eps, e.backend.recipe.distortion)
            for name, e in self.learners.items()
        }
        self.ends = torch.tensor([0, *map(len, examples)], device="cpu").cumsum(0).tolist()

    def __call__(self, rows: Tensor, progress: float) -> Tensor:
        spans = zip(self.examples, self.ends, self.ends[1:], strict=False)
        chosen = [(each, rows[(rows >= low) & (rows < high)] - low) for each, low, high in spans]
        chosen = [(each, own) for each, own in chosen if len(own)]
        inputs, sizes, outputs = {}, {}, {}
        for name in self.layouts:
            read = [e.structure.read_by(name, [p[own] for p in e.parts]) for e, own in chosen]
            x, sizes[name] = torch.cat(read).to(self.device), list(map(len, read))
            inputs[name] = self.preprocessing[name](x) if name in self.learners else x
            if len(self.layouts) > len(self.fixed) + 1 or name in self.fixed:
                outputs[name] = self._scores(name, inputs[name], progress)

        def loss(name: str) -> Tensor:
            def goal_at(logits: Tensor) -> Goal:
                current = outputs | {name: logits.detach()}
                split = zip(*(current[n].split(sizes[n]) for n in self.layouts), strict=True)
                parts = [
                    Part(e.structure, e.worlds, e.observed[own], e.structure.joined(scores))
                    for (e, own), scores in zip(chosen, split, strict=True)
                ]
                return rule_goal(parts, name)

            return self.learners[name].backend.loss(inputs[name], goal_at, progress)

        return torch.stack(list(map(loss, self.learners))).sum()

    @torch.no_grad()
    def _scores(self, name: str, x: Tensor, progress: float) -> Tensor:
        if name in self.fixed:
            return self.fixed[name].scores(x)
        seen = []

        def record(logits: Tensor) -> Goal:  # a backend shows its logits only to its goal
            seen.append(logits.detach())
            return Goal(*goal_against(logits > 0, is_class=False))

        self.learners[name].backend.loss(x, record, progress)
        return seen[0]


def train_sensors(
    examples: Sequence[Examples],
    sensors: Mapping[str, Learner | Classifier],
    *,
    epochs: float | None = None,
    least_epochs: float = 0.0,
    label: str = "train",
    resume_store: ResumeStore = ResumeStore(),  # noqa: B008
) -> dict[str, Classifier]:
    """Trains the learners among `sensors` together. The examples' structures may differ, as those
    of words of several lengths do, if they name the same sensors with the same outputs.

    Without `epochs`, it trains for the recipe's length, or for `least_epochs` if that is longer.
    """
    step, count = _Step(examples, sensors), sum(map(len, examples))
    learners = list(step.learners.values())
    recipe, first = _joint_recipe(learners), next(iter(step.learners))
    # A recipe counts single inputs, and one sample has several.
    each = sum(len(e) * len(e.structure.sensors[first].inputs) for e in examples) / count
    epochs = epochs or min(max(recipe.samples / each / count, least_epochs), _MOST_EPOCHS)
    size = max(2, round(recipe.batch_size / each))
    recipe = replace(recipe, samples=math.ceil(epochs * count), batch_size=size)
    groups = [(e.backend, e.backend.recipe.learning_rate / recipe.learning_rate) for e in learners]
    done = optimise(groups, step, count, recipe, label=label, resume_store=resume_store)
    about = {"epochs": done.seen / count, "train_seconds": done.seconds}
    return {
        name: each.finish(step.layouts[name], **about) if isinstance(each, Learner) else each
        for name, each in sensors.items()
    }


def _inputs_of(name: str, examples: Sequence[Examples], domain: Domain, shift: int) -> Dataset:
    read = [each.structure.read_by(name, each.parts).cpu() for each in examples]
    for x in read:
        check_shape(x, tuple(read[0].shape[1:]), domain)
        check_range(x, domain)
    if shift and not (read[0].ndim == 4 and 0 < shift < min(read[0].shape[2:])):
        raise InputError("a shift needs images [channels, height, width] that are larger than it")
    split = Split(x := torch.cat(read), torch.zeros(len(x), dtype=torch.long))
    return Dataset("given", split, split[:0], [], shift=shift, domain=domain)


def train_reader(
    structure: Structure,
    x: Inputs,
    labels: Labels,
    sensors: Mapping[str, str | nn.Module],
    *,
    norm: str = "linf",
    eps: float | Mapping[str, float] = 0.1,
    domain: Domain | Mapping[str, Domain] = None,
    shift: int | Mapping[str, int] = 0,
    preset: str = "quick",
    epochs: float | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Reader:
    """Trains a reader on the certified margin of its labels, through its rules.

    `labels` maps queries to their answers, with NaN where one is unknown. `sensors` gives each
    sensor a backend's name, or a trained model that stays as it is. `eps`, the inputs' `domain`
    and the pixels by which to `shift` training images are for all sensors, or for each by name.
    """
    if not isinstance(sensors, Mapping) or set(sensors) != set(structure.sensors):
        names = listing(list(structure.sensors))
        raise InputError(f"give a backend or a model for each of the sensors {names}, by name")
    if not any(isinstance(each, str) for each in sensors.values()):
        raise InputError("every sensor is a trained model already; make a Reader of them")
    if preset not in _PRESETS or not 0 < (1 if epochs is None else epochs) < math.inf:
        raise InputError(f"the preset must be one of {listing(_PRESETS)}, and the epochs positive")
    examples, on = [Examples(structure, x, labels)], choose_device(device)

    def sensor(name: str) -> Learner | Classifier:
        def own(setting: Any) -> Any:
            if isinstance(setting, Mapping) and name not in setting:
                raise InputError(f"a setting by sensor has no entry for {name!r}")
            return setting[name] if isinstance(setting, Mapping) else setting

        if not isinstance(given := sensors[name], str):
            return as_classifier(copy_of(as_classifier(given))).to(on)
        data = _inputs_of(name, examples, own(domain), own(shift))
        outputs, budget = structure.sensors[name].atoms.shape[1], check_budget(own(eps))
        learner = Learner.create(given, data, outputs, Threat(norm).norm, budget, preset)
        learner.backend.to(on)
        return learner

    with distributed.joined(), torch.random.fork_rng():
        torch.manual_seed(seed)
        ready = {name: sensor(name) for name in structure.sensors}
        return Reader(structure, train_sensors(examples, ready, epochs=epochs))
