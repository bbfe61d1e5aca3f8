"""Finds how large a budget each sample's margins can bear."""

from collections.abc import Callable

import torch
from torch import Tensor

Margins = Callable[[Tensor, Tensor], Tensor]  # rows [n], eps [n] -> lower bounds [n, rivals]
_TOLERANCE = 1e-4
_SHORT = 1 - 1e-6  # aim just short of a root, where the margin is still positive


def holds(margins: Tensor) -> Tensor:
    """A tie, a NaN or an infinity is never certified."""
    return ((margins > 0) & margins.isfinite()).all(1)


def largest_radius(margins: Margins, eps: Tensor, at_eps: Tensor, steps: int) -> Tensor:
    """The largest budget that was tried and held, given the margins at `eps`.

    Each try is the first root of the rivals' secants, which is exact for a Lipschitz bound. Only a
    try that holds counts, so the result is sound however the margins bend.
    """
    rows = torch.arange(len(eps), device=eps.device)
    low, at_low = torch.zeros_like(eps), margins(rows, torch.zeros_like(eps))
    high = torch.full_like(eps, torch.inf)
    other, at_other = low.clone(), at_low.clone()  # the secants' second point
    alive = holds(at_low) | holds(at_eps)
    tried, found = eps, at_eps
    for step in range(steps + 1):
        good = holds(found)
        won, lost = rows[good], rows[~good]
        climbing = won[high[won].isinf()]
        other[climbing], at_other[climbing] = low[climbing], at_low[climbing]
        low[won], at_low[won] = tried[good], found[good]
        high[lost] = other[lost] = tried[~good]
        at_other[lost] = found[~good]

        fall = (at_low - at_other) / (other - low)[:, None]
        root = low + (at_low / fall).where(fall > 0, torch.inf).amin(1)
        alive &= torch.minimum(root, high) > low * (1 + _TOLERANCE)
        rows = alive.nonzero()[:, 0]
        if step == steps or not len(rows):
            break
        blind = torch.where(high.isinf(), (4 * low).clamp_min(1e-3), (low + high) / 2)
        trusted = (root < high) & (high.isinf() | (step % 3 < 2))  # secants can creep: bisect too
        tried = (root * _SHORT).where(trusted, blind)[rows]
        found = margins(rows, tried)
    return low
