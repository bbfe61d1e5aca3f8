"""Layers whose weight is itself an orthogonal matrix, so that a pass is one matrix product.

Such matrices form the Stiefel manifold. `StiefelMuon` keeps the weights on it, and the layers are
then 1-Lipschitz in l2. Certificates measure the weights afresh, and never assume that.

Outputs have the usual shape [batch, channels, ...], but the batch comes last in memory. Cutting
patches, rolling pixels and splitting channels then all copy long runs of values.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from lipsense import distributed
from lipsense.errors import InputError

_MEAN_RATE = 0.1  # the share of each batch in the running mean


class StiefelLayer(nn.Module):
    """y = W (patch - mean) + bias, where W has orthonormal rows or columns, whichever are fewer.

    The mean patch is the batch's in training mode, and a running one in eval mode. It passes no
    gradient. The product runs in the input's dtype.
    """

    axes: ClassVar[int]  # after the channels
    running_mean: Tensor

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 1) -> None:
        super().__init__()
        if min(in_channels, out_channels, kernel_size) < 1:
            raise InputError(f"{type(self).__name__} needs sizes of at least 1")
        self.kernel_size, inputs = kernel_size, in_channels * kernel_size**self.axes
        self.weight = nn.Parameter(nn.init.orthogonal_(torch.empty(out_channels, inputs)))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self.register_buffer("running_mean", torch.zeros(inputs))

    def forward(self, x: Tensor) -> Tensor:
        size = self.kernel_size
        if x.ndim != self.axes + 2 or any(length % size for length in x.shape[2:]):
            raise InputError(
                f"{type(self).__name__} needs {self.axes + 2} dimensions, and lengths that "
                f"{size} divides, got {list(x.shape)}"
            )
        grid = [length // size for length in x.shape[2:]]
        # c (h y) (w x) b -> (c y x) (h w b)
        lengths = (n for cells in grid for n in (cells, size))
        split = x.movedim(0, -1).reshape(x.shape[1], *lengths, len(x))
        patches = split.permute(0, *range(2, split.ndim, 2), *range(1, split.ndim, 2))
        patches = patches.flatten(self.axes + 1).flatten(0, self.axes)
        weight, mean = self.weight.to(x.dtype), self.running_mean
        if self.training and len(x):
            mean = distributed.mean(patches.detach().sum(1).to(mean.dtype) / patches.shape[1])
            self.running_mean.lerp_(mean, _MEAN_RATE)
        shift = self.bias - self.weight @ mean
        y = (weight @ patches).add_(shift.to(x.dtype)[:, None])
        return y.view(len(y), *grid, len(x)).movedim(-1, 0)


class StiefelLinear(StiefelLayer):
    """An orthogonal map of centred vectors [batch, features]. Train it with `StiefelMuon`."""

    axes = 0

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)


class StiefelConv1d(StiefelLayer):
    """An orthogonal map of each centred patch of [batch, channels, length].

    The stride is the kernel size. Train it with `StiefelMuon`.
    """

    axes = 1


class StiefelConv2d(StiefelLayer):
    """An orthogonal map of each centred patch of [batch, channels, height, width].

    The stride is the kernel size. Train it with `StiefelMuon`.
    """

    axes = 2


class HalfAbs(nn.Module):
    """|x| on the first half of the channels, and x on the rest. It keeps every norm."""

    slopes: Tensor  # of each channel, where x is negative

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("slopes", torch.ones(channels), persistent=False)
        self.slopes[: channels // 2] = -1

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] != (channels := len(self.slopes)):
            raise InputError(f"HalfAbs has {channels} channels, and its input {x.shape[1]}")
        folded, kept = x.movedim(0, -1).split([channels // 2, channels - channels // 2])
        return torch.cat([folded.abs(), kept]).movedim(-1, 0)


class RollChannels(nn.Module):
    """Rolls some channels of a signal or an image by one place, around the edge.

    The last half of the channels is shared evenly between the two directions of each axis. A
    layer with a kernel size of 1 then sees its neighbours. It only permutes values.
    """

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 3:
            raise InputError(f"RollChannels needs signals or images, got {list(x.shape)}")
        moves = [(step, axis) for axis in range(1, x.ndim - 1) for step in (1, -1)]
        share = x.shape[1] // (2 * len(moves))
        kept, *parts = x.movedim(0, -1).split(
            [x.shape[1] - share * len(moves), *[share] * len(moves)]
        )
        rolled = (part.roll(*move) for part, move in zip(parts, moves, strict=True))
        return torch.cat([kept, *rolled]).movedim(-1, 0)
