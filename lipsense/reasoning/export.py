"""Ground rules as a pgmpy network."""

import itertools
import math
from typing import Any

import numpy as np

from lipsense.errors import InputError
from lipsense.reasoning.assignments import Assignments
from lipsense.reasoning.formula import TRUE, Program

MAX_FACTOR = 1 << 22


def markov_network(program: Program, logits: list[float]) -> Any:
    """One factor for each set of variables, since pgmpy would drop one of two equal factors.

    A plain atom has the states True and False. The states of a variable such as `In(Ann,!)` are its
    atoms, and None for "?". pgmpy has no log space, so a factor's largest entry is scaled to 1.
    """
    try:
        from pgmpy.factors.discrete import DiscreteFactor
        from pgmpy.models import DiscreteMarkovNetwork
    except ImportError:
        raise InputError("exporting needs pgmpy: pip install pgmpy") from None

    space, variables = Assignments(program), program.variables
    scores: dict[tuple[int, ...], Any] = {
        (number,): np.array([logits[atom] for atom in variable.atoms] + [0.0] * variable.optional)
        for number, variable in enumerate(variables)
    }
    for rule in program.rules:
        scope = tuple(sorted(space.scope(rule)))
        if math.prod(shape := [space.sizes[number] for number in scope]) > MAX_FACTOR:
            raise InputError(f"a formula would need a pgmpy factor of over {MAX_FACTOR} entries")
        rows = np.indices(shape, np.int32).reshape(len(scope), -1).T
        holds = rule.formula.truth(space.reader(scope, rows)) == TRUE
        gain, loss = (0, -np.inf) if rule.weight is None else (program.weights[rule.weight], 0)
        scores[scope] = scores.get(scope, 0) + np.where(holds, gain, loss)
    states: dict[str, list[object]] = {}
    for variable in variables:
        atoms: list[object] = [program.atoms[atom] for atom in variable.atoms]
        plain = atoms == [variable.name]
        states[variable.name] = [True, False] if plain else atoms + [None] * variable.optional
    network = DiscreteMarkovNetwork()
    network.add_nodes_from(states)
    for scope, score in scores.items():
        named = {name: states[name] for name in (variables[number].name for number in scope)}
        network.add_edges_from(itertools.combinations(named, 2))
        shape, values = list(map(len, named.values())), np.exp(score - score.max())
        network.add_factors(DiscreteFactor(list(named), shape, values, state_names=named))
    return network
