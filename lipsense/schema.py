"""What a table's columns can hold, and so which rows one row stands for.

A row is a vector of features. A column of names takes one feature for each name, of which one is 1
and the others are 0. A missing cell is NaN in each of its features.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipsense.errors import InputError

MAX_VARIANTS = 10_000  # of one row, by changes of its categories
_CASES, _PIECES = 128, 32  # for all of a row's missing cells, and for one missing number
_CHUNK_VALUES = 1 << 20


class Cases(NamedTuple):
    """Float64 boxes [cases, features]. Case c belongs to the row `owner[c]`."""

    lower: Tensor
    upper: Tensor
    owner: Tensor

    def split(self, size: int) -> Iterator["Cases"]:
        return map(Cases, *(each.split(size) for each in self))


@dataclass(frozen=True, eq=False)
class Schema:
    """`ranges` [features, 3] has each feature's least training value, the value that fills a
    missing cell, and its greatest. `categorical` has the features of each column of names, and of
    each 0/1 column. Up to `changes` of those columns may take another value."""

    ranges: np.ndarray
    categorical: Mapping[str, slice]
    changes: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.changes < 1 << 31 or self.changes % 1:
            raise InputError(f"category changes must be a number of columns, got {self.changes}")
        if self.changes and not self.categorical:
            raise InputError("no column is a category or holds only 0 and 1, so none can change")
        if self.variants > MAX_VARIANTS:
            raise InputError(
                f"{self.changes} category changes give each row over {MAX_VARIANTS:,} variants; "
                "allow fewer"
            )

    @functools.cached_property
    def variants(self) -> int:
        """How many rows differ from a given one in at most `changes` categories."""
        ways = [1] + [0] * min(int(self.changes), len(self.categorical))  # by number of changes
        for span in self.categorical.values():
            others = max(span.stop - span.start - 1, 1)
            ways = [1, *(ways[n] + others * ways[n - 1] for n in range(1, len(ways)))]
        return sum(ways)

    @functools.cached_property
    def numeric(self) -> np.ndarray:
        """Boolean [features]: those that are no categories."""
        found = np.ones(len(self.ranges), bool)
        for span in self.categorical.values():
            found[span] = False
        return found

    @property
    def covered_categories(self) -> str:
        some = f"any {self.changes} of the categories changed"
        return some if self.changes else "categories fixed"

    def covers(self, is_smoothed: bool = False) -> str:
        """What a certificate covers beside its budget, in words."""
        parts = [self.covered_categories] if self.categorical else []
        gaps = "missing cells anywhere in the training range"
        return "; ".join([*parts, "abstaining on rows with missing cells" if is_smoothed else gaps])

    def fixing_categories(self, units: Sequence[float] | None) -> list[float]:
        """These units, or raw ones, with 0 for each category."""
        return np.where(self.numeric, 1.0 if units is None else units, 0.0).tolist()

    def filled(self, x: Tensor) -> Tensor:
        """The float64 rows that a model runs on."""
        return x.double().where(~x.isnan(), self._ranges(x)[1])

    def check(self, x: Tensor) -> None:
        """Refuses filled rows in which a column of names does not have just one of them."""
        for heading, span in self.categorical.items():
            cells = x[:, span]
            is_valid = ((cells == 0) | (cells == 1)).all() & (cells.sum(1) == 1).all()
            if cells.shape[1] > 1 and not is_valid:
                raise InputError(f"{heading!r} needs 1 in one of its features, and 0 in the others")

    def is_open(self, x: Tensor) -> Tensor:
        """Boolean [batch]: the rows that stand for more than themselves."""
        return x.isnan().any(1) | bool(self.changes)

    def draw(self, x: Tensor) -> Tensor:
        """For training: one of the rows that each row stands for, at random. Half of the rows have
        their missing cells filled, as they are when the model runs."""
        low, _, high = self._ranges(x)
        x = self.filled(x).where(torch.rand(len(x), 1, device=x.device) < 0.5, x)
        drawn, redrawn = low + (high - low) * torch.rand_like(x), x.isnan()
        ranks = torch.rand(len(x), len(self.categorical), device=x.device).argsort(1)
        for rank, span in zip(ranks.T, self.categorical.values(), strict=True):
            values = _values(span, x)
            drawn[:, span] = values[torch.randint(len(values), (len(x),), device=x.device)]
            redrawn[:, span] |= rank[:, None] < self.changes
        return drawn.where(redrawn, x)

    def cases(self, x: Tensor, rows: Tensor) -> Iterator[Cases]:
        """Boxes that together hold every row that x[rows] stands for, a few rows at a time. A row's
        boxes come together, and `owner` is its position in `rows`.

        Categories are enumerated, and a missing number's range is cut into pieces. Past `_CASES`,
        a row's further missing cells each span their whole range in one box.
        """
        room = max(1, min(_CASES, MAX_VARIANTS // self.variants))
        has_gaps = x[rows].isnan().any(1)
        for chosen, most in (~has_gaps, self.variants), (has_gaps, self.variants * room):
            size = math.ceil(_CHUNK_VALUES / (most * x.shape[1]))
            for places in filter(len, chosen.nonzero()[:, 0].split(size)):
                lower, upper, owner = self._cut(*self._enumerated(x[rows[places]].double(), room))
                yield Cases(lower, upper, places[owner])

    def _ranges(self, like: Tensor) -> Tensor:
        return torch.tensor(self.ranges.T.tolist(), dtype=torch.float64, device=like.device)

    def _enumerated(self, x: Tensor, cases: int) -> tuple[Tensor, Tensor, Tensor]:
        """Every choice of categories, its row, and the cases that it may still be cut into."""
        owner = torch.arange(len(x), device=x.device)
        room, left = torch.full_like(owner, cases), torch.full_like(owner, self.changes)
        for span in self.categorical.values():
            values, missing = _values(span, x), x[:, span].isnan().any(1)
            x[:, span] = x[:, span].masked_fill(missing[:, None], torch.nan)
            listed = missing & (room >= len(values))
            free = (listed | (~missing & (left > 0))).nonzero()[:, 0]
            source, value = (x[free][:, None, span] != values).any(2).nonzero().T
            source = free[source]
            changed = x[source]
            changed[:, span] = values[value]
            x, owner = torch.cat([x[~listed], changed]), torch.cat([owner[~listed], owner[source]])
            room = torch.cat([room[~listed], (room // len(values)).where(listed, room)[source]])
            left = torch.cat([left[~listed], (left - (~missing).long())[source]])
        return x, owner, room

    def _cut(self, x: Tensor, owner: Tensor, room: Tensor) -> Cases:
        """Cuts the ranges of each row's missing numbers into equally many pieces."""
        low, _, high = self._ranges(x)
        cut = x.isnan() & torch.tensor(self.numeric, device=x.device)
        count = cut.sum(1)
        pieces = ((room + 0.5) ** (1 / count.clamp_min(1))).long().clamp(1, _PIECES)
        total = pieces**count
        source = torch.repeat_interleave(total)
        number = torch.arange(len(source), device=x.device) - (total.cumsum(0) - total)[source]
        x, cut, pieces = x[source], cut[source], pieces[source, None]
        # The digits of a case's number say which piece each missing number is in.
        piece = number[:, None] // pieces ** (cut.cumsum(1) - 1).clamp_min(0) % pieces * cut
        pieces = pieces.where(cut, 1)

        def edge(n: Tensor) -> Tensor:
            inner = (low + (high - low) * (n.double() / pieces)).minimum(high)
            return inner.where(n < pieces, high).where(x.isnan(), x)

        return Cases(edge(piece), edge(piece + 1), owner[source])


def _values(span: slice, like: Tensor) -> Tensor:
    """[values, features]: each value of a categorical column."""
    width = span.stop - span.start
    return torch.eye(max(width, 2), dtype=torch.float64, device=like.device)[:, -width:]
