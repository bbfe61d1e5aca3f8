"""The arithmetic on tiles of differences. The dense and the sparse kernels share it."""

from typing import Any

import numpy as np

from lipkernels.cpu import tile as t
from lipkernels.cpu.panels import Array, inline
from lipkernels.cpu.tile import ROWS

LEAST_TOTAL = 2.0**-80  # in a sum of powers above it, terms that were flushed to zero do not matter


@inline
def add_power(total: Any, term: Any, levels: int) -> Any:
    """total + term^p, for p = 2^levels."""
    if levels >= 3:
        term = term * term
        term = term * term
    for _ in range(levels - 3 if levels >= 3 else levels - 1):
        term = term * term
    return t.multiply_add(term, term, total)


@inline
def root(total: Any, levels: int) -> Any:
    for _ in range(levels):
        total = t.sqrt(total)
    return total


@inline
def odd_power(power: Any, levels: int) -> Any:
    """The power p - 1. Exponents 3 or 7, then e -> 4e + 3, reach it in few products."""
    if levels > 1:
        square = power * power
        power = cube = square * power
        if levels % 2:
            power = square * square * cube
        for _ in range(levels // 2 - 1):
            power = power * power
            power = power * power * cube
    return power


@inline
def widen(near: Any, far: Any, gap: Any) -> tuple[Any, Any]:
    """Take lower - w, or w - upper, into a box's least distance and its negated greatest one."""
    return t.barrier(t.larger(near, gap)), t.barrier(t.most_negative(far, gap))


@inline
def clear(stack: Array, value: Any) -> None:
    for level in range(0, len(stack), ROWS):
        t.put(stack, level, value)


@inline
def push_pair(stack: Array, one: Any, two: Any) -> None:
    """Sink two gaps into a sorted stack of at least two tiles, in one pass."""
    big, small = t.larger(one, two), t.smaller(one, two)
    # Merging sorted lists: new[r] = max(old[r], min(old[r - 1], big), min(old[r - 2], small)).
    for level in range(len(stack) - ROWS, ROWS, -ROWS):
        moved = t.larger(
            t.smaller(t.get(stack, level - ROWS), big),
            t.smaller(t.get(stack, level - 2 * ROWS), small),
        )
        t.put(stack, level, t.larger(t.get(stack, level), moved))
    top = t.get(stack, 0)
    t.put(stack, ROWS, t.larger(t.get(stack, ROWS), t.larger(t.smaller(top, big), small)))
    t.put(stack, 0, t.larger(top, big))


@inline
def weighted_sum(stack: Array, coefficients: Array) -> Any:
    total = t.full(0.0)
    for rank in range(len(coefficients)):
        total = total + t.full(coefficients[rank]) * t.get(stack, rank * ROWS)
    return total


@inline
def push_with_place(stack: Array, places: Array, gap: Any, i: int) -> None:
    """Sink input i's gap into a sorted stack, below its equals."""
    for level in range(len(stack) - ROWS, -1, -ROWS):
        value, place = gap, t.full(np.int32(i))
        if level:
            over = t.get(stack, level - ROWS)
            value = t.smaller(over, gap)
            place = t.if_less(over, gap, t.get(places, level - ROWS), place)
        here = t.get(stack, level)
        t.put(places, level, t.if_less(here, gap, place, t.get(places, level)))
        t.put(stack, level, t.larger(here, value))
