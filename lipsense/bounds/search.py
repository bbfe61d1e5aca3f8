"""Finds how large a budget each sample's margins can bear."""

from collections.abc import Callable

import torch
from torch import Tensor

from lipsense.threat import MAX_BUDGET

Margins = Callable[[Tensor, Tensor], Tensor]  # rows [n], eps [n] -> lower bounds [n, rivals]
_TOLERANCE = 1e-4
_SHORT = 1 - 1e-6  # aim just short of a root, where the margin is still positive
_FIRST = 2.0**-10
_BRACKETING = 24  # tries that are enough to pass any radius, upwards or downwards


def holds(margins: Tensor) -> Tensor:
    """A tie, a NaN or an infinity is never certified."""
    return ((margins > 0) & margins.isfinite()).all(1)


def largest_radius(margins: Margins, start: Tensor, at_start: Tensor, steps: int) -> Tensor:
    """The largest budget that was tried and held, from `start` and the margins there.

    A try is the first root of the rivals' secants through the last two tries, which is exact for a
    Lipschitz bound. Where secants stall it bisects. Only a try that holds counts, so the result is
    sound however the margins bend. A sample that fails at `start` keeps that. Each sample gets
    `steps` tries once its radius lies between one that held and one that failed.
    """
    low, high = start, torch.where(holds(at_start), torch.inf, start)
    last, at_last, tried = start, at_start, (2 * start).where(start > 0, _FIRST)
    moves = [torch.full_like(start, torch.inf)] * 2
    spent = torch.zeros_like(start)
    for step in range(_BRACKETING + steps):
        spent += (low > 0) & high.isfinite()
        alive = (high > low * (1 + _TOLERANCE)) & (low < MAX_BUDGET) & (spent <= steps)
        if not len(rows := alive.nonzero()[:, 0]):
            break
        found = at_last.index_copy(0, rows, margins(rows, tried[rows]))
        good = holds(found)
        low, high = tried.where(alive & good, low), tried.where(alive & ~good, high)

        fall = (at_last - found) / (tried - last)[:, None]
        root = (tried + (found / fall).where(fall > 0, torch.inf).amin(1)) * _SHORT
        near = 0.9 * _TOLERANCE  # a try this close to one end of the bracket can close it
        guess = root.clamp(low * (1 + near), high * (1 - near))
        inside = (root > low * (1 - near)) & (root < high * (1 + near)) & (root > 0)
        leap = 4.0 ** (1 + step // 6 * 3)  # a radius may be of any magnitude
        blind = torch.where(low > 0, (low * high).sqrt().minimum(low * leap), high / leap**2)
        guess = guess.where(inside & ((guess - tried).abs() < moves[0] / 2), blind)
        moves = [moves[1], (guess - tried).abs()]
        last, at_last, tried = tried, found, guess.clamp_max(MAX_BUDGET)
    return _with_round_budgets(margins, low, high)


def _with_round_budgets(margins: Margins, low: Tensor, high: Tensor) -> Tensor:
    """Also try a budget of three digits that a closed bracket holds.

    Users ask for such budgets, and a model that was trained for one has many radii just past it.
    """
    scale = 10 ** (2 - high.log10().floor())
    budget = (high * scale).floor() / scale
    rows = ((low < budget) & (budget < high) & (high <= low * (1 + _TOLERANCE))).nonzero()[:, 0]
    if len(rows):
        rows = rows[holds(margins(rows, budget[rows]))]
    return low.index_copy(0, rows, budget[rows])
