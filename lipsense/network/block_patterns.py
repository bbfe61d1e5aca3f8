"""Builds sorts, maxima and kinks from linear blocks and ReLUs, for the layers' LiRPA forms."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from lipsense import layers
from lipsense.errors import InputError
from lipsense.network import blocks
from lipsense.network.registry import pair


def identity(x: Tensor) -> Tensor:
    """The sparse identity matrix of the channels."""
    return blocks.picking(torch.arange(x.shape[1], device=x.device), x.shape[1])


def sorting_network(size: int, x: Tensor) -> list[nn.Module]:
    """Odd-even transposition sort. Each round is x + D^T relu(-D x), for adjacent differences D."""
    rounds: list[nn.Module] = []
    channels = torch.arange(x.shape[1], device=x.device)
    for step in range(size):
        firsts = channels[(channels % size % 2 == step % 2) & (channels % size + 1 < size)]
        if len(firsts):
            first, second = (blocks.picking(firsts + i, len(channels)) for i in (0, 1))
            excess = blocks.channel_map(second - first, None, x)
            swap = blocks.channel_map((first - second).t(), None, excess(x))
            rounds.append(layers.Residual(nn.Sequential(excess, nn.ReLU(), swap)))
    return rounds


def taps(size: int | tuple[int, ...], x: Tensor) -> Tensor:
    """[place, channel, channel, height, width]: kernels that pick each place of a window."""
    height, width = pair(size)
    blocks.check_size((height * width * x.shape[1]) ** 2)
    places = torch.eye(height * width).to(x).view(-1, 1, 1, height, width)
    return places * torch.eye(x.shape[1]).to(x)[..., None, None]


def is_small_window(size: int | tuple[int, ...], x: Tensor) -> bool:
    """Whether a pool is better as a convolution, which is dense but keeps CROWN's patches."""
    return x.ndim == 4 and math.prod(pair(size)) * x.shape[1] <= 2048


def _max_pool_by_convolutions(pool: nn.MaxPool2d, x: Tensor) -> list[nn.Module]:
    """Each round halves the places that could hold a window's maximum."""
    rounds: list[nn.Module] = []
    kernels, move = taps(pool.kernel_size, x), (pool.stride, pool.padding)
    while not rounds or len(kernels) > 1:
        half = (len(kernels) + 1) // 2
        a, b = kernels[:half].flatten(0, 1), kernels[-half:].flatten(0, 1)
        rounds.append(blocks.larger(*(blocks.convolution(w, None, *move) for w in (a - b, b))))
        kernels, move = torch.eye(half * x.shape[1]).to(x).view(half, x.shape[1], -1, 1, 1), (1, 0)
    return rounds


def max_pool(pool: nn.MaxPool2d, x: Tensor, rectified: bool) -> list[nn.Module]:
    size, stride, padding, dilation = (
        pair(v) for v in (pool.kernel_size, pool.stride, pool.padding, pool.dilation)
    )
    shape = pool(x).shape[1:]
    plain = shape == functional.max_pool2d(x, size, stride, padding).shape[1:]
    zeros_can_pad = rectified or not any(padding)
    if plain and dilation == (1, 1) and zeros_can_pad and is_small_window(size, x):
        return _max_pool_by_convolutions(pool, x)
    blocks.check_size(math.prod(size) * math.prod(shape))

    def windows(image: Tensor) -> Tensor:  # ceil mode reaches up to a stride past the padding
        ends = padding[1], padding[1] + stride[1], padding[0], padding[0] + stride[0]
        image = functional.pad(image, ends)
        for axis in 0, 1:
            span = (size[axis] - 1) * dilation[axis] + 1
            image = image.unfold(2 + axis, span, stride[axis])[..., :: dilation[axis]]
        return image[:, :, : shape[1], : shape[2]].flatten(4)

    index = blocks.positions(windows, x).movedim(-1, 0)
    if (index.amax(0) < 0).any():
        raise InputError("one of its windows holds only padding")
    return blocks.maximum(index.where(index >= 0, index.amax(0)), x)


def two_relus(
    x: Tensor,
    slopes: tuple[float, float],
    knees: tuple[float, float],
    second: Tensor | float,
    shift: float,
) -> list[nn.Module]:
    """relu(slopes[0] x - knees[0]) + second * relu(slopes[1] x - knees[1]) + shift."""
    same, ones = identity(x), x.new_ones(x.shape[1])
    split = blocks.channel_map(
        torch.cat([s * same for s in slopes]), torch.cat([-k * ones for k in knees]), x
    )
    join = blocks.channel_map(torch.cat([same, second * same], 1), shift * ones, split(x))
    return [split, nn.ReLU(), join]
