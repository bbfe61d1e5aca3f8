"""Runs consecutive distance layers as one step, which gives the same bits in less time."""

from typing import Any

import torch
from torch import Tensor, nn

import lipkernels
from lipsense.layers import LinfDistance
from lipsense.network.precision import Precision
from lipsense.network.registry import Box, LayerType, type_of

Layers = list[tuple[Tensor, Tensor]]  # weights and biases


class _Stack(LayerType):
    def run(self, layer: Layers, x: Tensor) -> Tensor:
        return lipkernels.distance_stack(x.float(), layer)

    def enclose(self, layer: Layers, lower: Tensor, upper: Tensor, precision: Precision) -> Box:
        """A user's module runs the same kernels, so no precision widens the box."""
        return lipkernels.distance_stack_interval(lower.float(), upper.float(), layer)


_STACK = _Stack()


def steps(network: nn.Sequential) -> list[tuple[int, LayerType, Any]]:
    """Each step's first place in the network, its type, and the layer or layers that it takes."""
    found: list[tuple[int, LayerType, Any]] = []
    stack: Layers = []
    for index, layer in enumerate(network):
        if type(layer) is LinfDistance and layer.weight.dtype == layer.bias.dtype == torch.float32:
            if not stack or layer.weight.shape[1] != stack[-1][0].shape[0]:
                found.append((index, _STACK, stack := []))
            stack.append((layer.weight, layer.bias))
        else:
            found.append((index, type_of(layer), layer))
            stack = []
    return found
