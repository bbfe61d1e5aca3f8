"""Finds the atoms on which the answer to a query cannot depend.

Doubt about them must not count against a certificate, so its rivals keep them as they are.
"""

import math
from collections.abc import Iterable

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from lipsense.reasoning.assignments import Assignments
from lipsense.reasoning.formula import Program, Rule
from lipsense.structured.word_lists import places_of
from lipsense.structured.worlds import Worlds

_MOST_ROWS = 100_000  # of one table that is listed to see whether a variable only follows others


def _only_follows(program: Program, variable: int, rules: dict[Rule, frozenset[int]]) -> bool:
    """Whether these rules, which are all that name it, are hard and leave it a state whatever the
    other variables are."""
    sizes = {each: len(program.variables[each]) for scope in rules.values() for each in scope}
    rows, literals = math.prod(sizes.values()), sum(rule.formula.size for rule in rules)
    if any(rule.weight is not None for rule in rules) or rows > _MOST_ROWS or literals > 10_000:
        return False
    found = Assignments(program).allowed(frozenset(sizes), list(rules), rows, rows * len(sizes))
    if not rules or found is None:
        return not rules
    others = np.delete(found[1], found[0].index(variable), 1)
    return len(np.unique(np.pad(others, ((0, 0), (0, 1))), axis=0)) * sizes[variable] == rows


def unrelated_atoms(worlds: Worlds, asked: Iterable[int], sensed: Iterable[int]) -> list[int]:
    """The atoms that no chain of rules links to an `asked` one.

    A variable that is neither asked nor `sensed`, and only follows from others, is no link. Its
    own atoms are not among those returned.
    """
    program, space = worlds.program, Assignments(worlds.program)
    count = len(program.variables)
    queried, read = (
        {space.place[a][0] for a in each if a in space.place} for each in (asked, sensed)
    )
    if len(queried) == count:
        return []
    spelled = frozenset(places_of(program) if worlds.words else ())
    about: list[dict[Rule, frozenset[int]]] = [{} for _ in range(count)]
    for rule in program.rules:
        for variable in (scope := space.scope(rule)):
            about[variable][rule] = scope
    left, needed = set(range(count)), queried | read | spelled
    waiting = left - needed
    while waiting:
        if _only_follows(program, variable := waiting.pop(), about[variable]):
            left.remove(variable)
            for rule, scope in list(about[variable].items()):
                waiting |= (scope & left) - needed
                for other in scope:
                    del about[other][rule]
    scopes = {spelled, *(scope for rules in about for scope in rules.values())}
    links = np.array([(min(scope), each) for scope in scopes for each in scope], int).reshape(-1, 2)
    graph = sparse.coo_array((np.ones(len(links)), tuple(links.T)), (count, count))
    component = connected_components(graph, directed=False)[1]
    linked = set(component[list(queried)])
    return [
        a for each in left if component[each] not in linked for a in program.variables[each].atoms
    ]
