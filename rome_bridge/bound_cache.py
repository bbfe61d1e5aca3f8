"""Lets receivers that share an expert bound it once."""

from collections.abc import Callable

import torch
from torch import Tensor

from lipsense.devices import clock
from lipsense.model import ABSTAIN

SKIPPED = ABSTAIN  # in place of a class, for a sample that needs no bound


class BoundCache:
    """One expert's margins on one reception, kept by sample, class and PSR.

    `saved_seconds` is what the bounds that were reused had cost, so times can still be reported
    as if each receiver were certified alone.
    """

    def __init__(self) -> None:
        self._kept: list[tuple[Tensor, Tensor, Tensor, Tensor, float]] = []
        self.saved_seconds = 0.0

    def margins(self, classes: Tensor, powers: Tensor, bound: Callable[[Tensor], Tensor]) -> Tensor:
        """`bound(classes)`, which is [batch, rivals] at each sample's PSR in `powers`."""
        missing, reused = classes.clone(), []
        for rows, old_classes, old_powers, margins, seconds in self._kept:
            same = (missing[rows] == old_classes) & (powers[rows] == old_powers)
            missing[rows[same]] = SKIPPED
            reused.append((rows[same], margins[same]))
            self.saved_seconds += seconds * int(same.sum())
        start = clock(classes.device)
        found = bound(missing)
        if len(rows := torch.nonzero(missing != SKIPPED)[:, 0]):
            seconds = (clock(classes.device) - start) / len(rows)
            self._kept.append((rows, missing[rows], powers[rows], found[rows], seconds))
        for rows, margins in reused:
            found[rows] = margins
        return found
