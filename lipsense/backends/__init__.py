"""Sensing backends. A new one is one file and one line of `BACKENDS`."""

import inspect

from torch import nn

from lipsense.backends.architecture import backend_for
from lipsense.backends.base import Backend, Recipe, Task
from lipsense.errors import InputError
from lipsense.io.plugins import resolve
from lipsense.network.frozen import copy_of

__all__ = ["BACKENDS", "Backend", "Recipe", "Task", "create", "is_architecture"]

BACKENDS = {
    "linf-dist": "lipsense.backends.linf_dist:LinfDist",
    "sortnet": "lipsense.backends.sortnet:SortNet",
    "sortnet-head": "lipsense.backends.sortnet:SortNetWithHead",
    "groupsort": "lipsense.backends.groupsort:GroupSortNet",
    "orthogonal": "lipsense.backends.orthogonal:OrthogonalNet",
    "interval-net": "lipsense.backends.interval_net:IntervalNet",
    "cnn-ibp": "lipsense.backends.cnn_bounds:Ibp",
    "cnn-crown-ibp": "lipsense.backends.cnn_bounds:CrownIbp",
    "cnn-cap": "lipsense.backends.cnn_bounds:Cap",
    "cnn-smoothing": "lipsense.backends.cnn_smoothing:Smoothing",
}


def is_architecture(name: str) -> bool:
    """Whether it names a torch module, or what makes one unaided, and not a backend's factory."""
    if name in BACKENDS or ":" not in name:
        return False
    found = resolve(name, "backend")
    if isinstance(found, nn.Module):
        return True
    if isinstance(found, type):
        return issubclass(found, nn.Module) and not issubclass(found, Backend)
    return callable(found) and all(
        parameter.default is not parameter.empty and parameter.name != "task"
        for parameter in inspect.signature(found).parameters.values()
    )


def create(name: str, task: Task) -> Backend:
    """Build a backend from its name, or from the user's own `package.module:factory`."""
    if name not in BACKENDS and ":" not in name:
        raise InputError(
            f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}, "
            "or give package.module:factory"
        )
    found = resolve(BACKENDS.get(name, name), "backend")
    try:
        if isinstance(found, nn.Module):
            built = copy_of(found)
        else:
            built = found() if is_architecture(name) else found(task)
    except TypeError as error:
        raise InputError(f"{name} must take a Task, or make a module unaided: {error}") from None
    if isinstance(built, Backend):
        return built
    if not isinstance(built, nn.Module):
        raise InputError(f"{name} must return a torch module or a Backend, not {type(built)}")
    return backend_for(built, task)
