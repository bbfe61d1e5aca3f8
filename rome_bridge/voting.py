"""From bounds on the experts and the detector to bounds on the ensemble's vote."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ROUNDING = 2.0**-46  # for each class and expert, of probabilities that are computed in float64


def weight_bounds(gaps: Tensor) -> tuple[Tensor, Tensor]:
    """The range of softmax(d), from lower bounds [batch, n, n] on d[i] - d[k]."""
    known = gaps.isfinite().all(2, keepdim=True).all(1, keepdim=True)
    gaps = gaps.where(known, -torch.inf)
    gaps.diagonal(dim1=1, dim2=2).zero_()
    return 1 / (-gaps).exp().sum(2), 1 / gaps.exp().sum(1)


def worst_mean(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The least sum_i w[i] values[:, i], over weights between low and high that sum to 1.

    `values` is [batch, n, m]. Weights start at `low`, and the rest goes to the smallest values.
    """
    ordered, order = values.sort(1)
    low, room = (t[..., None].expand_as(values).gather(1, order) for t in (low, high - low))
    room = room.clamp_min(0)
    left = 1 - low.sum(1, keepdim=True) - (room.cumsum(1) - room)
    return ((low + left.clamp_min(0).minimum(room)) * ordered).sum(1)


def vote_margins(
    leads: Tensor, weights: tuple[Tensor, Tensor], reserve: Sequence[float], share: float
) -> Tensor:
    """[batch, rivals]: lower bounds on p_E[y] - p_E[j], from each expert's, [batch, n, rivals]."""
    margins = (leads * leads.new_tensor(reserve)[:, None]).sum(1)
    if share:
        margins = margins + share * worst_mean(leads, *weights)
    return margins - _ROUNDING * (sum(leads.shape[1:]) + 16)
