"""Certifiers and the attack, through `lipsense.certify` and `lipsense.pgd`."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from lipsense.attack import pgd
from lipsense.certification import BatchCertifier, certify
from lipsense.cli.bench.timing import Rows, Tables, median_seconds, peak_megabytes, peer
from lipsense.data import Split, load_dataset
from lipsense.errors import InputError
from lipsense.experiment.runner import train
from lipsense.model import Classifier

_IMAGES = {"radius": 1000, "interval": 1000, "ibp": 200, "crown-ibp": 200, "cap": 50, "crown": 50}
_BUDGETS = {"linf": 0.1, "l2": 0.5}
_BATCHES = 1, 256, 4096, 10_000
_ATTACK_STEPS, _ATTACK_IMAGES = 20, 250


class _InOwnDtype(torch.nn.Module):
    """The model in its weights' dtype, as our attack runs it."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model.surrogate(x, math.inf)


def foolbox_pgd(
    model: Classifier, x: torch.Tensor, y: torch.Tensor, eps: float, steps: int
) -> Callable[[], Any] | None:
    """Foolbox's attack, ready to run, or None if it is not installed."""
    if not (foolbox := peer("foolbox")):
        return None
    wrapped = foolbox.PyTorchModel(_InOwnDtype(model).eval(), bounds=(0, 1), device=x.device)
    return functools.partial(foolbox.attacks.LinfPGD(steps=steps), wrapped, x, y, epsilons=eps)


def _against_forward(name: str, model: Classifier, samples: Split, device: torch.device) -> Rows:
    rows, norm = [], str(model.metadata.norm)
    for batch in _BATCHES:
        x = samples.x[torch.arange(batch) % len(samples)]
        plain = median_seconds(functools.partial(torch.no_grad()(model.logits), x), device)
        row = {"model": name, "batch": batch, "forward ms": 1000 * plain}
        for certifier in "radius", "interval":
            kept = BatchCertifier(model, x, norm, certifier=certifier)
            job = functools.partial(kept, x, 0.1, search=False)
            row[f"{certifier} / forward"] = median_seconds(job, device) / plain
        rows.append(row | {"interval's peak MB": peak_megabytes(job, device)})
    return rows


def _fixed_cost(device: torch.device) -> Rows:
    """A whole call on a network that is too small for its passes to count."""
    model, x = Classifier(torch.nn.Linear(4, 10)).to(device), torch.rand(1, 4, device=device)
    rows = []
    for name in "radius", "interval":
        once = functools.partial(certify, model, certifier=name)
        kept = BatchCertifier(model, x, certifier=name)
        calls: dict[str, Callable[..., Any]] = {"certify": once, "BatchCertifier": kept}
        jobs = {key: functools.partial(f, x, eps=0.1, search=False) for key, f in calls.items()}
        times = {key: 1000 * median_seconds(job, device) for key, job in jobs.items()}
        rows.append({"certifier": name, **times})
    return rows


def _against_lirpa(model: Classifier, samples: Split, device: torch.device) -> Rows:
    norm, each = str(model.metadata.norm), {}
    for name, images in _IMAGES.items():
        x = samples.x[samples.spread_sample(images)]
        try:
            kept = BatchCertifier(model, x, norm, certifier=name)
            job = functools.partial(kept, x, _BUDGETS[norm], search=False)
            each[name] = 1000 * median_seconds(job, device) / len(x)
        except InputError as error:  # auto_LiRPA is not installed
            print(f"{name} is left out: {error}", file=sys.stderr)
    ratio = each["crown"] / each["radius"] if "crown" in each else None
    return [{"norm": norm, **each, "crown / radius": ratio}]


def _against_foolbox(name: str, model: Classifier, samples: Split, device: torch.device) -> Rows:
    """At a budget so small that neither stops early."""
    x = samples.x[samples.spread_sample(_ATTACK_IMAGES)]
    y = model(x).argmax(1)
    job = functools.partial(pgd, model, x, y, "linf", 1e-5, steps=_ATTACK_STEPS, restarts=1)
    row = {"model": name, "lipsense": median_seconds(job, device)}
    if theirs := foolbox_pgd(model, x, y, 1e-5, _ATTACK_STEPS):
        row["Foolbox"] = median_seconds(theirs, device)
    return [row | {"peak MB": peak_megabytes(job, device)}]


def tables(device: torch.device) -> Tables:
    """The models train briefly, because CROWN's cost depends on how many neurons are unstable."""
    data = load_dataset("mnist-5k")
    samples, brief = data.test.to(device), functools.partial(train, data, device=str(device))
    models = {
        "linf-dist": brief(preset="standard", epochs=1),
        "interval-net": brief(backend="interval-net", epochs=3),
        **{
            f"groupsort {norm}": brief(backend="groupsort", norm=norm, eps=eps, epochs=10)
            for norm, eps in _BUDGETS.items()
        },
    }
    rows = [r for pair in models.items() for r in _against_forward(*pair, samples, device)]
    yield "Certifying at eps with reasoning, against the sensors' forward pass as certified", rows
    yield "Milliseconds of fixed cost a call", _fixed_cost(device)
    rows = [r for n in _BUDGETS for r in _against_lirpa(models[f"groupsort {n}"], samples, device)]
    yield "Milliseconds an image on one groupsort model", rows
    rows = [r for pair in models.items() for r in _against_foolbox(*pair, samples, device)]
    yield f"Seconds for {_ATTACK_STEPS} steps of PGD on {_ATTACK_IMAGES} images", rows
