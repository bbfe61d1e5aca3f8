"""Estimates whether skipping pairs beats the dense kernel. A wrong estimate only costs time."""

import numba
import numpy as np
from torch import Tensor

from lipkernels.cpu.machine import floats_at
from lipkernels.cpu.panels import helper
from lipkernels.cpu.tile import BLOCK, LANES, WIDTH

_NEURONS, _SAMPLES = 4, 32  # the estimate tries this many of each
_FEWEST_PAIRS = 1 << 23  # under this, the estimate itself would show
# Cycles, measured on one processor: for a call, to transpose a vector, and to select from one.
_CALL, _TRANSPOSE, _SELECT = 200_000, 20, 16
# Values in a block that fits the second-level cache, and the cycles that a listed vector adds in
# such a block and in a larger one. AVX2's short blocks lower their cuts and start again more often.
_CACHED, _NEAR, _FAR = (1 << 18, 0.7, 1.5) if WIDTH == 16 else (1 << 16, 2.8, 5.9)
_LEAST_RATIO = 0.25  # a lower cut keeps nearly every input
_ZERO = np.float32(0)


@helper
def _kept(
    a_at: int, c_at: int, w_at: int, batch: int, inputs: int, outputs: int, ratio: float
) -> float:
    """About how many inputs can reach `ratio` of a neuron's least largest gap."""
    a, c = (
        numba.carray(floats_at(a_at), (batch, inputs)),
        numba.carray(floats_at(c_at), (batch, inputs)),
    )
    w = numba.carray(floats_at(w_at), (outputs, inputs))
    high, low = a[0].copy(), c[0].copy()
    for b in range(0, batch, max(1, min(256 // outputs, batch // _SAMPLES), batch // 1024)):
        for i in range(inputs):
            high[i] = a[b, i] if a[b, i] > high[i] else high[i]
            low[i] = c[b, i] if c[b, i] < low[i] else low[i]
    count = 0
    for neuron in range(_NEURONS):
        weights, least, mean = w[neuron * outputs // _NEURONS], np.inf, 0.0
        for sample in range(_SAMPLES):
            b, top = sample * batch // _SAMPLES, np.int32(0)
            for i in range(inputs):
                above, below = a[b, i] - weights[i], weights[i] - c[b, i]
                top = max(top, np.float32(above if above > below else below).view(np.int32))
            gap = float(np.int32(top).view(np.float32))
            least, mean = min(least, gap), mean + gap / _SAMPLES
        cut = np.float32((least - (mean - least) / 2) * ratio)  # other samples go lower still
        for i in range(inputs):
            count += (cut <= _ZERO) | (high[i] - weights[i] >= cut) | (weights[i] - low[i] >= cut)
    return count / _NEURONS


def pays(
    a: Tensor,
    c: Tensor,
    w: Tensor,
    cycles: float,
    ranks: int = 1,
    ratio: float = 1,
    both_ends: bool = False,
) -> bool:
    """`cycles` is what the dense kernel takes for a vector of pairs. A list holds the inputs that
    can reach `ratio` of the gap of rank `ranks`, from (a, c), and with `both_ends` from (c, a)."""
    (batch, inputs), outputs = a.shape, w.shape[0]
    pairs = batch * inputs * (outputs + -outputs % LANES)
    if pairs * cycles < _FEWEST_PAIRS or batch < _SAMPLES or ratio < _LEAST_RATIO:
        return False
    vectors, sides = (batch + -batch % BLOCK) / WIDTH, 1 + (a.data_ptr() != c.data_ptr())
    each = cycles + sides * (_NEAR if sides * inputs * BLOCK < _CACHED else _FAR)
    neuron = 600 + _SELECT * inputs / WIDTH + 10 * cycles * vectors
    spare = (
        pairs / WIDTH * cycles - _CALL - _TRANSPOSE * sides * vectors * inputs - outputs * neuron
    )
    most = spare / (outputs * each * (vectors + BLOCK / WIDTH))
    if most < 16 * ranks:
        return False
    kept = max(
        _kept(one.data_ptr(), other.data_ptr(), w.data_ptr(), batch, inputs, outputs, ratio)
        for one, other in ((a, c), (c, a))[: 1 + both_ends]
    )
    return kept * ranks**0.3 + 4 * ranks < most
