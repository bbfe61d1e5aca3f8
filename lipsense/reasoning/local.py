"""Bounds on marginals from each atom's neighbourhood, whatever the width of the network."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from lipsense.errors import InputError
from lipsense.reasoning.circuit import Array, over_samples
from lipsense.reasoning.conjunctions import Conjunctions
from lipsense.reasoning.formula import Program

MAX_STEPS = 1 << 40
_MOST_STEPS = 1 << 22  # for one atom, by default


class Graph(NamedTuple):
    """Variables and conjunctions. A variable's states are its atoms and, perhaps, none of them."""

    states: Array  # [variables + 1]: where each variable's states begin
    owner: Array  # [states]: the variable
    links: Array  # [variables + 1]: where each variable's entries in `linked` begin
    linked: Array  # the conjunctions that a variable is in, ascending
    start: Array  # [conjunctions + 1]: where each conjunction's literals begin
    literals: Array  # twice a state's number, plus 1 if the variable must be in that state


class LocalBounder:
    """Some world must obey the hard rules. See `walks` for the method.

    By default all atoms share `steps`: half evenly, and half by the size of their neighbourhoods.
    """

    def __init__(self, program: Program, steps: int) -> None:
        self._rules = rules = Conjunctions.of(program)
        sizes = [len(variable) for variable in program.variables]
        states, owner = np.cumsum([0, *sizes]), np.arange(len(sizes)).repeat(sizes)
        self._atoms = np.array([a for variable in program.variables for a in variable.atoms], int)
        is_atom = np.ones(len(owner), bool)
        is_atom[states[1:][[variable.optional for variable in program.variables]] - 1] = False
        self._state = np.full(len(program.atoms), -1)
        self._state[self._atoms] = np.flatnonzero(is_atom)
        lengths = np.concatenate([[0], *(np.full(len(t), t.shape[1]) for t in rules.literals)])
        literals = np.concatenate([np.zeros(0, int), *(t.ravel() for t in rules.literals)])
        tested, true = self._state[literals // 2], literals % 2
        conjunction, count = np.arange(len(lengths) - 1).repeat(lengths[1:]), len(rules.weights)
        links = sparse.csr_array(
            (np.ones(len(true)), (owner[tested], conjunction)), (len(sizes), count)
        )
        links.sort_indices()
        self._signs = [
            sparse.csr_array(
                (true == value, (tested, conjunction)), (len(owner), count), dtype=float
            )
            for value in (0, 1)
        ]
        parts = states, owner, links.indptr, links.indices, lengths.cumsum(), 2 * tested + true
        self._graph = Graph(*(part.astype(np.int32) for part in parts))
        nearby = (links @ lengths[1:]).astype(int)  # the literals of each variable's conjunctions
        self._operations = self._by_variable(rules.terms) + nearby + sizes + 16
        share = steps // max(1, 2 * len(self._atoms)) + steps * nearby // max(1, 2 * nearby @ sizes)
        self._default_steps = np.minimum(share, _MOST_STEPS)

    def log_odds(self, atoms: Array, lower: Array, upper: Array, steps: int | None) -> Array:
        """[batch, atoms, 2]: bounds on the log-odds of these open atoms, over a box of logits."""
        states = self._state[atoms]
        default = self._default_steps[self._graph.owner[states]]
        allowed = default if steps is None else np.full(len(atoms), int(steps))
        out = np.empty((len(lower), len(atoms), 2))
        for box, found in zip(np.stack([lower, upper], 1), out, strict=True):
            fixed = self._graph, *self._scores(box)
            over_samples(
                "walks:bound_states", allowed.max(initial=0), fixed, states, allowed, found
            )
        return out

    def _by_variable(self, by_atom: Array) -> Array:
        variables = self._graph.owner[self._state[self._atoms]]
        return np.bincount(variables, by_atom[self._atoms], len(self._graph.states) - 1)

    def _scores(self, box: Array) -> tuple[Array, Array, Array]:
        """The conjunctions' weights, and as [states, 2] the range of each state's score without
        its conjunctions and with them. Both are widened by all rounding at that variable."""
        rules, owner, size = self._rules, self._graph.owner, np.abs(box).max(0)
        # At this cost for a broken hard rule, all worlds that break one have a share under e^-750.
        scale = np.array([1, 2 * (rules.mass[:, 0].sum() + size.sum()) + len(owner) + 750])
        weights, own = rules.weights @ scale, np.zeros((len(owner), 2))
        own[self._state[self._atoms]] = (box + rules.effect @ scale).T[self._atoms]
        magnitude = self._by_variable(rules.mass @ scale + size + 2 * rules.terms + 1)
        own += (magnitude * self._operations * 2.0**-49)[owner, None] * [-1, 1]
        ends = np.stack([np.minimum(weights, 0), np.maximum(weights, 0)], 1)
        return weights, own, own + self._signs[1] @ ends - self._signs[0] @ ends[:, ::-1]


def check_steps(steps: int | None) -> None:
    if steps is not None and not (0 <= steps <= MAX_STEPS and steps == int(steps)):
        raise InputError(f"steps must be a whole number from 0 to {MAX_STEPS}, got {steps}")
