"""Distance layers with trained weights, on real images, where most pairs can be skipped."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

import lipkernels
from lipsense.attack import pgd
from lipsense.cli.bench import kernels
from lipsense.cli.bench.certifiers import foolbox_pgd
from lipsense.cli.bench.timing import Rows, Tables, median_seconds
from lipsense.data import load_dataset
from lipsense.errors import InputError
from lipsense.experiment.runner import train
from lipsense.layers import LinfDistance
from lipsense.model import Classifier
from lipsense.network import run
from lipsense.storage.model_file import load

_BATCH, _EPOCHS = 1024, 50
_STEPS, _IMAGES = 40, 500
_BUDGETS = 1e-5, 0.3  # at the first, nothing breaks, so neither attack stops early


def _in_plain_torch(x: Tensor, layers: list[tuple[Tensor, Tensor]]) -> Tensor:
    for w, bias in layers:
        x = kernels.largest_gap(x, w) + bias
    return x


@torch.no_grad()
def _layers(model: Classifier, x: Tensor, device: torch.device) -> Rows:
    """The model's first run of distance layers, on the inputs that the model gives it."""
    network = model.network
    before = list(itertools.takewhile(lambda layer: type(layer) is not LinfDistance, network))
    stack = list(
        itertools.takewhile(lambda layer: type(layer) is LinfDistance, network[len(before) :])
    )
    if not stack:
        raise InputError("the suite trained needs a model with LinfDistance layers")
    x = run(network[: len(before)], x).float()
    layers: list[Any] = [(layer.weight, layer.bias) for layer in stack]
    widths = ", ".join(map(str, [x.shape[1], *(len(w) for w, _ in layers)]))
    ours = 1000 * median_seconds(lambda: lipkernels.distance_stack(x, layers), device)
    row = {"widths": widths, "lipsense": ours}
    with kernels.compiling():
        peer = functools.partial(kernels.compile_static(_in_plain_torch), x, layers)
        torch.testing.assert_close(peer(), lipkernels.distance_stack(x, layers), rtol=0, atol=0)
        theirs = 1000 * median_seconds(peer, device)
        row |= {"torch.compile": theirs, "speed-up": theirs / ours}
    return [row]


def _attacks(model: Classifier, x: Tensor, device: torch.device) -> Rows:
    y, rows = model.predict(x), []
    for eps in _BUDGETS:
        ours = functools.partial(pgd, model, x, y, "linf", eps, steps=_STEPS, restarts=1)
        jobs = {"lipsense": ours, "Foolbox": foolbox_pgd(model, x, y, eps, _STEPS)}
        row: dict[str, float] = {"eps": eps}
        for name, job in jobs.items():
            if job:
                row[name] = median_seconds(job, device)
                row[f"% broken by {name}"] = 100 * job()[-1].float().mean().item()
        rows.append(row)
    return rows


def tables(device: torch.device, checkpoint: str | None = None) -> Tables:
    """`checkpoint` is a model of MNIST digits. Without one, `linf-dist` trains briefly."""
    data = load_dataset("mnist-5k")
    model = (
        load(checkpoint, device) if checkpoint else train(data, epochs=_EPOCHS, device=str(device))
    )
    order = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(0))
    x = data.train[order[:_BATCH]].x.to(device)
    model.check_inputs(x)
    yield f"Milliseconds in the distance layers, at batch {len(x):,}", _layers(model, x, device)
    x = x[:_IMAGES]
    yield f"Seconds for {_STEPS} steps of PGD on {len(x)} images", _attacks(model, x, device)
