"""A fixed first layer for photographs."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lipsense.errors import InputError


class Summaries(nn.Module):
    """The mean, maximum and minimum of each channel over each square of `size` pixels a side, and
    over each 2 x 2 block of those squares. From [batch, channels, height, width] to [batch, n].

    It is monotone, and 1-Lipschitz in l-infinity. Extremes keep the contrast that a mean loses.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        if not 1 <= size <= 4096:
            raise InputError(f"Summaries needs a size from 1 to 4096, got {size}")
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4:
            raise InputError(f"Summaries needs images, got {list(x.shape)}")
        parts, x = [], x.contiguous(memory_format=torch.channels_last)
        for pool, sign in (F.avg_pool2d, 1), (F.max_pool2d, 1), (F.max_pool2d, -1):
            squares = pool(sign * x, self.size, ceil_mode=True)
            parts += [sign * each.flatten(1) for each in (squares, pool(squares, 2, 1))]
        return torch.cat(parts, 1)

    def extra_repr(self) -> str:
        return str(self.size)
