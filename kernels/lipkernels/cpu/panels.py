"""How the CPU kernels share out work and lay out weights."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from lipkernels.cpu.tile import LANES, ROWS, WIDTH, transpose_block

Array = np.ndarray[Any, Any]

helper = numba.njit(cache=True, error_model="numpy")
kernel = numba.njit(cache=True, error_model="numpy", nogil=True, parallel=True)


@helper
def share(thread: int, threads: int, batch: int, outputs: int) -> tuple[int, int, int]:
    """This thread's range of output tiles, numbered panel by panel, and the tiles in a panel."""
    per_panel = (batch + ROWS - 1) // ROWS
    tiles = per_panel * ((outputs + LANES - 1) // LANES)
    return thread * tiles // threads, (thread + 1) * tiles // threads, per_panel


@helper
def enter(unit: int, first: int, per_panel: int, w: Array, panel: Array) -> tuple[int, int]:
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


def launch(function: Callable[..., None], *args: Any) -> None:
    """Run a kernel on the tensors' own memory, on as many threads as torch uses."""
    wanted, before = torch.get_num_threads(), numba.get_num_threads()
    if torch.get_num_threads() != wanted:  # starting Numba's pool resets the shared OpenMP runtime
        torch.set_num_threads(wanted)
    arrays = [arg.numpy(force=True) if isinstance(arg, Tensor) else arg for arg in args]
    if (count := threads()) == before:
        return function(*arrays)
    numba.set_num_threads(count)
    try:
        return function(*arrays)
    finally:
        numba.set_num_threads(before)
