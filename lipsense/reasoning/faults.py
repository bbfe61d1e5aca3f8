"""Lower bounds on class margins when up to k sensors give arbitrary clipped readings."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.specification import Box

MAX_FAULT_SETS = 10_000


def faulty_margins(
    honest: Callable[[Box], Tensor],
    slopes: Tensor | None,
    lower: Tensor,
    upper: Tensor,
    limit: float,
    faults: int,
) -> Tensor:
    """The least margins [batch, rivals] when any `faults` sensors range over ±`limit`.

    `honest` bounds the margins over a box. Linear ones have `slopes` [rivals, sensors].
    """
    if slopes is not None:  # for each rival, the faults fall where they add most to its gain
        slopes = slopes.to(lower.device)
        room = torch.where(slopes > 0, lower[:, None] + limit, limit - upper[:, None])
        return honest(Box(lower, upper)) - (room * slopes.abs()).topk(faults).values.sum(2)
    if math.comb(sensors := lower.shape[1], faults) > MAX_FAULT_SETS:
        raise InputError(f"there are over {MAX_FAULT_SETS} sets of {faults} faulty sensors")
    least = lower.new_tensor(torch.inf)
    for faulty in itertools.combinations(range(sensors), faults):
        low, high = lower.clone(), upper.clone()
        low[:, list(faulty)], high[:, list(faulty)] = -limit, limit
        least = least.minimum(honest(Box(low, high)))
    return least


def joint_readings(sensors: int) -> Tensor:
    """Float64 [2^sensors, sensors] of -1 and 1."""
    return ((torch.arange(2**sensors)[:, None] >> torch.arange(sensors)) % 2 * 2 - 1).double()


def masked_margins(
    signs: Tensor, margins: Tensor, lower: Tensor, upper: Tensor, faults: int
) -> Tensor:
    """Exact: the worst `margins` among the joint readings `signs` that box and faults can reach."""
    signs, margins = signs.to(lower.device), margins.to(lower.device)
    certain, inverse = (lower + upper).sign().unique(dim=0, return_inverse=True)
    reached = (row.abs().sum() - signs @ row <= 2 * faults for row in certain)
    return torch.stack([margins[rows].amin(0) for rows in reached])[inverse]
