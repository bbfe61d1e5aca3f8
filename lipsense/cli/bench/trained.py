"""Distance layers with trained weights, on real images, where most pairs can be skipped."""

import functools
import math

import torch
from torch import Tensor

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


@torch.no_grad()
def _layers(model: Classifier, x: Tensor, device: torch.device) -> Rows:
    """Each layer gets the inputs that the model gives it, and both sides add its bias."""
    seconds: dict[str, tuple[float, float]] = {}
    for index, layer in enumerate(model.network):
        if type(layer) is LinfDistance:
            x = x.to(layer.weight.dtype)
            torch.compiler.reset()
            peer = functools.partial(kernels.compile_static(_layer), x, layer.weight, layer.bias)
            jobs = functools.partial(layer.exact, x), peer
            ours, theirs = (median_seconds(job, device) for job in jobs)
            seconds[f"{index}: {layer.in_features} to {layer.out_features}"] = ours, theirs
        x = run(model.network[index : index + 1], x)
    if not seconds:
        raise InputError("the suite trained needs a model with LinfDistance layers")
    ours, theirs = map(math.fsum, zip(*seconds.values(), strict=True))
    return [
        {"layer": name, "lipsense": 1000 * a, "torch.compile": 1000 * b, "speed-up": b / a}
        for name, (a, b) in (seconds | {"all": (ours, theirs)}).items()
    ]


def _layer(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return kernels.largest_gap(x, w) + bias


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
