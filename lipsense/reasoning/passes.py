"""The Numba passes over a circuit. They are imported on first use: Numba is slow to load."""

import math

import numpy as np

from lipkernels.jit import compiler
from lipsense.reasoning.circuit import Array, Circuit

compiled = compiler(__file__, nogil=True)  # odds_kernels.py compiles these passes in


@compiled
def collect(c: Circuit, max_product: bool, value: Array, share: Array) -> float:
    """The upward pass: fills in node values and each row's softmax share. Returns the root."""
    first, start, terms, score = c
    inputs = len(value) - len(first) + 1
    for node in range(len(first) - 1):
        top, best = -math.inf, -1
        for row in range(first[node], first[node + 1]):
            total = score[row]
            for term in range(start[row], start[row + 1]):
                total += value[terms[term]]
            share[row] = total
            if total > top:
                top, best = total, row
        total = 0.0
        for row in range(first[node], first[node + 1]):
            if row == best:
                share[row] = 1.0
            elif max_product or share[row] == -math.inf:
                share[row] = 0.0
            else:
                share[row] = math.exp(share[row] - top)
            total += share[row]
        if total != 1 and best >= 0:
            top, scale = top + math.log(total), 1 / total
            for row in range(first[node], first[node + 1]):
                share[row] *= scale
        value[inputs + node] = top if total == total else math.nan
    return value[-1]


@compiled
def distribute(c: Circuit, share: Array, flow: Array) -> None:
    """The downward pass: writes to `flow` the root's gradient, which is each input's marginal."""
    first, start, terms, _ = c
    inputs = len(flow) - len(first) + 1
    for index in range(len(flow)):
        flow[index] = 0.0
    flow[-1] = 1.0
    for node in range(len(first) - 2, -1, -1):
        for row in range(first[node], first[node + 1]):
            part = flow[inputs + node] * share[row]
            for term in range(start[row], start[row + 1]):
                flow[terms[term]] += part


@compiled
def forward(c: Circuit, max_product: bool, z: Array, totals: Array, flows: Array) -> None:
    """For each sample of z, the root to `totals`, and the first inputs' marginals to `flows`."""
    value, share = np.empty(z.shape[1] + len(c.first) - 1), np.empty(len(c.score))
    for sample in range(len(z)):
        for index in range(z.shape[1]):
            value[index] = z[sample, index]
        totals[sample] = collect(c, max_product, value, share)
        if flows.shape[1]:
            distribute(c, share, value)
            for index in range(flows.shape[1]):
                flows[sample, index] = min(value[index], 1.0)


@compiled
def backward(
    c: Circuit, max_product: bool, z: Array, grad_root: Array, grad_flows: Array, out: Array
) -> Array:
    """The gradient of grad_root * root + grad_flows . flows, where flows are the marginals.

    That in z goes to `out`, and that in the rows' scores is returned. The root's Hessian is
    symmetric, so the second term's gradient is the flows' derivative along `grad_flows`.
    """
    first, start, terms, score = c
    inputs, size = z.shape[1], z.shape[1] + len(first) - 1
    flow, slope, change = np.empty(size), np.empty(size), np.empty(size)
    share, row_slope, by_row = np.empty(len(score)), np.empty(len(score)), np.zeros(len(score))
    for sample in range(len(z)):
        for index in range(size):
            flow[index] = z[sample, index] if index < inputs else 0.0
            slope[index] = grad_flows[sample, index] if index < grad_flows.shape[1] else 0.0
            change[index] = 0.0
        collect(c, max_product, flow, share)
        distribute(c, share, flow)
        for node in range(len(first) - 1):
            for row in range(first[node], first[node + 1]):
                row_slope[row] = 0.0
                for term in range(start[row], start[row + 1]):
                    row_slope[row] += slope[terms[term]]
                slope[inputs + node] += share[row] * row_slope[row]
        change[-1] = grad_root[sample]
        for node in range(len(first) - 2, -1, -1):
            at = inputs + node
            for row in range(first[node], first[node + 1]):
                part = share[row] * (change[at] + flow[at] * (row_slope[row] - slope[at]))
                by_row[row] += part
                for term in range(start[row], start[row + 1]):
                    change[terms[term]] += part
        for index in range(inputs):
            out[sample, index] = change[index]
    return by_row


@compiled
def leads(c: Circuit, z: Array, out: Array) -> None:
    """The best world's score minus the second best's."""
    first, start, terms, score = c
    inputs, size = z.shape[1], z.shape[1] + len(first) - 1
    value, lead = np.empty(size), np.empty(size)
    for sample in range(len(z)):
        for index in range(inputs):
            value[index], lead[index] = z[sample, index], math.inf
        for node in range(len(first) - 1):
            top = second = -math.inf
            for row in range(first[node], first[node + 1]):
                total, least = score[row], math.inf
                for term in range(start[row], start[row + 1]):
                    total, least = total + value[terms[term]], min(least, lead[terms[term]])
                second = max(second, min(top, total), total - least)
                top = max(top, total)
            value[inputs + node] = top
            lead[inputs + node] = top - second if second > -math.inf else math.inf
        out[sample] = lead[-1]


@compiled
def support(c: Circuit, used: Array, rows: Array) -> None:
    """Given the allowed inputs in `used`, marks the inputs, nodes and rows that some world uses.

    Probabilities could not tell this, because they underflow.
    """
    first, start, terms, _ = c
    inputs = len(used) - len(first) + 1
    for node in range(len(first) - 1):
        used[inputs + node] = False
        for row in range(first[node], first[node + 1]):
            rows[row] = True
            for term in range(start[row], start[row + 1]):
                rows[row] &= used[terms[term]]
            used[inputs + node] |= rows[row]
    for index in range(len(used) - 1):
        used[index] = False
    for node in range(len(first) - 2, -1, -1):
        for row in range(first[node], first[node + 1]):
            rows[row] &= used[inputs + node]
            for term in range(start[row], start[row + 1]):
                used[terms[term]] |= rows[row]
