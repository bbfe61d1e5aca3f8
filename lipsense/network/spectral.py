"""Upper bounds on the l2 operator norms of matrices and convolutions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lipsense.specification import ROUNDOFF


def spectral_norm(matrices: Tensor) -> float:
    """At least the largest singular value among [..., m, n], real or complex, in float64."""
    top = matrices.abs().max().item()
    if not 0 < top < math.inf:
        return top
    scaled = matrices / top
    m, n = scaled.shape[-2:]
    gram = scaled @ scaled.mH if m <= n else scaled.mH @ scaled
    # The product and the eigenvalue solver each err by a small multiple of m n roundoffs.
    largest = torch.linalg.eigvalsh(gram).max().item() * (1 + 8 * (m * n + 64) * ROUNDOFF)
    return top * math.sqrt(largest)


def numbered(size: Sequence[int]) -> Tensor:
    """An image [1, 1, height, width] that holds each pixel's number, from 1."""
    return torch.arange(1.0, math.prod(size) + 1, dtype=torch.float64).view(1, 1, *size)


def _padded(layer: nn.Conv2d, numbers: Tensor) -> Tensor:
    """Pixels' numbers as the layer pads them, with 0 where it pads with zeros."""
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    return nn.functional.pad(numbers, layer._reversed_padding_repeated_twice, mode)


def _most_copies(numbers: Tensor) -> int:
    return int(numbers.long().flatten().bincount(minlength=2)[1:].max())


def padding_copies(layer: nn.Conv2d, size: Sequence[int]) -> float:
    """The most times that one pixel appears in the padded image."""
    return _most_copies(_padded(layer, numbered(size)))


def patch_norm(layer: nn.Conv2d, numbers: Tensor) -> float:
    """At least the layer's l2 norm, from the pixels that `numbers` lays out as its input.

    The layer cuts out patches, which copies each pixel, and multiplies each by one matrix.
    """
    padded = _padded(layer, numbers)
    patches = nn.functional.unfold(padded, layer.kernel_size, layer.dilation, 0, layer.stride)
    matrices = layer.weight.double().flatten(1).unflatten(0, (layer.groups, -1))
    return spectral_norm(matrices) * math.sqrt(_most_copies(patches))


def convolution_norm(layer: nn.Conv2d, size: Sequence[int]) -> float:
    """At least the layer's l2 norm on images of this height and width.

    The layer is part of a circular convolution on a large enough grid. Splitting pixels by their
    phase within the stride leaves stride 1, which the Fourier transform makes block diagonal.
    """
    weight = layer.weight.double()
    padded, stride = _padded(layer, numbered(size)).shape[2:], layer.stride
    taps = [torch.arange(k) * d for k, d in zip(weight.shape[2:], layer.dilation, strict=True)]
    wraps_once = layer.padding_mode == "circular" and all(
        n % s == 0 and p - int(t[-1]) <= n
        for n, s, p, t in zip(size, stride, padded, taps, strict=True)
    )
    grid = size if wraps_once else [-(-p // s) * s for p, s in zip(padded, stride, strict=True)]
    copies = 1.0 if wraps_once else padding_copies(layer, size)

    def waves(axis: int) -> Tensor:
        """[frequency, phase, tap]: what each tap adds to each phase's spectrum."""
        count, tap = grid[axis] // stride[axis], taps[axis]
        turns = (torch.arange(count)[:, None] * (tap // stride[axis]) % count).double() / count
        phases = torch.arange(stride[axis])[:, None] == tap % stride[axis]
        return ((2j * math.pi * turns).exp()[:, None] * phases).to(weight.device)

    kernels = weight.unflatten(0, (layer.groups, -1)).to(torch.complex128)
    down, across = waves(0), waves(1)
    largest = max(  # opposite frequencies are conjugate, and share their norms
        spectral_norm(torch.einsum("goiyx,py,fqx->fgoipq", kernels, row, across).flatten(3))
        for row in down[: len(down) // 2 + 1]
    )
    spare = weight.abs().sum().item() * (weight[0, 0].numel() + 16) * ROUNDOFF
    norm = (largest + spare) * math.sqrt(copies)
    return norm if copies == 1 else min(norm, patch_norm(layer, numbered(size)))
