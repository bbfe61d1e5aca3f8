"""The `interval` certifier: a box around the input, carried through the layers."""

import torch
from torch import Tensor, nn

from lipsense import layers
from lipsense.bounds.base import Certifier
from lipsense.errors import InputError
from lipsense.network import chunk_size, propagate
from lipsense.network.registry import type_of
from lipsense.specification import ROUNDOFF, Box, LogitBounds


class _Head:
    """A last dense layer in float64, with the sizes that its rounding allowance needs."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer, self.weight = layer, layer.weight.detach().double()
        no_bias = self.weight.new_zeros(len(self.weight))
        self.bias = no_bias if layer.bias is None else layer.bias.detach().double()
        self.gain, self.offset = self.weight.abs().sum(1).max(), self.bias.abs().max()
        self.rounding = 2 * (sum(self.weight.shape) + 4) * ROUNDOFF


class _BeforeHead(LogitBounds):
    """A box of features. Multiplying the matrix into the last layer first keeps what cancels.

    `error` is how far a user's module can round each logit.
    """

    def __init__(self, head: _Head, features: Box, error: Tensor | None) -> None:
        self.head, self.features, self.error = head, features, error
        self.sensors = len(head.weight)
        self.magnitude = features.magnitude * head.gain + head.offset
        if error is not None:
            self.magnitude = self.magnitude + error.amax(1)

    def lower(self, matrix: Tensor) -> Tensor:
        head, sizes = self.head, matrix.abs()
        least = self.features.lower(matrix @ head.weight) + matrix @ head.bias
        least = least - (self.magnitude * head.rounding + 1e-300)[:, None] * sizes.sum(1)
        return least if self.error is None else least - self.error @ sizes.T


class Interval(Certifier):
    """In l-infinity it is never looser than the layers' l-infinity constants. In l2 it uses the box
    around the ball."""

    def set_up(self, example: Tensor) -> None:
        network, self.batch_size = self.network, chunk_size(self.network, example)
        last = network[-1] if len(network) else None
        self.head = _Head(last) if isinstance(last, nn.Linear) else None
        self.body = network if self.head is None else network[:-1]
        if any(isinstance(layer, layers.Smoothed) for layer in network.modules()):
            raise InputError("the layer Smoothed has only probabilistic bounds")

    def bounds(self, prepared: Tensor, eps: Tensor) -> LogitBounds:
        return self.between(*self.threat.box(prepared, eps))

    def between(self, *box: Tensor) -> LogitBounds:
        """The logits of every input between a lower and an upper end."""
        precision = self.precision
        lower, upper = map(precision.round, box)
        lower, upper = propagate(self.body, lower, upper, precision)
        if self.head is None:
            return Box(lower, upper)
        layer, error = self.head.layer, None
        if precision.dtype:
            size = torch.maximum(-lower, upper).double()
            error = type_of(layer).rounding_error(layer, size, precision)
        return _BeforeHead(self.head, Box(lower, upper), error)
