"""The least of F_A(z) - F_B(z) over a box, by its corners or by Lagrangian bounds.

F is a circuit's root. `a` and `b` hold 0 for an allowed input and -inf for another. Only the inputs
in `free` vary; the rest are taken from `lower`.
"""

import math

import numpy as np

from lipsense.reasoning.circuit import Array, Circuit
from lipsense.reasoning.passes import collect, compiled, distribute

STEPS = 50


@compiled
def corners(
    c: Circuit,
    max_product: bool,
    a: Array,
    b: Array,
    free: Array,
    lower: Array,
    upper: Array,
    out: Array,
) -> None:
    """The odds are monotone in each input, so their least value is at a corner."""
    size, share = len(a) + len(c.first) - 1, np.empty(len(c.score))
    ours, theirs = np.empty(size), np.empty(size)
    for sample in range(len(lower)):
        for index in range(len(a)):
            ours[index] = lower[sample, index] + a[index]
            theirs[index] = lower[sample, index] + b[index]
        least = math.inf
        for corner in range(1 << len(free)):
            for bit in range(len(free)):
                index = free[bit]
                end = upper[sample, index] if corner >> bit & 1 else lower[sample, index]
                ours[index], theirs[index] = end + a[index], end + b[index]
            least = min(
                least, collect(c, max_product, ours, share) - collect(c, max_product, theirs, share)
            )
        out[sample] = least


@compiled
def _relaxed(
    c: Circuit, max_product: bool, a: Array, b: Array, free: Array, work: Array, share: Array
) -> tuple[float, int]:
    """min (F_A - m.z) - max (F_B - m.z), with one multiplier m = grad F_A(t) for both terms.

    The tangent plane at t gives the minimum of the convex first term. Moving the maximum inside the
    sum over worlds bounds the second by F_B(low + (1 - m) * width) - m.low. Every t gives a sound
    bound, and the best satisfies t = low + width * grad F_B there.

    work[0] and work[1] hold low and width. Also returns the place in `free` that loses most, or -1.
    """
    low, width, t, target, trial = work[0], work[1], work[2], work[3], work[4]
    value, m, pull = work[5], work[6], work[7]
    for index in range(len(a)):
        t[index] = target[index] = low[index] + width[index] / 2
    best, rate, worst = -math.inf, 1.0, -1
    for step in range(STEPS + 1):
        moved = 0.0
        for index in range(len(a)):
            change = rate * (target[index] - t[index])
            trial[index], moved = t[index] + change, max(moved, abs(change))
            value[index] = trial[index] + a[index]
        if step and moved < 1e-4:
            break
        bound = collect(c, max_product, value, share)
        distribute(c, share, m)
        for index in range(len(a)):
            m[index] = min(m[index], 1.0)
            bound += m[index] * (low[index] - trial[index])
            value[index] = low[index] + (1 - m[index]) * width[index] + b[index]
        bound -= collect(c, max_product, value, share)
        if not bound > best:
            rate /= 2
            continue
        distribute(c, share, pull)
        best, most = bound, -1.0
        for place in range(len(free)):
            index = free[place]
            t[index], target[index] = trial[index], low[index] + pull[index] * width[index]
            loss = width[index] * (m[index] * (1 - pull[index]) + pull[index] * (1 - m[index]))
            if width[index] and loss > most:
                most, worst = loss, place
    return best, worst


@compiled
def lagrangian(
    c: Circuit,
    max_product: bool,
    a: Array,
    b: Array,
    free: Array,
    branches: int,
    lower: Array,
    upper: Array,
    out: Array,
) -> None:
    """Each branch takes the part of the box with the lowest bound, and replaces it by the two faces
    at which one input is at an end."""
    work, share = np.empty((8, len(a) + len(c.first) - 1)), np.empty(len(c.score))
    faces = np.empty((branches + 1, len(free)), np.int8)  # -1 at lower, 1 at upper, 0 between
    bounds, splits = np.empty(branches + 1), np.empty(branches + 1, np.int64)
    for sample in range(len(lower)):
        for index in range(len(a)):
            work[0, index], work[1, index] = lower[sample, index], 0.0
        for place in range(len(free)):
            faces[0, place] = 0
        bounds[0], lowest = -math.inf, 0
        for newest in range(branches + 1):
            if newest:
                if splits[lowest] < 0:
                    break
                for place in range(len(free)):
                    faces[newest, place] = faces[lowest, place]
                faces[lowest, splits[lowest]], faces[newest, splits[lowest]] = -1, 1
                bounds[newest] = bounds[lowest]
            for side in range(2 if newest else 1):
                part = newest if side else lowest
                for place in range(len(free)):
                    low, high = lower[sample, free[place]], upper[sample, free[place]]
                    work[0, free[place]] = high if faces[part, place] > 0 else low
                    work[1, free[place]] = 0.0 if faces[part, place] else high - low
                bound, splits[part] = _relaxed(c, max_product, a, b, free, work, share)
                bounds[part] = max(bounds[part], bound)
            for part in range(newest + 1):
                if bounds[part] < bounds[lowest]:
                    lowest = part
        out[sample] = bounds[lowest]
