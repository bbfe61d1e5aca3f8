"""Sensing backends. A new one is one file and one line of `BACKENDS`."""

from lipsense.backends.base import Backend, Recipe, Task
from lipsense.errors import InputError
from lipsense.plugins import resolve

__all__ = ["BACKENDS", "Backend", "Recipe", "Task", "create"]

BACKENDS = {
    "linf-dist": "lipsense.backends.linf_dist:LinfDist",
    "sortnet": "lipsense.backends.sortnet:SortNet",
    "sortnet-head": "lipsense.backends.sortnet:SortNetWithHead",
    "groupsort": "lipsense.backends.groupsort:GroupSortNet",
    "interval-net": "lipsense.backends.interval_net:IntervalNet",
    "cnn-ibp": "lipsense.backends.cnn_lirpa:Ibp",
    "cnn-crown-ibp": "lipsense.backends.cnn_lirpa:CrownIbp",
    "cnn-cap": "lipsense.backends.cnn_lirpa:Cap",
    "cnn-smoothing": "lipsense.backends.cnn_smoothing:Smoothing",
}


def create(name: str, task: Task) -> Backend:
    """Build a backend from its name, or from the user's own `package.module:factory`."""
    if name not in BACKENDS and ":" not in name:
        raise InputError(
            f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}, "
            "or give package.module:factory"
        )
    backend = resolve(BACKENDS.get(name, name), "backend")(task)
    if not isinstance(backend, Backend):
        raise InputError(f"{name} must return a lipsense.backends.Backend, not {type(backend)}")
    return backend
