"""Rewrites a frozen network in the few blocks whose bounds and rounding are accounted for."""

import functools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from lipsense import layers
from lipsense.bounds.lirpa import blocks
from lipsense.errors import InputError
from lipsense.layers.linear import filled
from lipsense.network import pair


def _identity(x: Tensor) -> Tensor:
    """The sparse identity matrix of the channels."""
    return blocks.picking(torch.arange(x.shape[1], device=x.device), x.shape[1])


def _sorting_network(size: int, x: Tensor) -> list[nn.Module]:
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


def _taps(size: int | tuple[int, ...], x: Tensor) -> Tensor:
    """[place, channel, channel, height, width]: kernels that pick each place of a window."""
    height, width = pair(size)
    blocks.check_size((height * width * x.shape[1]) ** 2)
    places = torch.eye(height * width).to(x).view(-1, 1, 1, height, width)
    return places * torch.eye(x.shape[1]).to(x)[..., None, None]


def _is_small_window(size: int | tuple[int, ...], x: Tensor) -> bool:
    """Whether a pool is better as a convolution, which is dense but keeps CROWN's patches."""
    return x.ndim == 4 and math.prod(pair(size)) * x.shape[1] <= 2048


def _max_pool_by_convolutions(pool: nn.MaxPool2d, x: Tensor) -> list[nn.Module]:
    """Each round halves the places that could hold a window's maximum."""
    rounds: list[nn.Module] = []
    taps, move = _taps(pool.kernel_size, x), (pool.stride, pool.padding)
    while not rounds or len(taps) > 1:
        half = (len(taps) + 1) // 2
        a, b = taps[:half].flatten(0, 1), taps[-half:].flatten(0, 1)
        rounds.append(blocks.larger(*(blocks.convolution(w, None, *move) for w in (a - b, b))))
        taps, move = torch.eye(half * x.shape[1]).to(x).view(half, x.shape[1], -1, 1, 1), (1, 0)
    return rounds


def _max_pool(pool: nn.MaxPool2d, x: Tensor, rectified: bool) -> list[nn.Module]:
    size, stride, padding, dilation = (
        pair(v) for v in (pool.kernel_size, pool.stride, pool.padding, pool.dilation)
    )
    shape = pool(x).shape[1:]
    plain = shape == functional.max_pool2d(x, size, stride, padding).shape[1:]
    zeros_can_pad = rectified or not any(padding)
    if plain and dilation == (1, 1) and zeros_can_pad and _is_small_window(size, x):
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


def _convolution(conv: nn.Conv2d, x: Tensor) -> list[nn.Module]:
    """Groups and dilation become zeros in the kernel, and unusual padding a block of its own."""
    span = [(k - 1) * d + 1 for k, d in zip(conv.kernel_size, conv.dilation, strict=True)]
    weight = conv.weight.double()
    if conv.groups > 1 or conv.dilation != (1, 1):
        blocks.check_size(conv.out_channels * conv.in_channels * math.prod(span))
        parts, weight = weight.chunk(conv.groups), x.new_zeros(len(weight), x.shape[1], *span)
        used = weight[..., :: conv.dilation[0], :: conv.dilation[1]]
        for group, (rows, part) in enumerate(zip(used.chunk(conv.groups), parts, strict=True)):
            rows.chunk(conv.groups, 1)[group].copy_(part)
    bias = None if conv.bias is None else conv.bias.double()
    left, right, top, bottom = ends = conv._reversed_padding_repeated_twice
    mode = "constant" if conv.padding_mode == "zeros" or not any(ends) else conv.padding_mode
    if mode == "constant" and (left, top) == (right, bottom):
        return [blocks.convolution(weight, bias, conv.stride, (top, left))]
    pad = functools.partial(functional.pad, pad=ends, mode=mode)
    return [blocks.rearrangement(pad, x), blocks.convolution(weight, bias, conv.stride)]


def _two_relus(
    x: Tensor, slopes: tuple[float, float], knees: tuple[float, float], second: float, shift: float
) -> list[nn.Module]:
    """relu(slopes[0] x - knees[0]) + second * relu(slopes[1] x - knees[1]) + shift."""
    identity, ones = _identity(x), x.new_ones(x.shape[1])
    split = blocks.channel_map(
        torch.cat([s * identity for s in slopes]), torch.cat([-k * ones for k in knees]), x
    )
    join = blocks.channel_map(torch.cat([identity, second * identity], 1), shift * ones, split(x))
    return [split, nn.ReLU(), join]


def _rewrite(layer: nn.Module, x: Tensor, rectified: bool) -> list[nn.Module]:
    """The layer's blocks. `rectified` says that x is never negative."""
    match layer:
        case nn.ReLU():
            return [nn.ReLU()]
        case nn.Flatten() | nn.Unflatten():
            shape = layer(x).shape[1:]
            return [] if shape == x.shape[1:] else [blocks.Reshape(x, shape)]
        case nn.Linear():
            weight, bias = (
                layer.weight.double(),
                None if layer.bias is None else layer.bias.double(),
            )
            if x.ndim == 2:
                return [blocks.dense(weight, bias)]
            return [blocks.along(weight, bias, x, slice(x.ndim - 1, x.ndim), [len(weight)])]
        case nn.Conv2d():
            return _convolution(layer, x)
        case layers.Affine():
            scale, shift = (v.double().expand(x.shape[1]) for v in (layer.scale, layer.shift))
            return [blocks.channel_map(_identity(x) * scale, shift, x)]
        case layers.Residual():
            return [layers.Residual(_lower(layer.branch, x), _lower(layer.shortcut, x))]
        case nn.AvgPool2d(ceil_mode=False, divisor_override=None) if _is_small_window(
            layer.kernel_size, x
        ) and (layer.count_include_pad or layer.padding in (0, (0, 0))):
            mean = _taps(layer.kernel_size, x).mean(0)
            return [blocks.convolution(mean, None, layer.stride, layer.padding)]
        case nn.AvgPool2d() | nn.AdaptiveAvgPool2d():
            return [blocks.linear_map(layer, x, x.ndim - 2)]
        case nn.PixelUnshuffle() if _is_small_window(layer.downscale_factor, x):
            taps = _taps(layer.downscale_factor, x).transpose(0, 1).flatten(0, 1)
            return [blocks.convolution(taps, None, layer.downscale_factor)]
        case nn.PixelUnshuffle():
            return [blocks.rearrangement(layer, x)]
        case nn.MaxPool2d() if x.ndim == 4:
            return [blocks.Increasing(layer, _max_pool(layer, x, rectified), x)]
        case nn.LeakyReLU():
            return _two_relus(x, (1, -1), (0, 0), -layer.negative_slope, 0)
        case nn.Hardtanh():
            clip = _two_relus(x, (1, 1), (layer.min_val, layer.max_val), -1, layer.min_val)
            return [blocks.Increasing(layer, clip, x)]
        case layers.GroupSort():
            rounds = _sorting_network(layer.size, x)
            return [blocks.Increasing(layer, rounds, x)] if rounds else []
        case nn.Sigmoid():  # the largest |f''| is 1 / (6 sqrt 3), and 8 times that for tanh
            return [blocks.Smooth(torch.sigmoid, x, slope=0.25, curvature=0.0963, monotone=True)]
        case nn.Tanh():
            return [blocks.Smooth(torch.tanh, x, slope=1, curvature=0.77, monotone=True)]
    raise InputError("it has no linear bounds")


def _fold(affine: layers.Affine, linear: nn.Linear | nn.Conv2d) -> None:
    """The folded bias may cancel, so `bias_magnitude` keeps the size of its terms."""
    bias = linear.get_parameter("bias")
    linear.bias_magnitude = (bias * affine.scale).abs() + affine.shift.abs()
    weight = (linear.weight.movedim(0, -1) * affine.scale).movedim(-1, 0)
    filled(linear, weight, bias * affine.scale + affine.shift)


def _lower(network: nn.Sequential, x: Tensor, start: int = 0) -> nn.Sequential:
    result: list[nn.Module] = []
    for index, layer in enumerate(network, start):
        last = result[-1] if result else None
        foldable = isinstance(last, nn.Linear | nn.Conv2d) and not hasattr(last, "bias_magnitude")
        try:
            if isinstance(layer, layers.Affine) and foldable:
                _fold(layer, last)  # type: ignore[arg-type]
            else:
                found = _rewrite(layer, x, isinstance(last, nn.ReLU))
                result, x = result + found, nn.Sequential(*found)(x)
        except InputError as error:
            raise InputError(f"layer {index} ({type(layer).__name__}): {error}") from None
    return nn.Sequential(*result)


def _starts_linearly(path: nn.Sequential) -> bool:
    if len(path) and isinstance(path[0], layers.Residual):
        return _starts_linearly(path[0].branch) and _starts_linearly(path[0].shortcut)
    return len(path) > 0 and isinstance(path[0], nn.Linear | nn.Conv2d | blocks.Sparse)


@torch.no_grad()
def lower(network: nn.Sequential, example: Tensor, start: int = 0) -> nn.Sequential:
    """A float64 network that computes the same function, for inputs shaped like `example`.

    It starts with a linear block, as auto_LiRPA forgets an l2 ball at any other, and ends with a
    dense one, which takes in the specification matrix. Refusals count the layers from `start`.
    """
    x = example[:0].double()
    body = _lower(network, x, start)
    if not _starts_linearly(body):
        body.insert(0, blocks.channel_map(_identity(x), None, x))
    if not isinstance(body[-1], nn.Linear):
        blocks.check_size((outputs := body(x).shape[1]) ** 2)
        body.append(blocks.dense(torch.eye(outputs).to(x), None))
    return body.requires_grad_(False)
