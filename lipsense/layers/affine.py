"""A fixed scale and shift."""

import torch
from torch import Tensor, nn

from lipsense.errors import InputError


class Affine(nn.Module):
    """y = x * scale + shift. Each is one number, or one for each channel (dimension 1) of x."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: float | Tensor = 1.0, shift: float | Tensor = 0.0) -> None:
        super().__init__()
        pair = torch.broadcast_tensors(*(torch.as_tensor(v).detach() * 1.0 for v in (scale, shift)))
        if pair[0].ndim > 1:
            raise InputError("Affine takes numbers, or vectors with one entry a channel")
        self.register_buffer("scale", pair[0].reshape(-1).clone())
        self.register_buffer("shift", pair[1].reshape(-1).clone())

    @classmethod
    def normalise(cls, mean: float | Tensor, std: float | Tensor) -> "Affine":
        """(x - mean) / std, inside the model, so that budgets stay in raw units."""
        return cls(1 / std, -mean / std)

    def forward(self, x: Tensor) -> Tensor:
        shape = -1, *[1] * (x.ndim - 2)
        return x * self.scale.to(x.dtype).view(shape) + self.shift.to(x.dtype).view(shape)
