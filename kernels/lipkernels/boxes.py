"""Fused steps for training a ReLU network on interval bounds. No certificate relies on them."""

from collections.abc import Callable

import torch
from torch import Tensor

_FUSED = torch.float32, torch.bfloat16


def rectify_box(
    centre: Tensor, radius: Tensor, normalise: Callable[..., Tensor], *parameters: Tensor
) -> tuple[Tensor, Tensor]:
    """A box [rows, channels] after batch normalisation and a ReLU. Differentiable.

    `normalise(moments, *parameters)` turns the mean and the mean square of the centres,
    [2, channels], into a scale and a shift of the same shape.
    """
    if centre.ndim != 2 or (centre.shape, centre.dtype) != (radius.shape, radius.dtype):
        raise ValueError(
            "a box needs a centre and a radius of one dtype and shape [rows, channels]"
        )
    if centre.is_cpu and radius.is_cpu and centre.dtype in _FUSED and centre.numel():
        from lipkernels.cpu.boxes import Rectify

        return Rectify.apply(centre, radius, normalise, *parameters)
    wide = centre.to(torch.promote_types(centre.dtype, torch.float32))
    scale, shift = normalise(torch.stack([wide.mean(0), wide.square().mean(0)]), *parameters)
    middle, reach = wide * scale + shift, radius * scale.abs()
    low, high = (middle - reach).relu(), (middle + reach).relu()
    return ((high + low) / 2).to(centre.dtype), ((high - low) / 2).to(centre.dtype)


def signed_square(w: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """w |w| and w^2 in `dtype`: the weights for a box's centre and radius. Differentiable."""
    if w.is_cpu and w.dtype == torch.float32 and dtype in _FUSED:
        from lipkernels.cpu.boxes import SignedSquare

        return SignedSquare.apply(w, dtype)
    return (w * w.abs()).to(dtype), w.square().to(dtype)
