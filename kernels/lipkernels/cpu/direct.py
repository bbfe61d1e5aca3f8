"""The l-infinity distance without tiles, which is faster for tiny shapes and small batches."""

import numba
import numpy as np
from numba import prange
from torch import Tensor, from_numpy

from lipkernels.cpu.machine import floats_at
from lipkernels.cpu.panels import Array, helper, kernel, launch, threads
from lipkernels.cpu.tile import WIDTH

_SERIAL_PAIRS = 1 << 18  # under this, starting threads costs more than the work
_OUTPUT_COST = 96  # finishing one output takes as long as this many pairs
_FEW_ROWS, _LONG = 6 if WIDTH == 16 else 28, 128  # narrow tiles take longer to repay their packing


@helper
def _fill(x: Array, w: Array, y: Array, first: int, last: int) -> None:
    """Vectors run along the inputs. Comparing bits keeps a NaN, as in `tile.larger`."""
    for j in range(first, last):
        for b in range(len(x)):
            top = np.int32(0)
            for i in range(x.shape[1]):
                top = max(top, np.float32(abs(x[b, i] - w[j, i])).view(np.int32))
            y[b, j] = np.int32(top).view(np.float32)


@helper
def _serial(x: int, w: int, y: Array, inputs: int) -> None:
    """Takes addresses, because wrapping tensors as arrays would take most of the time."""
    batch, outputs = y.shape
    samples = numba.carray(floats_at(x), (batch, inputs))
    _fill(samples, numba.carray(floats_at(w), (outputs, inputs)), y, 0, outputs)


@kernel
def _parallel(x: Array, w: Array, y: Array, count: int) -> None:
    for thread in prange(count):
        _fill(x, w, y, np.intp(thread) * len(w) // count, (np.intp(thread) + 1) * len(w) // count)


def distance(x: Tensor, w: Tensor) -> Tensor | None:
    """The distances [batch, out], or None where the tiled kernel is faster."""
    (batch, inputs), outputs = x.shape, w.shape[0]
    if batch * outputs * (inputs + _OUTPUT_COST) <= _SERIAL_PAIRS:
        y = np.empty((batch, outputs), np.float32)
        _serial(x.data_ptr(), w.data_ptr(), y, inputs)
        return from_numpy(y)
    if batch > _FEW_ROWS or inputs < _LONG:
        return None
    result = x.new_empty(batch, outputs)
    launch(_parallel, x, w, result, threads())
    return result
