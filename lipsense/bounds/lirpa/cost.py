"""Estimates the time and memory that a lowered network's bounds take, from its shapes alone."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from lipsense import layers
from lipsense.network import blocks

_WORK_A_VALUE = 40  # reading and writing a coefficient takes about as long as this many products


def chunk_values(x: Tensor) -> int:
    """The coefficients of one backward pass. Their copies take about 40 bytes each."""
    return 1 << 22 if x.is_cpu else 1 << 26


@dataclass(frozen=True)
class _Step:
    """One block. Its output has a `side`, and each position sees `field` pixels, `jump` apart."""

    values: int
    products: int
    side: int  # 0 unless the output is an image
    field: int
    jump: int
    neurons: int  # those whose input needs bounds


def _steps(block: nn.Module, x: Tensor, field: int, jump: int, found: list[_Step]) -> Tensor:
    """Appends the steps of `block` to `found`, and returns its output for the empty batch x."""
    if isinstance(block, blocks.Increasing):
        block = block.blocks
    if isinstance(block, nn.Sequential):
        for part in block:
            x = _steps(part, x, field, jump, found)
            field, jump = found[-1].field, found[-1].jump
        return x
    if isinstance(block, layers.Residual):
        _steps(block.shortcut, x, field, jump, found)
        return _steps(block.branch, x, field, jump, found)
    y, products = block(x), 0
    values = size = math.prod(y.shape[1:])
    if isinstance(block, nn.Linear | nn.Conv2d):
        products = size * block.weight[0].numel()
        values += products // len(block.weight)  # a convolution unfolds its input
    if isinstance(block, nn.Conv2d):
        field, jump = field + (block.kernel_size[0] - 1) * jump, jump * block.stride[0]
    if isinstance(block, blocks.Sparse):
        values += len(block.weights)
    neurons = size if isinstance(block, nn.ReLU | blocks.Smooth) else 0
    found.append(_Step(values, products, y.shape[-1] if y.ndim == 4 else 0, field, jump, neurons))
    return y


class Cost:
    """For one sample. A row is one linear function that CROWN carries back to the input."""

    def __init__(self, body: nn.Sequential, example: Tensor, norm: str, patches: bool) -> None:
        side = example.shape[-1] if norm == "linf" else 0  # l2 spreads a patch over the whole input
        steps = [_Step(math.prod(example.shape[1:]), 0, side, 1, 1, 0)]
        _steps(body, example[:0], 1, 1, steps)
        self.values = sum(step.values for step in steps)  # of a row from the output
        self.patch_values = 1  # of a row from any image
        self.hidden_values = 0.0  # of all the rows from hidden neurons
        self.work = 0.0  # products for those, if no neuron is stable
        for index, start in enumerate(steps):
            if not start.neurons or index < 3:  # the first layer's intervals are exact
                continue
            values = products = 0.0
            for step in steps[:index]:
                share = 1.0
                if patches and start.side and step.side:
                    width = max(start.field - step.field, 0) / step.jump + 1
                    share = min(width / step.side, 1) ** 2
                values, products = values + share * step.values, products + share * step.products
            if start.side:
                self.patch_values = max(self.patch_values, math.ceil(values))
            self.hidden_values += 2 * start.neurons * values
            self.work += 2 * start.neurons * (products + _WORK_A_VALUE * values)
        # Each pass also relaxes every activation anew.
        self.work += self.hidden_values / chunk_values(example) * self.values * _WORK_A_VALUE


def fits_patches(body: nn.Sequential, example: Tensor) -> bool:
    """Whether CROWN may hold a row as a small patch of each image, which is much quicker.

    auto_LiRPA's patches confuse height and width, and cannot pass other blocks or general sums.
    """
    x = example[:0]
    for block in body:
        y, parts = block(x), list(block.modules())
        convolutions = [part for part in parts if isinstance(part, nn.Conv2d)]
        if y.ndim == 4 or convolutions:
            pairs = [pair for c in convolutions for pair in (c.kernel_size, c.stride, c.padding)]
            if (
                isinstance(block, layers.Residual)
                or any(isinstance(part, blocks.Sparse | blocks.Reshape) for part in parts)
                or any(len(set(pair)) > 1 for pair in [x.shape[2:], *pairs])
            ):
                return False
        x = y
    return True
