"""One table's step in passing zones. A zone is the set of v with v[i] - v[j] <= bound[i, j]."""

import math

import numpy as np

from lipkernels.jit import compiler
from lipsense.reasoning.circuit import Array

compiled = compiler(nogil=True)


@compiled
def _vertices(trees: Array, bound: Array, size: int, tolerance: float, out: Array) -> int:
    """Writes points such that each vertex is within 1.5 `tolerance` of one, and counts them."""
    count = 0
    for tree in range(len(trees)):
        if not trees[tree, 0, 2]:
            break
        out[count, 0] = 0.0
        for step in range(size - 1):
            i, j = trees[tree, step, 0], trees[tree, step, 1]
            out[count, i] = out[count, j] + (
                bound[i, j] if trees[tree, step, 2] > 0 else -bound[j, i]
            )
        new = True
        for i in range(size):
            for j in range(size):
                new &= i == j or out[count, i] - out[count, j] <= bound[i, j] + tolerance
        for other in range(count if new else 0):
            distance = 0.0
            for i in range(size):
                distance = max(distance, abs(out[other, i] - out[count, i]))
            new &= distance > tolerance
        count += new
    return count


@compiled
def ratios(
    trees: Array, score: Array, states: Array, groups: Array, sizes: Array, zones: Array, out: Array
) -> None:
    """out[sample, a, b] bounds the log of group a's sum over group b's, from above. A row's log is
    its score plus each factor's value at its state, and a factor's values lie in its zone."""
    factors, width, count = len(sizes), out.shape[1], groups.max() + 1
    points, counts = np.empty((factors, trees.shape[1], width)), np.empty(factors, np.int64)
    value, top, total = np.empty(len(score)), np.empty(width), np.empty(width)
    for sample in range(len(zones)):
        size, choices = 1 + np.abs(score).max(), 1
        for f in range(factors):
            largest = np.abs(zones[sample, f]).max()
            counts[f] = _vertices(
                trees[sizes[f]], zones[sample, f], sizes[f], largest * 2.0**-48, points[f]
            )
            size, choices = size + largest, choices * counts[f]
        slack = size * (len(score) + factors) * 2.0**-45
        for choice in range(choices):
            rest = choice
            for row in range(len(score)):
                value[row] = score[row]
            for f in range(factors):
                rest, vertex = divmod(rest, counts[f])
                for row in range(len(score)):
                    value[row] += points[f, vertex, states[row, f]]
            for a in range(count):
                top[a], total[a] = -math.inf, 0.0
            for row in range(len(score)):
                top[groups[row]] = max(top[groups[row]], value[row])
            for row in range(len(score)):
                total[groups[row]] += math.exp(value[row] - top[groups[row]])
            for a in range(count):
                top[a] += math.log(total[a])
            for a in range(count):
                for b in range(count):
                    ratio = top[a] - top[b] + slack
                    out[sample, a, b] = max(out[sample, a, b], ratio) if choice else ratio
