"""Ground formulas, and their truth in worlds that are only partly known."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

FALSE, UNKNOWN, TRUE = -1, 0, 1
Truth = NDArray[np.int8]


@dataclass(frozen=True)
class Formula:
    """A connective ("not", "and", "or", "iff", "one") over formulas and atom numbers."""

    connective: str
    operands: tuple["Formula | int", ...]

    @cached_property
    def atoms(self) -> frozenset[int]:
        parts = ({part} if isinstance(part, int) else part.atoms for part in self.operands)
        return frozenset().union(*parts)

    def truth(self, worlds: Truth, columns: dict[int, int]) -> Truth:
        """Kleene's three-valued truth in each row. Atoms without a column are unknown."""
        values = np.zeros((len(self.operands), len(worlds)), np.int8)
        for value, part in zip(values, self.operands, strict=True):
            if isinstance(part, Formula):
                value[:] = part.truth(worlds, columns)
            elif part in columns:
                value[:] = worlds[:, columns[part]]
        match self.connective:
            case "not":
                return -values[0]
            case "and":
                return values.min(0)
            case "or":
                return values.max(0)
            case "iff":
                return values[0] * values[1]
        count, unsettled = (values == TRUE).sum(0), (values == UNKNOWN).any(0)
        exactly_one = np.select([count > 1, unsettled, count == 1], [FALSE, UNKNOWN, TRUE], FALSE)
        return exactly_one.astype(np.int8)


@dataclass(frozen=True)
class Rule:
    """A world's score gains `weight` where the whole formula holds. A hard rule has no weight."""

    formula: Formula
    weight: float | None
