"""Differentiable linear relaxations of a stack of `Stage`s. They serve training, never a proof."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lipsense.backends.sparse_relu import Stage

_TINY = 1e-6
_LARGEST_DRAW = 1e3  # it steadies the estimates, and makes them a few percent low


@dataclass(frozen=True)
class Relaxed:
    """A stage whose ReLU lies between two lines, and whose input samples have shape `incoming`.

    At the centre of the ReLU's input, the lower line passes `gap` below the output's centre.
    Without a `lower_slope` the lines are parallel, and the upper one passes as far above it. With
    one, the upper line passes through it.
    """

    stage: Stage
    weight: Tensor
    incoming: torch.Size
    slope: Tensor
    gap: Tensor
    lower_slope: Tensor | None = None


def _chord(middle: Tensor, reach: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The slope of the ReLU's chord over middle +- reach, and the box of its output."""
    low, high = (middle - reach).relu(), (middle + reach).relu()
    radius = (high - low) / 2
    slope = (0.5 + middle / (2 * reach + _TINY)).clamp(0, 1)
    return slope, low + radius, radius


def crown_ibp(
    stages: Sequence[Stage], centre: Tensor, radius: Tensor
) -> tuple[list[Relaxed], Tensor, Tensor]:
    """CROWN's lines over interval bounds, and the centre and radius of the last stage's box."""
    relaxed = []
    for stage in stages:
        incoming, (middle, weight) = centre.shape[1:], stage.normalised(centre)
        slope, centre, radius = _chord(middle, stage.reach(radius, weight.abs()))
        lower_slope = (middle > 0).to(middle.dtype)
        relaxed.append(Relaxed(stage, weight, incoming, slope, centre - middle.relu(), lower_slope))
    return relaxed, centre, radius


def _cauchy(like: Tensor, count: int) -> Tensor:
    """`count` draws for one sample, which the batch shares."""
    draws = torch.empty(count, *like.shape[1:], device=like.device).cauchy_()
    return draws.clamp(-_LARGEST_DRAW, _LARGEST_DRAW).to(like.dtype)


def polytope(
    stages: Sequence[Stage], centre: Tensor, radius: Tensor, projections: int
) -> tuple[list[Relaxed], Tensor]:
    """Wong and Kolter's parallel lines, and the centre of the last stage's output.

    Under such lines a neuron is linear in the input's change and in each earlier ReLU's gap, so its
    range is a norm of the coefficients. As in Wong et al. (2018), random projections estimate it:
    Cauchy ones an l1 norm, and Gaussian ones an l2 norm. Without any, intervals take their place.
    """
    relaxed, is_ball = list[Relaxed](), not radius.ndim
    if is_ball:
        draws = torch.randn(projections, *centre.shape[1:], device=centre.device).to(centre.dtype)
        probes = (radius * draws)[None]  # [batch, projections, ...]
    else:
        probes = radius[:, None] * _cauchy(centre, projections)
    for stage in stages:
        incoming, (middle, weight) = centre.shape[1:], stage.normalised(centre)
        if projections:
            probes = stage.linear(probes.flatten(0, 1), weight).unflatten(0, (len(probes), -1))
        if relaxed and projections:
            reach = (probes[:, -projections:].abs() + _TINY).log().mean(1).exp()
            if is_ball:
                reach = reach + (probes[:, :projections].square().mean(1) + _TINY**2).sqrt()
        else:
            reach = stage.reach(radius, weight.abs())
        slope = (0.5 + middle / (2 * reach + _TINY)).clamp(0, 1)
        gap = slope * (1 - slope) * reach
        centre, radius = gap.addcmul(slope, middle), gap.addcmul(slope, reach)
        if projections and stage is not stages[-1]:
            probes, fresh = probes * slope[:, None], gap[:, None] * _cauchy(gap, projections)
            if not is_ball:
                probes = probes + fresh
            elif not relaxed:
                probes = torch.cat([probes, fresh], 1)
            else:
                probes = torch.cat([probes[:, :projections], probes[:, projections:] + fresh], 1)
        relaxed.append(Relaxed(stage, weight, incoming, slope, gap))
    return relaxed, centre


def _dot(rows: Tensor, values: Tensor) -> Tensor:
    return (values.flatten(1)[:, None] @ rows.flatten(2).mT)[:, 0].float()


def greatest_fall(relaxed: Sequence[Relaxed], rows: Tensor, radius: Tensor) -> Tensor:
    """[batch, m]: how far rows . output can fall below its value at the output's centre.

    `rows` is [batch, m, outputs]. `radius` is the input box's or, without axes, an l2 ball's.
    """
    fall, leading = rows.new_zeros(rows.shape[:2]), rows.shape[:2]
    rows = rows.to(radius.dtype)
    for layer in reversed(relaxed):
        if layer.lower_slope is None:
            fall, rows = fall + _dot(rows.abs(), layer.gap), rows * layer.slope[:, None]
        else:
            rising = rows.relu()
            fall = fall + _dot(rising, layer.gap)
            rows = (rows * layer.slope[:, None]).addcmul(
                rising, (layer.lower_slope - layer.slope)[:, None]
            )
        rows = layer.stage.transposed(rows.flatten(0, 1), layer.weight, layer.incoming)
        rows = rows.unflatten(0, leading)
    if radius.ndim:
        return fall + _dot(rows.abs(), radius)
    return fall + radius * rows.flatten(2).float().norm(dim=2)
