"""Interval bounds on a variable's log-odds, along the self-avoiding walks that start from it.

This is Weitz's recursion, for conjunctions. The odds of two states s and r of a variable are a
product over its conjunctions. Take one out, and let the variable be s in those before it and r in
those after it. If that conjunction has the weight w and needs s, its factor is 1 + (e^w - 1) P,
where P is the chance of its other literals in the smaller network. The chain rule makes P a product
of marginals, to which the same applies. Wherever the recursion stops, a range that holds in every
world stands in, so the bounds are sound at any depth. At full depth they are exact.
"""

import math
from typing import NamedTuple

import numpy as np

from lipkernels.jit import compiler
from lipsense.reasoning import local
from lipsense.reasoning.circuit import Array
from lipsense.reasoning.local import Graph

allocating = compiler(local.__file__, nogil=True)
compiled = compiler(local.__file__, nogil=True, _nrt=False)  # counts no references to arrays

MAX_DEPTH = 256
_STRONG = 4.0  # in sharing out the work, no weight counts for more
_VISIT = 32  # the steps that one literal's logarithms cost; looking at a literal costs 1
_STEPS, _TRAIL = range(2)
_THRESHOLD, _SKIPPED, _LARGEST = range(3)


class Walk(NamedTuple):
    weights: Array  # [conjunctions]
    own: Array  # [states, 2]: the range of a state's own score
    extreme: Array  # [states, 2]: the same with its conjunctions, in any world
    cut: Array  # [variables]: the conjunction that was taken out, or -1 if the variable is free
    pinned: Array  # [variables, 2]: its state before that conjunction, and after it
    excluded: Array  # [states]
    trail: Array  # the literals that are assumed, in order
    counts: Array  # the steps that are left, and the trail's length
    gains: Array  # the least gain worth a visit; the sum and the largest of the gains passed over


@compiled
def _add_logs(a: float, b: float) -> float:
    low, high = min(a, b), max(a, b)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))


@compiled
def _and(yes: float, no: float, odds: float) -> tuple[float, float]:
    """Extends log P and log(1 - P) by an event with these log-odds."""
    common = math.log1p(math.exp(-abs(odds)))
    return yes + min(odds, 0.0) - common, _add_logs(no, yes - max(odds, 0.0) - common)


@compiled
def _reach(weight: float, yes: float, no: float, low: float, high: float) -> float:
    """How far one more literal, with log-odds from low to high, can move a conjunction's factor."""
    a, b = _and(yes, no, low), _and(yes, no, high)
    return min(abs(_add_logs(b[1], weight + b[0]) - _add_logs(a[1], weight + a[0])), _STRONG)


@compiled
def _truth(g: Graph, w: Walk, literal: int, conjunction: int) -> int:
    """1 or -1 if the walk has settled the literal in this conjunction, else 0."""
    state, sign = literal >> 1, 2 * (literal & 1) - 1
    variable = g.owner[state]
    if w.cut[variable] < 0:
        return -sign if w.excluded[state] else 0
    if w.cut[variable] == conjunction:
        return -1
    return sign if w.pinned[variable, int(conjunction > w.cut[variable])] == state else -sign


@compiled
def _favours(g: Graph, w: Walk, conjunction: int, state: int, rival: int) -> tuple[int, bool]:
    """1 if the conjunction can hold with `state` and not with `rival`, -1 for the reverse, else 0.
    Also whether it depends on another free variable."""
    ours, theirs, depends = 1, 1, False
    w.counts[_STEPS] -= g.start[conjunction + 1] - g.start[conjunction]
    for place in range(g.start[conjunction], g.start[conjunction + 1]):
        literal = g.literals[place]
        if g.owner[literal >> 1] == g.owner[state]:
            ours *= (literal >> 1 == state) == (literal & 1)
            theirs *= (literal >> 1 == rival) == (literal & 1)
            continue
        truth = _truth(g, w, literal, conjunction)
        if truth < 0:
            return 0, False
        depends |= truth == 0
    return ours - theirs, depends


@compiled
def _in_any_world(g: Graph, w: Walk, state: int) -> tuple[float, float]:
    least = most = -math.inf
    variable = g.owner[state]
    w.counts[_STEPS] -= _VISIT * (g.states[variable + 1] - g.states[variable] - 1)
    for rival in range(g.states[variable], g.states[variable + 1]):
        if rival != state and not w.excluded[rival]:
            least, most = (
                _add_logs(least, w.extreme[rival, 0]),
                _add_logs(most, w.extreme[rival, 1]),
            )
    return w.extreme[state, 0] - most, w.extreme[state, 1] - least


@compiled
def _worth(w: Walk, gain: float, depth: int) -> bool:
    if gain >= w.gains[_THRESHOLD] and w.counts[_STEPS] > 0 and depth < MAX_DEPTH:
        return True
    w.gains[_SKIPPED] += gain
    if depth < MAX_DEPTH:
        w.gains[_LARGEST] = max(w.gains[_LARGEST], gain)
    return False


@compiled
def _assume(g: Graph, w: Walk, literal: int, assumed: bool) -> None:
    state = literal >> 1
    if literal & 1:
        w.cut[g.owner[state]] = len(w.weights) if assumed else -1
        w.pinned[g.owner[state], 0] = state
    else:
        w.excluded[state] = assumed


@compiled
def _log_odds(
    g: Graph, w: Walk, state: int, share: float, depth: int
) -> tuple[float, float, float]:
    """Bounds on the log-odds of a free variable's state, and the summed weight of what is open.

    `share` estimates how much of a change here reaches the root. If it is negative, no neighbour is
    looked at. Estimates only choose where to go on.
    """
    variable, least, most, undecided = g.owner[state], -math.inf, -math.inf, 0.0
    for rival in range(g.states[variable], g.states[variable + 1]):
        if rival == state or w.excluded[rival]:
            continue
        low, high = w.own[state, 0] - w.own[rival, 1], w.own[state, 1] - w.own[rival, 0]
        for link in range(g.links[variable], g.links[variable + 1]):
            conjunction = g.linked[link]
            sign, depends = _favours(g, w, conjunction, state, rival)
            weight = one = other = w.weights[conjunction]
            if sign and depends:
                one, undecided = 0.0, undecided + min(abs(weight), _STRONG)
            if sign and depends and share >= 0 and w.counts[_STEPS] > 0:
                w.cut[variable], mark = conjunction, w.counts[_TRAIL]
                w.pinned[variable, 0], w.pinned[variable, 1] = state, rival
                rare = common = (0.0, -math.inf)  # log P and log(1 - P), at each end of P's range
                for place in range(g.start[conjunction], g.start[conjunction + 1]):
                    literal = np.int64(g.literals[place])
                    truth = _truth(g, w, literal, conjunction)
                    if g.owner[literal >> 1] == variable or truth > 0:
                        continue
                    if truth < 0:
                        rare = common = (-math.inf, 0.0)
                        break
                    a, b = _in_any_world(g, w, literal >> 1)
                    onward, gain = -1.0, 0.0
                    for _ in range(2):  # first without the neighbour's neighbours, then with them
                        ends = (a, b) if literal & 1 else (-b, -a)
                        gain = share * _reach(weight, common[0], common[1], ends[0], ends[1])
                        if not _worth(w, gain, depth):
                            break
                        onward = onward if onward < 0 else gain / onward
                        c, d, onward = _log_odds(g, w, literal >> 1, onward, depth + 1)
                        a, b = max(a, c), min(b, d)
                        if not onward:
                            break
                    ends = (a, b) if literal & 1 else (-b, -a)
                    rare, common = (
                        _and(rare[0], rare[1], ends[0]),
                        _and(common[0], common[1], ends[1]),
                    )
                    _assume(g, w, literal, True)
                    w.trail[w.counts[_TRAIL]] = literal
                    w.counts[_TRAIL] += 1
                for place in range(mark, w.counts[_TRAIL]):
                    _assume(g, w, w.trail[place], False)
                w.cut[variable], w.counts[_TRAIL] = -1, mark
                one = _add_logs(rare[1], weight + rare[0])
                other = _add_logs(common[1], weight + common[0])
            low, high = low + min(sign * one, sign * other), high + max(sign * one, sign * other)
        least, most = _add_logs(least, -high), _add_logs(most, -low)
    return -most, -least, undecided


@allocating
def bound_states(
    g: Graph, weights: Array, own: Array, extreme: Array, states: Array, steps: Array, out: Array
) -> None:
    """For each state, walks with a falling threshold until `steps` are spent, or more would not
    help. The bounds of all rounds hold, so they are intersected."""
    variables, size = len(g.states) - 1, len(g.owner)
    pins = np.full(variables, -1, np.int32), np.zeros((variables, 2), np.int32)
    assumed = np.zeros(size, np.bool_), np.zeros(2 * size, np.int32)
    w = Walk(weights, own, extreme, *pins, *assumed, np.zeros(2, np.int64), np.zeros(3))
    for index in range(len(states)):
        state, depth = np.int64(states[index]), np.int64(0)
        w.counts[_STEPS], threshold = steps[index], 1.0
        low, high, undecided = _log_odds(g, w, state, np.float64(-1), depth)
        while undecided and w.counts[_STEPS] > 0 and low < 40 and high > -40:
            w.gains[_THRESHOLD], w.gains[_SKIPPED], w.gains[_LARGEST] = threshold, 0.0, 0.0
            a, b, _ = _log_odds(g, w, state, 1 / undecided, depth)
            before, low, high = high - low, max(low, a), min(high, b)
            stalled = high - low > 0.99 * before and w.gains[_SKIPPED] < 1e-3 * min(high - low, 1)
            if stalled or w.gains[_LARGEST] < 1e-12:
                break
            threshold = min(threshold / 4, w.gains[_LARGEST])
        out[index, 0], out[index, 1] = low, high
