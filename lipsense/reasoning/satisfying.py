"""Checks that some world obeys the hard rules, where no junction tree can tell."""

import itertools

import numpy as np
from scipy import optimize, sparse

from lipsense.errors import InputError
from lipsense.reasoning.circuit import Array
from lipsense.reasoning.formula import FALSE, TRUE, Formula, Program

MAX_SECONDS = 30
_SHORT, _ROUNDS = 6, 4  # the literals in a rule, and the passes over the rules
Literals = tuple[Array, bool]  # one unknown for each rule of a group, and whether it is true


def _obeys(program: Program, world: Array) -> bool:
    counts = ((sum(world[a] for a in v.atoms), v.optional) for v in program.variables)
    truth = np.where(world, TRUE, FALSE).astype(np.int8)
    return all(
        (group.formula.truth(truth[group.atoms].T.__getitem__) == TRUE).all()
        for group in program.groups
        if group.weights is None
    ) and all(1 - optional <= count <= 1 for count, optional in counts)


def _propagate(program: Program, source: str) -> None:
    """Follows what short hard rules force, atom by atom, and names a rule that this breaks."""
    truth = np.zeros(len(program.atoms), np.int8)
    short = [g for g in program.groups if g.weights is None and g.atoms.shape[1] <= _SHORT]
    for group in short * _ROUNDS:
        values = truth[group.atoms].T.copy()
        if len(broken := group.atoms[group.formula.truth(values.__getitem__) == FALSE]):
            forced = ("!" * int(truth[a] < 0) + program.atoms[a] for a in broken[0] if truth[a])
            atoms = " and ".join(forced)
            raise InputError(
                f"{source}, line {group.line}: the hard rules and the evidence force {atoms}, "
                "which contradicts this rule"
            )
        for column, value in itertools.product(range(len(values)), (TRUE, FALSE)):
            trial = values[:, unknown := values[column] == 0]
            trial[column] = value
            truth[
                group.atoms[unknown, column][group.formula.truth(trial.__getitem__) == FALSE]
            ] = -value


class _Clauses:
    """The hard rules as linear inequalities, with a new unknown for each subformula (Tseitin)."""

    def __init__(self, program: Program) -> None:
        self.unknowns, self.rows = len(program.atoms), 0
        self.entries: list[Array] = []  # row, unknown, coefficient
        self.floors: list[Array] = []
        for group in (group for group in program.groups if group.weights is None):
            self.require([self.encode(group.formula, group.atoms)])
        for variable in (v for v in program.variables if len(v.atoms) > 1 or not v.optional):
            for sign, floor in (1, 1 - variable.optional), (-1, -1):
                self.entries.append(np.array([(self.rows, a, sign) for a in variable.atoms]))
                self.floors.append(np.array([floor]))
                self.rows += 1

    def require(self, clause: list[Literals]) -> None:
        rows = self.rows + np.arange(count := len(clause[0][0]))
        for unknowns, true in clause:
            self.entries.append(np.column_stack([rows, unknowns, np.full(count, 2 * true - 1)]))
        self.floors.append(np.full(count, 1 - sum(not true for _, true in clause)))
        self.rows += count

    def encode(self, part: Formula | int, atoms: Array) -> Literals:
        if isinstance(part, int):
            return atoms[:, part], True
        parts = [self.encode(operand, atoms) for operand in part.operands]
        if len(parts) == 1:
            return parts[0][0], parts[0][1] != (part.connective == "not")
        new, self.unknowns = self.unknowns + np.arange(len(atoms)), self.unknowns + len(atoms)
        if part.connective == "iff":
            (a, first), (b, second) = parts
            for x, y in (False, False), (False, True), (True, False), (True, True):
                self.require([(a, first != x), (b, second != y), (new, x == y)])
            return new, True
        flip = part.connective == "and"  # which is the negated "or" of the negated parts
        self.require([(new, False), *((unknowns, true != flip) for unknowns, true in parts)])
        for unknowns, true in parts:
            self.require([(new, True), (unknowns, true == flip)])
        return new, not flip

    def solve(self) -> optimize.OptimizeResult:
        rows, unknowns, values = np.concatenate(self.entries).T
        matrix = sparse.csr_array((values, (rows, unknowns)), (self.rows, self.unknowns))
        return optimize.milp(
            np.zeros(self.unknowns),
            integrality=1,
            bounds=(0, 1),
            constraints=optimize.LinearConstraint(matrix, np.concatenate(self.floors)),
            options={"time_limit": MAX_SECONDS},
        )


def check_satisfiable(program: Program, source: str) -> None:
    """Tries the world with the fewest true atoms, then unit propagation, then an integer solver."""
    world = np.zeros(len(program.atoms), bool)
    world[[variable.atoms[0] for variable in program.variables if not variable.optional]] = True
    if all(group.weights is not None for group in program.groups) or _obeys(program, world):
        return
    _propagate(program, source)
    result = _Clauses(program).solve()
    if result.status == 2:
        raise program.contradiction(source)
    if result.x is None or not _obeys(program, result.x[: len(world)] > 0.5):
        raise InputError(f"{source}: found no world that obeys the hard rules in {MAX_SECONDS} s")
