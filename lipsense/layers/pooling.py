"""Pooling and centring of images [batch, channels, height, width], 1-Lipschitz in l2."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lipsense.errors import InputError

Size = int | tuple[int, int]


def _pixels(x: Tensor) -> tuple[int, int]:
    if x.ndim != 4:
        raise InputError(f"it needs images, got {list(x.shape)}")
    return x.shape[2], x.shape[3]


class L2Pool2d(nn.Module):
    """The l2 norm of each window, as `nn.LPPool2d(2, ...)`. By default, of the whole image.

    Overlapping windows, and the partial ones of `ceil_mode`, raise its constant above 1.
    """

    def __init__(
        self, kernel_size: Size | None = None, stride: Size | None = None, ceil_mode: bool = False
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.ceil_mode = kernel_size, stride, ceil_mode

    def window(self, x: Tensor) -> tuple[int, int]:
        size = self.kernel_size or _pixels(x)
        return (size, size) if isinstance(size, int) else size

    def average(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, self.window(x), self.stride, ceil_mode=self.ceil_mode)

    def forward(self, x: Tensor) -> Tensor:
        squares = self.average(x * x) * math.prod(self.window(x))
        return squares.clamp_min(torch.finfo(x.dtype).tiny).sqrt()  # keeps the gradient finite


class ScaledGlobalAvgPool2d(nn.Module):
    """Each channel's mean, times sqrt(height * width)."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3), keepdim=True) * math.sqrt(math.prod(_pixels(x)))


class Centering2d(nn.Module):
    """Subtracts each channel's mean over the image."""

    def forward(self, x: Tensor) -> Tensor:
        _pixels(x)
        return x - x.mean((2, 3), keepdim=True)
