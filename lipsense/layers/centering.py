"""Batch normalisation without the scaling."""

import torch
from torch import Tensor, nn

from lipsense import distributed


class BatchCentering(nn.Module):
    """Subtracts each channel's mean: the batch's in train mode, and a running one in eval mode.

    In eval mode it is a fixed shift, so it is 1-Lipschitz in every norm.
    """

    running_mean: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        mean = self.running_mean
        if self.training:
            mean = distributed.mean(x.mean((0, *range(2, x.ndim))))
            self.running_mean.lerp_(mean.detach().to(self.running_mean.dtype), 0.1)
        return x - mean.view(-1, *[1] * (x.ndim - 2))

    def extra_repr(self) -> str:
        return str(len(self.running_mean))
