"""Piecewise linear activations that torch has no module for."""

import torch
from torch import Tensor, nn


class Abs(nn.Module):
    """y = |x|."""

    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


class ConcatReLU(nn.Module):
    """relu(x) and relu(-x), concatenated along the channels. It is 1-Lipschitz in every norm."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, -x], 1).relu()
