"""Launches the CPU kernels, splits their tiles over threads, and packs weights into panels."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from lipkernels import reference
from lipkernels.cpu.tile import LANES, ROWS, WIDTH, transpose_block
from lipkernels.jit import compiler

Array = np.ndarray[Any, Any]

_SOURCES = *sorted(map(str, Path(__file__).parent.glob("*.py"))), reference.__file__
helper = compiler(*_SOURCES)
kernel = compiler(*_SOURCES, nogil=True, parallel=True)
# These allocate nothing and are called from compiled code alone, so they count no references.
_BARE = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
leaf = compiler(*_SOURCES, **_BARE)
inline = compiler(*_SOURCES, **_BARE, forceinline=True)

_LOCK = threading.Lock()
# OpenMP's threads do not survive a fork, and Numba ends a child process that asks for them.
_forked = torch.utils.data.get_worker_info() is not None


def _after_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@helper
def tile_range(thread: int, threads: int, batch: int, outputs: int) -> tuple[int, int, int]:
    """This thread's range of output tiles, numbered panel by panel, and the tiles in a panel."""
    per_panel = (batch + ROWS - 1) // ROWS
    tiles = per_panel * ((outputs + LANES - 1) // LANES)
    return thread * tiles // threads, (thread + 1) * tiles // threads, per_panel


@helper
def load_panel(unit: int, first: int, per_panel: int, w: Array, panel: Array) -> tuple[int, int]:
    """The (row, output) at which tile `unit` starts. Leaves w[output:][:LANES].T in `panel`."""
    b, j = unit % per_panel * ROWS, unit // per_panel * LANES
    if b == 0 or unit == first:
        for lane in range(0, LANES, WIDTH):
            for i in range(0, w.shape[1], WIDTH):
                transpose_block(w, j + lane, i, panel, i, lane)
    return b, j


def threads() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def scratch(rows: int) -> Tensor:
    """One panel of `rows` rows for each thread. Torch aligns it to a cache line; Numba does not."""
    return torch.empty(threads(), rows, LANES, dtype=torch.float32, device="cpu")


@functools.cache
def _without_threads(function: Any) -> Any:
    return compiler(*_SOURCES, nogil=True)(function.py_func)


@functools.cache
def _pool() -> contextlib.AbstractContextManager[Any]:
    """Starts Numba's threads. Its `workqueue` layer aborts if two Python threads enter at once."""
    wanted = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != wanted:  # starting them resets the shared OpenMP runtime
        torch.set_num_threads(wanted)
    return _LOCK if numba.threading_layer() == "workqueue" else contextlib.nullcontext()


def launch(function: Callable[..., Any], *args: Any) -> Any:
    """Run a kernel on the tensors' own memory, on as many threads as torch uses."""
    arrays = [arg.numpy(force=True) if isinstance(arg, Tensor) else arg for arg in args]
    if _forked:
        return _without_threads(function)(*arrays)
    with _pool():
        if (count := threads()) == (before := numba.get_num_threads()):
            return function(*arrays)
        numba.set_num_threads(count)
        try:
            return function(*arrays)
        finally:
            numba.set_num_threads(before)
