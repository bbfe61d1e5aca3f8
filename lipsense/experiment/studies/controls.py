"""The rules against controls of equal cost: no rules, random attributes, and a learned head."""

import functools

import torch
from torch import Tensor, nn

from lipsense.backends.base import Backend, GoalAt
from lipsense.experiment.evaluation import evaluate
from lipsense.experiment.results import Report, Results
from lipsense.experiment.settings import Settings
from lipsense.experiment.studies.study import Study, attribute_table, coded
from lipsense.layers.linear import filled
from lipsense.model import Classifier
from lipsense.network import freeze
from lipsense.reporting import tables
from lipsense.reporting.plots import radius_plots
from lipsense.rules import reasoner_for
from lipsense.specification import Goal
from lipsense.training import trainer

_KEYS = ("backend", "certifier", "control", "norm", "eps")
CONTROLS = ("rules", "no rules", "random attributes", "learned head")


class WithHead(Backend):
    """A backend's sensors, and a dense layer from them to the classes that trains with them."""

    def __init__(self, sensors: Backend, start: Tensor) -> None:
        super().__init__(sensors.task, sensors.network, sensors.certifier, sensors.recipe)
        self.sensors, self.head = sensors, nn.Linear(start.shape[1], len(start), bias=False)
        self.head.weight.data = start.float()

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        def through_head(logits: Tensor) -> Goal:
            goal = goal_at(self.head(logits))
            matrix = goal.matrix @ self.head.weight
            scale = 2 / matrix.abs().sum(2)
            truth = (goal.truth @ self.head.weight.detach() > 0).float()
            return Goal(matrix * scale[..., None], goal.offset * scale, truth, goal.rivals)

        return self.sensors.loss(x, through_head, progress)

    def finish(self, x: Tensor) -> nn.Module:
        *body, last = freeze(self.sensors.finish(x))
        if not isinstance(last, nn.Linear):
            return nn.Sequential(*body, last, self.head)
        weight = self.head.weight  # one dense layer keeps the pairwise bound
        merged = nn.Linear(last.in_features, len(weight), device="meta")
        return nn.Sequential(*body, filled(merged, weight @ last.weight, weight @ last.bias))


def _shuffled(table: Tensor) -> Tensor:
    """Each attribute holds for as many classes as before, but for random ones."""
    return table.gather(0, torch.rand(table.shape).argsort(0))


def _train(study: Study, name: str, eps: float, control: str) -> Classifier:
    data, reasoner, table = study.data, study.reasoner, attribute_table(study.reasoner)
    plain = reasoner_for(data.classes, None)
    if control == "random attributes":
        reasoner = coded(_shuffled(table), class_sensors=True)
    backend = study.experiment.backend(
        name, eps, data, plain if control == "no rules" else reasoner
    )
    if control == "learned head":
        start = torch.randn(len(data.classes), backend.task.sensors)
        backend = WithHead(backend, start).to(study.experiment.device)
    reasoner = plain if control in ("no rules", "learned head") else reasoner
    label = f"train {name}, {control}"
    return trainer.train(backend, data, reasoner, epochs=study.settings.epochs, label=label)


def _measure(study: Study, name: str, eps: float, seed: int) -> None:
    for control in CONTROLS:
        train = functools.partial(_train, study, name, eps, control)
        model = study.model(train, seed, name, control, eps)
        (outcome,) = evaluate(model, study.test, study.experiment.threat, eps, [None], [None], seed)
        fields = {"backend": name, "seed": seed, "control": control}
        fields["train_seconds"] = model.metadata.train_seconds
        study.results.add(fields, outcome, study.experiment.index, study.test.y)


def run(settings: Settings) -> Results:
    study = Study(settings)
    attribute_table(study.reasoner)
    table = functools.partial(tables.accuracies, keys=_KEYS)
    plots = functools.partial(radius_plots, keys=_KEYS)
    return study.run(Report(_KEYS, table, plots), functools.partial(_measure, study))
