"""The training loop that every backend shares."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lipsense.backends import Backend, Recipe, Task
from lipsense.data import Dataset
from lipsense.errors import InputError
from lipsense.model import Classifier
from lipsense.objective import Objective
from lipsense.reasoning.decision import Reasoner

_STATISTICS_SAMPLES = 4000
_WEIGHTS_RATE = 0.02  # for the weights of rules


def task_for(data: Dataset, reasoner: Reasoner, norm: str, eps: float, preset: str) -> Task:
    std, mean = torch.std_mean(data.train.x)
    shape, sensors = tuple(data.train.x.shape[1:]), len(reasoner.kb.sensors)
    return Task(shape, sensors, norm, eps, preset, data.domain, mean.item(), std.item() or 1.0)


def assemble(backend: Backend, data: Dataset, reasoner: Reasoner, samples: int) -> Classifier:
    """The backend's sensors as they stand, frozen and joined to the reasoner."""
    device = next(backend.parameters()).device
    x = data.augment(data.train.x[torch.randperm(len(data.train))[:samples]].to(device))
    task = backend.task
    return Classifier(
        backend.eval().finish(x),
        reasoner,
        input_shape=task.input_shape,
        domain=task.domain,
        classes=data.classes,
        settings={
            "dataset": data.name,
            "norm": task.norm,
            "eps": task.eps,
            "preset": task.preset,
            "certifier": backend.certifier,
        },
    ).eval()


def _batches(count: int, size: int) -> Iterator[Tensor]:
    """Shuffled epochs without end, in batches of nearly one size: batch means need that."""
    while True:
        yield from torch.randperm(count).tensor_split(max(1, round(count / size)))


def optimise(
    groups: Sequence[tuple[nn.Module, float]],
    loss_on: Callable[[Tensor, float], Tensor],
    count: int,
    recipe: Recipe,
    *,
    seconds: float | None = None,
    label: str = "train",
) -> int:
    """Minimise `loss_on(rows, progress)` over `count` rows, and return the samples seen.

    `groups` pairs each module with its share of the learning rate. They end in eval mode.
    """
    modules = nn.ModuleList(module for module, _ in groups).train()
    optimiser = torch.optim.AdamW(
        [{"params": module.parameters(), "share": share} for module, share in groups],
        betas=recipe.betas,
        eps=1e-10,
        weight_decay=recipe.weight_decay,
        fused=True,
    )
    seen, progress, start = 0, 0.0, time.perf_counter()
    shape = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=1.0, desc=label, bar_format=shape, disable=None) as bar:
        for rows in _batches(count, recipe.batch_size):
            for group in optimiser.param_groups:
                group["lr"] = group["share"] * recipe.rate_at(progress)
            loss = loss_on(rows, progress)
            if not loss.isfinite():
                raise InputError(f"training diverged at {progress:.0%}: the loss is {loss.item()}")
            optimiser.zero_grad()
            loss.backward()
            if recipe.clip is not None:
                nn.utils.clip_grad_norm_(modules.parameters(), recipe.clip)
            optimiser.step()
            seen += len(rows)
            progress = (time.perf_counter() - start) / seconds if seconds else seen / recipe.samples
            bar.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)
            bar.update(min(progress, 1.0) - bar.n)
            if progress >= 1:
                break
    modules.eval()
    return seen


def train(
    backend: Backend,
    data: Dataset,
    reasoner: Reasoner,
    *,
    epochs: float | None = None,
    seconds: float | None = None,
    learn_weights: bool = False,
    label: str = "train",
) -> Classifier:
    """Train on the backend's device for its recipe's length, or for `epochs` or `seconds`.

    With `learn_weights`, the weights of the soft formulas train on the same certified margins.
    """
    recipe, device = backend.recipe, next(backend.parameters()).device
    if epochs is not None:
        recipe = replace(recipe, samples=math.ceil(epochs * len(data.train)))
    split, objective = data.train.to(device), Objective(reasoner, device, learn_weights)

    def loss_on(rows: Tensor, progress: float) -> Tensor:
        goal_at = functools.partial(objective, split.y[rows])
        return backend.loss(data.augment(split.x[rows]), goal_at, progress)

    start = time.perf_counter()
    groups = [(backend, 1.0), (objective, _WEIGHTS_RATE / recipe.learning_rate)]
    seen = optimise(groups, loss_on, len(split), recipe, seconds=seconds, label=label)
    if objective.weights is not None:
        reasoner = reasoner.replace(kb=reasoner.kb.with_weights(objective.weights.detach()))
    model = assemble(backend, data, reasoner, _STATISTICS_SAMPLES)
    model.settings |= {"epochs": seen / len(split), "train_seconds": time.perf_counter() - start}
    return model
