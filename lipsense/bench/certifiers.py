"""The certifiers on one GroupSort model, through `lipsense.certify`."""

import functools
from typing import Any

import torch

from lipsense import backends
from lipsense.bench.timing import median_seconds
from lipsense.certification import certify
from lipsense.data import load_dataset
from lipsense.rules import reasoner_for
from lipsense.training import task_for, train

_IMAGES = {"radius": 1000, "interval": 1000, "crown-ibp": 200, "crown": 200}


def measure(device: torch.device) -> list[dict[str, Any]]:
    """Trains briefly first, because CROWN's cost depends on how many neurons are unstable."""
    data, rows = load_dataset("mnist-5k"), []
    reasoner = reasoner_for(data.classes, data.rules)
    for norm, eps in ("linf", 0.1), ("l2", 0.5):
        torch.manual_seed(0)
        backend = backends.create("groupsort", task_for(data, reasoner, norm, eps, "quick"))
        model, each = train(backend.to(device), data, reasoner, epochs=10), {}
        for name, images in _IMAGES.items():
            x = data.test.x[data.test.spread_sample(images)].to(device)
            job = functools.partial(certify, model, x, norm, eps, certifier=name, search=False)
            each[name] = median_seconds(job, device) / images
            rows.append(
                {
                    "norm": norm,
                    "certifier": name,
                    "images": images,
                    "ms an image": 1000 * each[name],
                    "times radius": each[name] / each["radius"],
                }
            )
    return rows
