"""Trains a backend on a data set, and assembles the model."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lipsense.backends import Backend, Task
from lipsense.data import Dataset, Split
from lipsense.devices import device_of, work_clock
from lipsense.io.metadata import Metadata
from lipsense.io.resuming import ResumeStore
from lipsense.layers import Affine, LinfDistance, SortNetLayer
from lipsense.layers.linear import filled
from lipsense.model import Classifier
from lipsense.network import freeze
from lipsense.reasoning.attributes import Attributes
from lipsense.reasoning.decision import Reasoner
from lipsense.training.distortion import distort
from lipsense.training.loop import optimise
from lipsense.training.objective import Objective

_STATISTICS_SAMPLES = 4000
_CHECKED_SAMPLES = 1000  # on which the attribute sensors are measured
_WEIGHTS_RATE = 0.02  # for the weights of rules, and the attributes' biases
_SHORT_RUN = 100_000  # training samples
_MOST_EPOCHS = 300  # at the quick preset; a small table would only be learned by heart
_ENOUGH_SPREAD = 10  # budgets; a feature that spreads this far gains little from spreading further


class Preprocessing:
    """Augments and scales a backend's inputs. Images keep their scale. Each feature of a vector is
    centred and scaled, so that none moves by more than eps and none dominates the others."""

    def __init__(self, data: Dataset, eps: float, distortion: float = 0.0) -> None:
        self.data, self.domain, self.scaling = data, data.domain, nn.Sequential()
        is_photo = data.shift and data.train.shape[0] == 3 and data.domain == (0, 1)
        self.distortion = distortion if is_photo else 0.0
        if len(data.train.shape) == 1:
            x, schema = data.filled(data.train.for_statistics()).double(), data.layout.schema
            spread, centre = torch.std_mean(x, 0, correction=0)
            given = data.units or (schema.fixing_categories(None) if schema else 1.0)
            units = torch.tensor(given, dtype=torch.float64).expand_as(spread)
            if schema:  # a rare category would otherwise become a huge input
                spread = spread.where(torch.tensor(schema.numeric), 0.5)
            room = (spread / units)[(spread > 0) & (units > 0)]
            usual = max(room.median().item() if len(room) else 1, _ENOUGH_SPREAD * eps)
            divisor = units.maximum(spread / usual)
            self.scaling.append(Affine.normalise(centre, divisor.where(divisor > 0, 1)))
            self.domain = None

    def __call__(self, x: Tensor) -> Tensor:
        x = self.data.augment(x)
        if self.distortion:
            x = distort(x, self.distortion)
        return (self.scaling.to(x.device)(x.double()) if self.scaling else x).float()


def task_for(data: Dataset, reasoner: Reasoner, norm: str, eps: float, preset: str) -> Task:
    inputs, sensors = Preprocessing(data, eps), reasoner.outputs
    std, mean = torch.std_mean(inputs.scaling(data.filled(data.train.for_statistics())))
    shape, domain = data.train.shape, inputs.domain
    moments = mean.item(), std.item() or 1.0
    exclusive = reasoner.kb.sensors == reasoner.class_atoms and not reasoner.kb.program.rules
    return Task(shape, sensors, norm, eps, preset, domain, *moments, exclusive)


def _shifted(network: nn.Module, bias: Tensor) -> nn.Sequential:
    """A last dense layer takes the bias in, since certifiers bound margins through that layer."""
    *body, last = freeze(network)
    if not isinstance(last, nn.Linear):
        return nn.Sequential(*body, last, Affine(1.0, bias))
    layer = nn.Linear(last.in_features, last.out_features, device="meta")
    total = bias if last.bias is None else last.bias + bias
    return nn.Sequential(*body, filled(layer, last.weight, total))


def assemble(
    backend: Backend, data: Dataset, reasoner: Reasoner, samples: int, bias: Tensor | None = None
) -> Classifier:
    """A `Classifier` from the backend's current weights, frozen, and the reasoner.

    `bias` is added to the backend's logits.
    """
    task, device = backend.task, next(backend.parameters()).device
    inputs, samples = (
        Preprocessing(data, task.eps),
        min(samples, (1 << 26) // math.prod(data.train.shape)),
    )
    x = inputs(data.filled(data.train[torch.randperm(len(data.train))[:samples]].x).to(device))
    network = backend.eval().finish(x)
    return Classifier(
        nn.Sequential(inputs.scaling, network if bias is None else _shifted(network, bias)),
        reasoner,
        input_shape=task.input_shape,
        domain=data.domain,
        classes=data.classes,
        settings=Metadata(
            dataset=data.name,
            norm=task.norm,
            eps=task.eps,
            units=data.units,
            layout=data.layout,
            preset=task.preset,
            certifier=backend.certifier,
        ),
    ).eval()


def _balanced_epoch(y: Tensor) -> Tensor:
    """One epoch's rows. A class that is n times rarer than the largest repeats sqrt(n) times."""
    counts = y.bincount().double()
    return torch.arange(len(y)).repeat_interleave((counts.max() / counts[y]).sqrt().round().long())


@torch.no_grad()
def attribute_accuracies(
    model: Classifier, split: Split, labelled: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """`Attributes.accuracies` on these samples, whose attribute labels are named `labelled`."""
    if not model.attribute_sensors():
        return {}
    assert model.reasoner is not None
    attributes, device = Attributes(model.reasoner, labelled), device_of(model)
    logits = torch.cat([model.logits(x.to(device)).cpu() for x in split.chunks()])
    return attributes.accuracies(logits, attributes.values(split.y.cpu(), split.attributes))


def _balanced_accuracy(
    model: Classifier, split: Split, labelled: Sequence[str]
) -> dict[str, float]:
    """The balanced accuracy of each attribute that is true of some samples, and false of others."""
    found = attribute_accuracies(
        model, split.subset(split.spread_sample(_CHECKED_SAMPLES)), labelled
    )
    return {atom: share for atom, each in found.items() if (share := each["balanced"]) is not None}


def train(
    backend: Backend,
    data: Dataset,
    reasoner: Reasoner,
    *,
    epochs: float | None = None,
    seconds: float | None = None,
    learn_weights: bool = False,
    label: str = "train",
    resume_store: ResumeStore = ResumeStore(),  # noqa: B008
) -> Classifier:
    """Train on the backend's device for its recipe's length, or for `epochs` or `seconds`.

    With `learn_weights`, the weights of the soft formulas train on the same certified margins.
    """
    recipe, device = backend.recipe, next(backend.parameters()).device
    if epochs is not None:
        recipe = replace(recipe, samples=math.ceil(epochs * len(data.train)))
    elif backend.task.preset == "quick":
        recipe = replace(
            recipe, samples=min(recipe.samples, _MOST_EPOCHS * max(len(data.train), 128))
        )
    # A distance layer centres its outputs, and an attribute that is rare needs another threshold.
    *_, last = None, *backend.network.children()
    centred = isinstance(last, LinfDistance) and last.out_features == backend.task.sensors
    # Layers that train on random subsets learn slowly, so a short run has only time for the class.
    hurried = isinstance(last, SortNetLayer) and recipe.samples < _SHORT_RUN
    objective = Objective(reasoner, device, learn_weights, data.attributes, centred, not hurried)
    split = data.train.to_unless_on_disk(device)
    inputs = Preprocessing(data, backend.task.eps, recipe.distortion)
    epoch, schema = _balanced_epoch(data.train.y.cpu()), data.layout.schema
    is_open = schema and any(schema.is_open(x).any() for x in data.train.chunks())

    def loss_on(rows: Tensor, progress: float) -> Tensor:
        batch = split[epoch[rows]].to(device)
        x = schema.draw(batch.x) if schema and is_open else batch.x
        goal_at = functools.partial(objective, batch.y, x=x, attributes=batch.attributes)
        return backend.loss(inputs(x), goal_at, progress)

    groups = [(backend, 1.0), (objective, _WEIGHTS_RATE / recipe.learning_rate)]
    done = optimise(
        groups, loss_on, len(epoch), recipe, seconds=seconds, label=label, resume_store=resume_store
    )
    clock = work_clock(device)
    start = clock() - done.seconds
    if objective.weights is not None:
        reasoner = reasoner.replace(kb=reasoner.kb.with_weights(objective.weights.detach()))
    model = assemble(backend, data, reasoner, _STATISTICS_SAMPLES, objective.bias)
    if accuracy := _balanced_accuracy(model, data.train, data.attributes):
        model.metadata = replace(model.metadata, attribute_accuracy=accuracy)
    epochs, seconds = done.seen / len(split), clock() - start
    model.metadata = replace(model.metadata, epochs=epochs, train_seconds=seconds)
    return model
