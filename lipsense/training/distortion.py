"""Random changes of colour and erased patches, which keep a long run from learning by heart."""

import torch
from torch import Tensor

_BRIGHTNESS, _CONTRAST, _SATURATION = 0.12, 0.3, 0.3
_ERASED = 0.3  # of each side


def distort(x: Tensor, strength: float) -> Tensor:
    """Changes each image's brightness, contrast and saturation, and erases one patch of it.

    x is [batch, channels, height, width], in [0, 1]. Every change grows with `strength`.
    """
    draws = torch.rand(5, len(x), 1, 1, 1, dtype=x.dtype, device=x.device)
    brightness, contrast, saturation = strength * (2 * draws[:3] - 1)
    grey = x.mean(1, keepdim=True)
    level = grey.mean((2, 3), keepdim=True)
    grey_gain = 1 + _CONTRAST * contrast
    colour_gain = grey_gain * (1 + _SATURATION * saturation)
    new_grey = (grey - level) * grey_gain + level + _BRIGHTNESS * brightness
    rows, columns = (
        (torch.linspace(0, 1, size, device=x.device) - centre).abs() < strength * _ERASED / 2
        for size, centre in zip(x.shape[2:], draws[3:], strict=True)
    )
    erased = rows.mT.to(x.dtype) * columns.to(x.dtype)
    offset = (new_grey - grey * colour_gain).lerp_(level.mean(), erased)
    return offset.addcmul(x, colour_gain * (1 - erased))
