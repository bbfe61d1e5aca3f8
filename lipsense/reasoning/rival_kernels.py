"""Numba passes that compare the worlds that agree with an answer against those that do not."""

import math

import numpy as np

from lipkernels.jit import compiler
from lipsense.reasoning import passes
from lipsense.reasoning.circuit import Array, Circuit

compiled = compiler(passes.__file__, nogil=True)


@compiled
def best_two(c: Circuit, z: Array, agrees: Array, out: Array) -> None:
    """The best score among worlds whose inputs all agree, and the best among all other worlds."""
    first, start, terms, score = c
    inputs, size = z.shape[1], z.shape[1] + len(first) - 1
    same, other = np.empty(size), np.empty(size)
    for sample in range(len(z)):
        for index in range(inputs):
            same[index] = z[sample, index] if agrees[sample, index] else -math.inf
            other[index] = -math.inf if agrees[sample, index] else z[sample, index]
        for node in range(len(first) - 1):
            best_same = best_other = -math.inf
            for row in range(first[node], first[node + 1]):
                row_same, row_other = score[row], -math.inf
                for term in range(start[row], start[row + 1]):
                    kept, changed = same[terms[term]], other[terms[term]]
                    row_other = max(row_other + max(kept, changed), row_same + changed)
                    row_same += kept
                best_same, best_other = max(best_same, row_same), max(best_other, row_other)
            same[inputs + node], other[inputs + node] = best_same, best_other
        out[sample, 0], out[sample, 1] = same[-1], other[-1]


@compiled
def tempered(c: Circuit, z: Array, temperature: Array, totals: Array, flows: Array) -> None:
    """`passes.forward` with each sample's scores, the rules' too, divided by its temperature."""
    value, share = np.empty(z.shape[1] + len(c.first) - 1), np.empty(len(c.score))
    scaled = Circuit(c.first, c.start, c.terms, np.empty(len(c.score)))
    for sample in range(len(z)):
        for row in range(len(c.score)):
            scaled.score[row] = c.score[row] / temperature[sample]
        for index in range(z.shape[1]):
            value[index] = z[sample, index] / temperature[sample]
        totals[sample] = passes.collect(scaled, False, value, share)
        passes.distribute(scaled, share, value)
        for index in range(flows.shape[1]):
            flows[sample, index] = value[index]
