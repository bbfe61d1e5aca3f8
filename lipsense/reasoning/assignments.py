"""Tables of joint states, and the truth of ground rules in their rows."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from lipsense.reasoning.formula import FALSE, Program, Rule, TooWideError, Truth

MAX_WORK = 10**10
Rows = NDArray[np.int32]  # [rows, variables]: each variable's state


class Assignments:
    def __init__(self, program: Program, source: str = "rules") -> None:
        self.source, self._spent = source, 0
        self.sizes = [len(variable) for variable in program.variables]
        self.place = {
            atom: (number, state)
            for number, variable in enumerate(program.variables)
            for state, atom in enumerate(variable.atoms)
        }

    def scope(self, rule: Rule) -> frozenset[int]:
        return frozenset(self.place[atom][0] for atom in rule.formula.atoms)

    def spend(self, rows: int, rules: Sequence[Rule]) -> None:
        """Counts the work of evaluating the rules on that many rows, and refuses past MAX_WORK."""
        self._spent += rows * sum(rule.formula.size for rule in rules)
        if self._spent > MAX_WORK:
            raise TooWideError(
                f"{self.source}: tabulating the rules would test over {MAX_WORK:,} literals; "
                "give more evidence, or shorter formulas"
            )

    def reader(self, variables: Sequence[int], rows: Rows) -> Callable[[int], Truth]:
        """A function from an atom to its truth in each row: unknown if it has no column."""
        columns = dict(zip(variables, rows.T, strict=True))

        @functools.lru_cache(256)
        def truth(atom: int) -> Truth:
            variable, state = self.place[atom]
            if variable not in columns:
                return np.zeros(len(rows), np.int8)
            return (columns[variable] == state).view(np.int8) * np.int8(2) - np.int8(1)

        return truth

    def allowed(
        self, variables: frozenset[int], hard: Sequence[Rule], limit: int, cells: int
    ) -> tuple[list[int], Rows] | None:
        """An order of the variables, and the rows that no hard rule refutes. None once there are
        more than `limit` rows, or `cells` entries before pruning."""
        about: dict[int, list[Rule]] = {variable: [] for variable in variables}
        for rule in hard:
            for variable in self.scope(rule):
                about[variable].append(rule)
        order = sorted(variables, key=lambda v: (-len(about[v]), v))  # this prunes soonest
        rows: Rows = np.zeros((1, 0), np.int32)
        for count, variable in enumerate(order, 1):
            if len(rows) * self.sizes[variable] * count > cells:
                return None
            states = np.arange(self.sizes[variable], dtype=np.int32).repeat(len(rows))
            rows = np.column_stack([np.tile(rows, (self.sizes[variable], 1)), states])
            truth, kept = self.reader(order[:count], rows), np.ones(len(rows), bool)
            self.spend(len(rows), about[variable])
            for rule in about[variable]:
                kept &= rule.formula.truth(truth) != FALSE
            if len(rows := rows[kept]) > limit:
                return None
        return order, rows
