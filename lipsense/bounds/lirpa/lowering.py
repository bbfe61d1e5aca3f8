"""Rewrites a frozen network in the few operations whose auto_LiRPA bounds the tests check."""

from typing import Any

import torch
from torch import Tensor, nn

from lipsense import layers
from lipsense.errors import InputError
from lipsense.layers.linear import filled
from lipsense.network import pair, run_layer, settings_of


def _channel_map(matrix: Tensor, bias: Tensor | None, x: Tensor) -> nn.Module:
    """A linear map of the channels of x."""
    outputs, inputs = matrix.shape
    if x.ndim == 2:
        return filled(nn.Linear(inputs, outputs, device="meta"), matrix, bias)
    return filled(nn.Conv2d(inputs, outputs, 1, device="meta"), matrix[..., None, None], bias)


class _Comparators(nn.Module):
    """x + D^T relu(-D x) orders pairs of channels. auto_LiRPA bounds neither sorts nor slices."""

    def __init__(self, firsts: list[int], x: Tensor) -> None:
        super().__init__()
        identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
        difference = identity[firsts] - identity[[first + 1 for first in firsts]]
        zeros = difference.new_zeros  # auto_LiRPA handles layers with a bias best
        self.excess = _channel_map(-difference, zeros(len(firsts)), x)
        self.swap = _channel_map(difference.T, zeros(x.shape[1]), x)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.swap(self.excess(x).relu())


def _sorting_network(size: int, x: Tensor) -> list[nn.Module]:
    """Odd-even transposition sort: `size` rounds of adjacent comparisons."""
    rounds = [
        [c for c in range(x.shape[1]) if c % size % 2 == step % 2 and c % size + 1 < size]
        for step in range(size)
    ]
    return [_Comparators(firsts, x) for firsts in rounds if firsts]


class _Larger(nn.Module):
    """b + relu(a - b), for two linear maps a and b of each window."""

    def __init__(self, a: Tensor, b: Tensor, stride: Any = 1, padding: Any = 0) -> None:
        super().__init__()
        self.excess, self.base = (_windows(taps, stride, padding) for taps in (a - b, b))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.excess(x).relu()


def _windows(weight: Tensor, stride: Any, padding: Any) -> nn.Module:
    outputs, inputs, *size = weight.shape
    layer = nn.Conv2d(inputs, outputs, tuple(size), stride, padding, device="meta")  # type: ignore[arg-type]
    return filled(layer, weight, weight.new_zeros(outputs))


def _taps(size: Any, x: Tensor) -> Tensor:
    """[place, channel, channel, height, width]: kernels that pick each place of a window."""
    size = pair(size)
    places = torch.eye(size[0] * size[1]).to(x).view(-1, 1, 1, *size)
    return places * torch.eye(x.shape[1]).to(x)[..., None, None]


def _tournament(pool: nn.MaxPool2d, x: Tensor) -> list[nn.Module]:
    """Each round halves the places that could hold a window's maximum."""
    rounds: list[nn.Module] = []
    taps, move = _taps(pool.kernel_size, x), (pool.stride, pool.padding)
    while not rounds or len(taps) > 1:
        half = (len(taps) + 1) // 2
        rounds.append(_Larger(taps[:half].flatten(0, 1), taps[-half:].flatten(0, 1), *move))
        taps, move = torch.eye(half * x.shape[1]).to(x).view(half, x.shape[1], -1, 1, 1), (1, 0)
    return rounds


def _two_relus(
    x: Tensor, slopes: tuple[float, float], knees: tuple[float, float], second: float, shift: float
) -> list[nn.Module]:
    """relu(slopes[0] x - knees[0]) + second * relu(slopes[1] x - knees[1]) + shift."""
    identity, ones = torch.eye(x.shape[1]).to(x), x.new_ones(x.shape[1])
    split = torch.cat([s * identity for s in slopes]), torch.cat([-k * ones for k in knees])
    join = torch.cat([identity, second * identity], 1), shift * ones
    return [_channel_map(*split, x), nn.ReLU(), _channel_map(*join, x)]


def _is_plain(conv: nn.Conv2d) -> bool:
    settings = conv.dilation, conv.groups, conv.padding_mode, isinstance(conv.padding, str)
    return settings == ((1, 1), 1, "zeros", False)


def _rewrite(layer: nn.Module, x: Tensor, rectified: bool) -> list[nn.Module]:
    """`rectified` says that x is never negative, so that zeros can pad a maximum."""
    match layer:
        case nn.ReLU():
            return [layer]
        case nn.Flatten(start_dim=1, end_dim=-1):
            return [] if x.ndim == 2 else [layer]
        case nn.Linear() | nn.Conv2d() if x.ndim == 2 or isinstance(layer, nn.Conv2d):
            if isinstance(layer, nn.Conv2d) and not _is_plain(layer):
                raise InputError(
                    "auto_LiRPA needs each Conv2d to have numeric zero padding, "
                    "and no dilation or groups"
                )
            bias = x.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
            copy = type(layer)(**settings_of(layer), device="meta")  # type: ignore[arg-type]
            return [filled(copy, layer.weight.double(), bias.double())]
        case layers.Affine() if x.ndim in (2, 4):
            scale, shift = (v.double().expand(x.shape[1]) for v in (layer.scale, layer.shift))
            return [_channel_map(scale.diag(), shift, x)]
        case layers.Residual():
            return [layers.Residual(lower(layer.branch, x), lower(layer.shortcut, x))]
        case nn.AdaptiveAvgPool2d(output_size=1 | (1, 1)) if x.ndim == 4:
            _, channels, height, width = x.shape
            mean = torch.eye(channels).to(x)[..., None, None] / (height * width)
            whole = nn.Conv2d(channels, channels, (height, width), device="meta")
            return [filled(whole, mean.expand(-1, -1, height, width), x.new_zeros(channels))]
        case nn.AvgPool2d(ceil_mode=False, divisor_override=None) if x.ndim == 4 and (
            layer.count_include_pad or layer.padding in (0, (0, 0))
        ):
            return [_windows(_taps(layer.kernel_size, x).mean(0), layer.stride, layer.padding)]
        case nn.MaxPool2d(ceil_mode=False, dilation=1 | (1, 1)) if x.ndim == 4 and (
            rectified or layer.padding in (0, (0, 0))
        ):
            return _tournament(layer, x)
        case nn.LeakyReLU() if x.ndim in (2, 4):
            return _two_relus(x, (1, -1), (0, 0), -layer.negative_slope, 0)
        case nn.Hardtanh() if x.ndim in (2, 4):
            return _two_relus(x, (1, 1), (layer.min_val, layer.max_val), -1, layer.min_val)
        case layers.GroupSort() if x.ndim in (2, 4):
            return _sorting_network(layer.size, x)
    raise InputError(f"auto_LiRPA cannot bound the layer {type(layer).__name__} here")


@torch.no_grad()
def lower(network: nn.Sequential, example: Tensor) -> nn.Sequential:
    """A float64 network that computes the same function, for inputs shaped like `example`."""
    x = example.double()
    result: list[nn.Module] = []
    for layer in network:
        last = result[-1] if result else None
        if isinstance(layer, layers.Affine) and isinstance(last, nn.Linear | nn.Conv2d):
            weight = (last.weight.movedim(0, -1) * layer.scale).movedim(-1, 0)
            filled(last, weight, last.get_parameter("bias") * layer.scale + layer.shift)
        else:
            result += _rewrite(layer, x, isinstance(last, nn.ReLU))
        x = run_layer(layer, x)
    return nn.Sequential(*result).requires_grad_(False)
