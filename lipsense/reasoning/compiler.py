"""Compiles ground rules into a junction tree whose tables hold only the allowed rows."""

import itertools
import math

import numpy as np
from scipy import sparse

from lipsense.reasoning.assignments import Assignments, Rows
from lipsense.reasoning.elimination import Clique, cliques_of, eliminate
from lipsense.reasoning.formula import TRUE, Program, Rule, TooWideError
from lipsense.reasoning.tree import JunctionTree, Table

FEW_WORLDS = 256  # up to here one table of whole worlds beats passing messages
MAX_CELLS = 1 << 24  # rows x columns, over all tables
MAX_TIED = 512  # variables in one table
MAX_VARIABLES = 100_000
_MANY_RULES = 10_000
Layout = tuple[list[int], Rows]


def _dense_core(program: Program, space: Assignments) -> np.ndarray:
    """Variables in no hard rule that each share soft rules with too many others of them. Finding
    some proves the rules too wide before they are listed one by one."""
    most = MAX_CELLS.bit_length()
    if len(program.rules) < _MANY_RULES:
        return np.zeros(0, int)
    owner, kept = np.zeros(len(program.atoms), np.int32), np.array(space.sizes) > 1
    owner[list(space.place)] = [variable for variable, _ in space.place.values()]
    pairs = [np.zeros((2, 0), np.int32)]
    for group in program.groups:
        variables = owner[group.atoms]
        if group.weights is None:
            kept[variables] = False
        pairs.append(np.stack([variables[:, :-1].ravel(), variables[:, 1:].ravel()]))
    one, other = np.concatenate(pairs, 1)
    links = sparse.csr_array((one != other, (one, other)), (len(kept), len(kept)))
    links = (links + links.T).astype(np.int32)
    for _ in range(100):
        if (kept == (kept := kept & (links @ kept.astype(np.int32) >= most))).all():
            return np.flatnonzero(kept)
    return np.zeros(0, int)


class _Compiler:
    def __init__(self, program: Program, source: str) -> None:
        self.program, self.source, self.space = program, source, Assignments(program, source)
        self.entries = 0  # of `counts`, so far
        if len(core := _dense_core(program, self.space)):
            raise self.refusal(frozenset(core.tolist()))
        self.scopes = [self.space.scope(rule) for rule in program.rules]
        self.hard = [rule for rule in program.rules if rule.weight is None]

    def refusal(self, tied: frozenset[int]) -> TooWideError:
        names = ", ".join(self.program.variables[variable].name for variable in sorted(tied)[:3])
        return TooWideError(
            f"{self.source}: the rules tie {len(tied)} variables together ({names}, ...), and "
            f"exact inference would need tables of more than {MAX_CELLS} cells; "
            "give more evidence, or make a predicate closed-world"
        )

    def one_table(self) -> dict[Clique, tuple[Layout, list[Rule]]] | None:
        sizes = self.space.sizes
        limit, everything = max([FEW_WORLDS, *sizes]), frozenset(range(len(sizes)))
        layout = len(sizes) <= MAX_TIED and self.space.allowed(
            everything, self.hard, limit, MAX_CELLS
        )
        return {Clique(sorted(everything)): (layout, list(self.program.rules))} if layout else None

    def steps(self) -> list[tuple[int, frozenset[int]]]:
        """The elimination order. Rules that are too costly are mostly refused here, before any
        table is built, because variables in no hard rule give a lower bound on a table's size."""
        sizes, steps = self.space.sizes, []
        pruned = frozenset().union(*map(self.space.scope, self.hard))

        def check(tied: frozenset[int]) -> None:
            if len(tied) > MAX_TIED or math.prod(sizes[v] for v in tied - pruned) * len(tied) > (
                MAX_CELLS
            ):
                raise self.refusal(tied)

        for scope in (scopes := dict.fromkeys(self.scopes)):
            check(scope)
        for variable, neighbours in eliminate(sizes, scopes):
            check(neighbours | {variable})
            steps.append((variable, neighbours))
        floors = {
            tied: math.prod(sizes[v] for v in tied - pruned) * len(tied)
            for tied in (clique.variables for clique in cliques_of(steps))
        }
        if sum(floors.values()) > MAX_CELLS:
            raise self.refusal(max(floors, key=floors.__getitem__))
        return steps

    def many_tables(self) -> dict[Clique, tuple[Layout, list[Rule]]]:
        steps = self.steps()
        turn = {variable: index for index, (variable, _) in enumerate(steps)}
        first: dict[int, list[tuple[Rule, frozenset[int]]]] = {variable: [] for variable in turn}
        for rule, scope in zip(self.program.rules, self.scopes, strict=True):
            first[min(scope, key=turn.__getitem__)].append((rule, scope))
        found, room = {}, MAX_CELLS
        for clique in cliques_of(steps):
            tied = clique.variables
            hard = [r for v in tied for r, scope in first[v] if r.weight is None and scope <= tied]
            layout = self.space.allowed(tied, hard, room, room)
            if (
                layout is None
                or (room := room - len(layout[1]) * (len(tied) + len(clique.children))) < 0
            ):
                raise self.refusal(tied)
            found[clique] = (
                layout,
                [rule for variable in clique.owned for rule, _ in first[variable]],
            )
        return found

    def counts(self, layout: Layout, rules: list[Rule]) -> sparse.csr_array:
        """[rows, soft formulas]: how many groundings of each are true."""
        soft = sorted((r for r in rules if r.weight is not None), key=lambda rule: rule.weight or 0)
        self.space.spend(len(layout[1]), soft)
        truth, entries = self.space.reader(*layout), [np.zeros((3, 0), np.int32)]
        for weight, group in itertools.groupby(soft, lambda rule: rule.weight):
            total = np.zeros(len(layout[1]), np.int32)
            for rule in group:
                total += rule.formula.truth(truth) == TRUE
            rows = np.flatnonzero(total).astype(np.int32)
            entries.append(np.stack([total[rows], rows, np.full_like(rows, weight)]))
            self.entries += len(rows)
            if self.entries > MAX_CELLS:
                raise self.refusal(frozenset(layout[0]))
        values, *places = np.concatenate(entries, 1)
        shape = len(layout[1]), len(self.program.weights)
        return sparse.csr_array((values.astype(float), tuple(places)), shape)


def _keys(shared: frozenset[int], *layouts: Layout) -> list[np.ndarray]:
    """Each row's index among the joint states of `shared`, for a table and for its parent."""
    parts = [rows[:, [order.index(v) for v in sorted(shared)]] for order, rows in layouts]
    joint = np.pad(np.concatenate(parts), ((0, 0), (0, 1)))  # there may be no such variable
    numbers = np.unique(joint, axis=0, return_inverse=True)[1].reshape(-1)
    return np.split(numbers, [len(parts[0])])


def compile_tree(program: Program, source: str) -> JunctionTree:
    """Inputs are the atoms, then one "none of them" state for each variable and known atom."""
    if len(program.variables) > MAX_VARIABLES:
        raise TooWideError(f"{source}: exact inference takes up to {MAX_VARIABLES} open variables")
    compiler, atoms = _Compiler(program, source), len(program.atoms)
    plan = compiler.one_table() or compiler.many_tables()
    blocks = [variable.atoms for variable in program.variables] + [(a,) for a in program.known]
    states = [np.array([*block, atoms + number]) for number, block in enumerate(blocks)]
    owner = np.empty(atoms + len(blocks), int)
    for number, inputs in enumerate(states):
        owner[inputs] = number
    known = states[len(program.variables) :]
    fixed = [each[int(not v)] for each, v in zip(known, program.known.values(), strict=True)]
    parents = {child: clique for clique in plan for child in clique.children}
    tables, upward, slot = [], dict[Clique, np.ndarray](), len(owner)
    for clique, ((order, rows), rules) in plan.items():
        columns = [states[variable][rows[:, order.index(variable)]] for variable in clique.owned]
        columns += [upward[child] for child in clique.children]
        if clique in parents:
            keys, theirs = _keys(clique.shared, (order, rows), plan[parents[clique]][0])
        else:
            keys = theirs = np.zeros(len(rows), int)
            columns += [np.full(len(rows), state) for state in fixed]
        count = 1 + max(keys.max(initial=0), theirs.max(initial=0))
        upward[clique], by_key = slot + theirs, keys.argsort(kind="stable")
        terms, counts = np.column_stack(columns), compiler.counts((order, rows), rules)
        slots = range(slot, slot := slot + count)
        tables.append(Table(slots, slots.start + keys[by_key], terms[by_key], counts[by_key]))
    tree = JunctionTree(tables, owner, atoms, program.weights)
    if not tree.possible().any():
        raise program.contradiction(source)
    return tree
