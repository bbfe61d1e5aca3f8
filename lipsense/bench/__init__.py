"""`lipsense bench`: our code and its peers, timed side by side in one run."""

import importlib
from collections.abc import Sequence

import torch
from tabulate import tabulate

from lipsense.devices import choose_device, describe


def report(suite: Sequence[str], shape: Sequence[int], device: str | None) -> None:
    """Each suite is a module whose `tables` yields a title and its rows."""
    chosen = choose_device(device)
    print(f"{describe(chosen)}; torch {torch.__version__}")
    for name in suite:
        home = "rome_bridge.bench" if name == "receiver" else f"{__name__}.{name}"
        arguments = (chosen, shape) if name == "kernels" else (chosen,)
        for title, rows in importlib.import_module(home).tables(*arguments):
            table = tabulate(rows, "keys", "pipe", floatfmt=".4g", missingval="-")
            print(f"\n{title}\n\n{table}", flush=True)
