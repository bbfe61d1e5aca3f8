"""The `interval` certifier: a box around the input, carried through the layers."""

import torch
from torch import Tensor, nn

import lipkernels
from lipsense import layers
from lipsense.bounds.base import Certifier
from lipsense.errors import InputError
from lipsense.network import LOSSLESS, apply_linear, chunk_size, run_layer
from lipsense.specification import ROUNDOFF, Box, LogitBounds
from lipsense.threat import enclosing_box

_AVERAGES = nn.AvgPool2d, nn.AdaptiveAvgPool2d, layers.Summaries


def _linear(layer: nn.Linear | nn.Conv2d, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    weight = layer.weight.double()
    rounding = 2 * (weight[0].numel() + 4) * ROUNDOFF  # of the model's sums, and of these
    centre, reach = (lower.double() + upper).mul_(0.5), (upper.double() - lower).mul_(0.5)
    reach.add_(centre.abs().add_(reach), alpha=rounding)
    bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.double()
    centre = apply_linear(layer, centre, weight, bias)
    reach = apply_linear(layer, reach, weight.abs(), rounding * bias.abs() + 1e-300)
    return centre - reach, centre.add_(reach)


def propagate(layer: nn.Module, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """A box around `run_layer(layer, x)`, rounding included, for every lower <= x <= upper."""
    if isinstance(layer, layers.LinfDistance):
        return layer.interval(lower, upper)
    if isinstance(layer, nn.Linear | nn.Conv2d):
        return _linear(layer, lower, upper)
    if isinstance(layer, nn.Sequential):
        for part in layer:
            lower, upper = propagate(part, lower, upper)
        return lower, upper
    if isinstance(layer, layers.Residual):
        one, other = (propagate(path, lower, upper) for path in (layer.branch, layer.shortcut))
        return one[0].double() + other[0], one[1].double() + other[1]
    if isinstance(layer, layers.GroupSort):
        return lipkernels.group_sort_interval(lower, upper, layer.size)
    ends = run_layer(layer, lower), run_layer(layer, upper)  # the rest are monotone
    if type(layer) in LOSSLESS:
        return ends
    low, high = torch.minimum(*ends), torch.maximum(*ends)
    if isinstance(layer, nn.LeakyReLU):  # but a negative slope makes a valley at zero
        return low.where((lower > 0) | (upper < 0), low.clamp_max(0)), high
    if isinstance(layer, nn.Tanh | nn.Sigmoid):  # library functions may not round monotonically
        return low - 16 * ROUNDOFF, high + 16 * ROUNDOFF
    if isinstance(layer, _AVERAGES):  # nor need sums keep one order
        size = run_layer(layer, torch.maximum(lower.abs(), upper.abs())).abs()
        slack = size * (2 * (lower.shape[-2] * lower.shape[-1] + 8) * ROUNDOFF)
        return low - slack, high + slack
    return low, high


class _BeforeHead(LogitBounds):
    """A box of features. Multiplying the matrix into the last layer first keeps what cancels."""

    def __init__(self, head: nn.Linear, lower: Tensor, upper: Tensor) -> None:
        self.weight, self.features = head.weight.double(), Box(lower, upper)
        self.sensors = len(self.weight)
        self.bias = self.weight.new_zeros(self.sensors) if head.bias is None else head.bias.double()
        gain = self.weight.abs().sum(1).max()
        self.magnitude = self.features.magnitude * gain + self.bias.abs().max()

    def lower(self, matrix: Tensor) -> Tensor:
        least = self.features.lower(matrix @ self.weight) + matrix @ self.bias
        slack = self.magnitude * (2 * (sum(self.weight.shape) + 4) * ROUNDOFF) + 1e-300
        return least - slack[:, None] * matrix.abs().sum(1)


class Interval(Certifier):
    """In l-infinity it is never looser than the layers' l-infinity constants. In l2 it uses the box
    around the ball."""

    def set_up(self, example: Tensor) -> None:
        network, self.batch_size = self.network, chunk_size(self.network, example)
        self.head = network[-1] if len(network) and isinstance(network[-1], nn.Linear) else None
        self.body = network if self.head is None else network[:-1]
        if any(isinstance(layer, layers.Smoothed) for layer in network.modules()):
            raise InputError("the layer Smoothed has only probabilistic bounds")

    def bounds(self, prepared: Tensor, eps: Tensor) -> LogitBounds:
        lower, upper = propagate(self.body, *enclosing_box(prepared, eps, self.domain, self.units))
        if isinstance(self.head, nn.Linear):
            return _BeforeHead(self.head, lower, upper)
        return Box(lower, upper)
