"""A fixed scale and shift."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lipsense.errors import InputError

Values = float | Sequence[float] | Tensor


def _floating(values: Values) -> Tensor:
    tensor = torch.as_tensor(values).detach()
    return tensor if tensor.is_floating_point() else tensor * 1.0


class Affine(nn.Module):
    """y = x * scale + shift. Each is one number, or one for each channel (dimension 1) of x.

    If the shift stands for a sum, as in batch normalisation, `shift_terms` adds up the magnitudes
    of its terms. It only sizes the rounding allowance.
    """

    scale: Tensor
    shift: Tensor
    shift_terms: Tensor | None

    def __init__(
        self, scale: Values = 1.0, shift: Values = 0.0, shift_terms: Tensor | None = None
    ) -> None:
        super().__init__()
        pair = torch.broadcast_tensors(*(_floating(v) for v in (scale, shift)))
        if pair[0].ndim > 1:
            raise InputError("Affine takes numbers, or vectors with one entry a channel")
        device = pair[0].device if pair[1].is_cpu else pair[1].device  # a number is on the CPU
        for name, values in zip(("scale", "shift"), pair, strict=True):
            self.register_buffer(
                name, values.new_empty(values.numel(), device=device).copy_(values)
            )
        self.register_buffer("shift_terms", shift_terms)

    @classmethod
    def normalise(cls, mean: Values, std: Values) -> "Affine":
        """(x - mean) / std, inside the model, so that budgets stay in raw units."""
        centre, spread = torch.as_tensor(mean), torch.as_tensor(std)
        return cls(1 / spread, -centre / spread)

    def forward(self, x: Tensor) -> Tensor:
        if len(self.scale) not in (1, x.shape[1]):  # broadcasting would copy channels, and stretch
            raise InputError(f"Affine has {len(self.scale)} channels, and its input {x.shape[1]}")
        shape = -1, *[1] * (x.ndim - 2)
        return (x * self.scale.to(x.dtype).view(shape)).add_(self.shift.to(x.dtype).view(shape))
