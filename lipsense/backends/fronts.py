"""The first layers of l-infinity networks: from raw inputs to a vector of features."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from lipsense import layers
from lipsense.backends.base import Task

_SQUARES = 8  # along a photograph's shorter side
_SIDE = 32  # a photograph is shrunk to under twice this before it is filtered
_FILTERS = 16
_SMALL_BUDGET = 1 / 16  # in standard deviations of the pixels
# Pooled features spread less than pixels. These gains suit them to weights drawn from N(0, 1).
_SUMMARIES_GAIN, _FILTERS_GAIN = 2.5, 5.0


@dataclass(frozen=True)
class Front:
    """Layers that give `width` features, each moving by at most gain * eps / std."""

    layers: list[nn.Module]
    width: int
    gain: float


def is_photograph(task: Task) -> bool:
    """An image with too many pixels to learn from one by one, short of the paper's budget."""
    channels, *sides = task.input_shape
    large = len(sides) == 2 and min(sides) >= 16 and math.prod(task.input_shape) > 2048
    return large and channels <= 3


def has_small_budget(task: Task) -> bool:
    """Whether the faint response of a filter, or a mean of features, can outlast the budget."""
    return task.eps < _SMALL_BUDGET * task.std


def pixels(task: Task) -> Front:
    normalise = layers.Affine.normalise(task.mean, task.std)
    return Front([nn.Flatten(), normalise], math.prod(task.input_shape), 1.0)


def summaries(task: Task) -> Front:
    """Fixed means, maxima and minima, which keep the contrast that a large budget needs."""
    size = min(task.input_shape[1:]) // _SQUARES
    return _centred(task, [layers.Summaries(size)], _SUMMARIES_GAIN)


def filters(task: Task) -> Front:
    """A learned convolution, and its maxima over small squares and over blocks of 4 x 4 of them."""
    channels, *sides = task.input_shape
    shrink = max(1, min(sides) // _SIDE)
    blocks = nn.Sequential(nn.MaxPool2d(4, 2), nn.Flatten())
    stages = [
        *[nn.AvgPool2d(shrink, ceil_mode=True)] * (shrink > 1),
        layers.RowL1Conv2d(channels, _FILTERS, 4, stride=2, padding=1),
        nn.MaxPool2d(min(sides) // shrink // (2 * _SQUARES), ceil_mode=True),
        layers.Concat([nn.Sequential(nn.Flatten()), blocks]),
    ]
    return _centred(task, stages, _FILTERS_GAIN)


def _centred(task: Task, stages: list[nn.Module], gain: float) -> Front:
    stages = [layers.Affine.normalise(task.mean, task.std / gain), *stages]
    width = nn.Sequential(*stages)(torch.zeros(1, *task.input_shape)).shape[1]
    return Front([*stages, layers.BatchCentering(width)], width, gain)
