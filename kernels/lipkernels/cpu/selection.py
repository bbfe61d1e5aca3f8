"""Lists the inputs whose gap to a neuron's weight can reach a cut, anywhere in a batch.

With a[b, i] <= high[i] and c[b, i] >= low[i], the gap max(a[b, i] - w[i], w[i] - c[b, i], 0) is at
most the reach max(high[i] - w[i], w[i] - low[i], 0). Rounding is monotone, so that holds of the
computed numbers too.
"""

import numpy as np

from lipkernels.cpu import tile as t
from lipkernels.cpu.machine import lowest_bit
from lipkernels.cpu.panels import Array, inline
from lipkernels.cpu.tile import BLOCK, LINE, WORD

_ZERO = np.float32(0)
SPARE = 8  # entries past a list's end that `select` may write


def padded(inputs: int) -> int:
    """The length of a row of reaches. Past the inputs it must hold negative numbers."""
    return -(-inputs // BLOCK) * BLOCK + max(BLOCK, WORD)


@inline
def prefetch_weights(w: Array, j: int, first: int, last: int) -> None:
    """Weights are read once, between bursts of other work, which the processor does not foresee."""
    for i in range(first, last, LINE):
        t.prefetch(w, j, i)


@inline
def find_reach(w: Array, low: Array, high: Array, reach: Array) -> np.float32:
    """Fill `reach`, and return the largest |w|, which is NaN if any is."""
    size = np.int32(0)
    for i in range(len(w)):
        above, below = high[i] - w[i], w[i] - low[i]
        gap = above if above > below else below
        reach[i] = gap if gap > _ZERO else _ZERO
        size = max(size, np.float32(abs(w[i])).view(np.int32))
    return np.int32(size).view(np.float32)


@inline
def first_cut(reach: Array, end: int, groups: int) -> tuple[float, float]:
    """A cut that keeps at least `groups` inputs, and the largest reach.

    It is the least of the groups' largest reaches.
    """
    top = t.full(0.0)
    for i in range(0, reach.shape[1] - BLOCK + 1, BLOCK):
        top = t.larger(top, t.run(reach, end, i))
    return t.least(t.spread_maxima(top, groups)), t.greatest(top)


@inline
def select(reach: Array, cuts: Array, inputs: int, kept: Array) -> np.intp:
    """List in `kept` each i with reach[end, i] >= cuts[end] for some end. Return the count."""
    count = np.uintp(0)
    for first in range(0, inputs, WORD):
        bits = t.at_least(reach, 0, first, cuts[0])
        if len(reach) > 1:
            bits |= t.at_least(reach, 1, first, cuts[1])
        while True:  # a fixed number of steps is cheaper than a mispredicted branch
            for _ in range(SPARE):
                kept[count] = first + lowest_bit(bits)
                count += np.uintp(bits != 0)
                bits &= bits - np.uint64(1)
            if not bits:
                break
    return np.intp(count)
