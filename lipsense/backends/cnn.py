"""The ReLU network that the CNN baselines share."""

import math

import torch
from torch import nn

from lipsense.backends.base import Task
from lipsense.errors import InputError
from lipsense.layers import Affine

# preset: (channels, kernel, stride) of each convolution, and the dense layer's width
_SHAPES = {
    "quick": ([(8, 4, 2), (16, 4, 2)], 100),
    "standard": ([(16, 3, 2), (32, 3, 2)], 256),
    "paper": ([(64, 3, 1), (64, 3, 1), (128, 4, 2), (128, 3, 1), (128, 3, 1)], 512),
}


def relu_network(task: Task) -> nn.Sequential:
    """Convolutions and one hidden dense layer. Batch norm repays its cost only in long runs."""
    if len(task.input_shape) != 3 or min(task.input_shape[1:]) < 4:
        raise InputError(f"a CNN needs images of at least 4 x 4 pixels, got {task.input_shape}")
    convolutions, width = _SHAPES[task.preset]
    network = nn.Sequential(Affine.normalise(task.mean, task.std))
    norms = (nn.Identity,) * 2 if task.preset == "quick" else (nn.BatchNorm2d, nn.BatchNorm1d)
    inputs = task.input_shape[0]
    for channels, kernel, stride in convolutions:
        network.extend(
            [nn.Conv2d(inputs, channels, kernel, stride, padding=1), norms[0](channels), nn.ReLU()]
        )
        inputs = channels
    features = math.prod(network(torch.zeros(2, *task.input_shape)).shape[1:])
    return network.extend(
        [
            nn.Flatten(),
            nn.Linear(features, width),
            norms[1](width),
            nn.ReLU(),
            nn.Linear(width, task.sensors),
        ]
    )
