"""`lipsense bench`: our code and its peers, timed side by side in one run."""

from collections.abc import Sequence
from importlib.metadata import entry_points

import torch
from tabulate import tabulate

from lipsense.devices import choose_device, describe
from lipsense.errors import InputError
from lipsense.io.plugins import is_reference, resolve

_BUILT_IN = "kernels", "shapes", "trained", "training", "certifiers", "reasoning", "commands"


def suites() -> dict[str, str]:
    """Each suite's `module:function`. Packages add theirs as `lipsense.bench` entry points.

    The function takes a device, and yields pairs of a title and a table's rows.
    """
    added = {point.name: point.value for point in entry_points(group="lipsense.bench")}
    return {name: f"{__name__}.{name}:tables" for name in _BUILT_IN} | added


def report(
    suite: Sequence[str] | None = None,
    shape: Sequence[int] | None = None,
    device: str | None = None,
    checkpoint: str | None = None,
) -> None:
    """Print the suites' tables. Each is a name or a `module:function`; the default is all names."""
    known = suites()
    if unknown := [name for name in suite or () if name not in known and not is_reference(name)]:
        raise InputError(
            f"unknown suite {unknown[0]!r}; choose from {', '.join(known)}, "
            "or give package.module:function"
        )
    chosen = choose_device(device)
    print(f"{describe(chosen)}; torch {torch.__version__}")
    own_options: dict[str, tuple[object]] = {"kernels": (shape,), "trained": (checkpoint,)}
    for name in suite or known:
        arguments = chosen, *own_options.get(name, ())
        for title, rows in resolve(known.get(name, name), "suite")(*arguments):
            table = tabulate(rows, "keys", "pipe", floatfmt=".4g", missingval="-")
            print(f"\n{title}\n\n{table}", flush=True)
