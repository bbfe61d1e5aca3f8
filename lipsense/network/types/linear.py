"""Dense and convolutional layers."""

import functools
import hashlib
import math
from typing import Any

import torch
from torch import Tensor, nn

from lipsense import layers
from lipsense.errors import InputError
from lipsense.layers.linear import filled
from lipsense.network import blocks
from lipsense.network.lipschitz import LipschitzBound, largest
from lipsense.network.registry import Box, LayerType, Site, function, pair, rewrites, settings_of
from lipsense.network.spectral import convolution_norm, padding_copies, spectral_norm
from lipsense.specification import ROUNDOFF

Weighted = nn.Linear | nn.Conv2d
_GAINS: dict[bytes, LipschitzBound] = {}
_MOST_GAINS = 4096


class _Weighted(LayerType):
    multiplies = True

    def apply(self, layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The layer with other weights."""
        raise NotImplementedError

    def l2_norms(self, layer: Any, x: Tensor) -> tuple[float, float, float]:
        """The l2 norm of the layer, the largest column sum of its weights' magnitudes, and how
        often its padding can repeat one input."""
        raise NotImplementedError

    def freeze(self, layer: Weighted) -> nn.Module:
        plain = self.module(**settings_of(layer, self.module), device="meta")
        return filled(plain, layer.weight, layer.bias)  # type: ignore[arg-type]

    def build(self, arguments: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
        return self.module(**arguments, bias="bias" in tensors)

    def run(self, layer: Weighted, x: Tensor) -> Tensor:
        bias = None if layer.bias is None else layer.bias.double()
        return self.apply(layer, x.double(), layer.weight.double(), bias)

    def surrogate(self, layer: Weighted, x: Tensor, p: float) -> Tensor:
        return layer(x.to(layer.weight.dtype))

    def roundings(self, layer: Weighted, x: Tensor) -> float:
        return math.prod(layer.weight.shape[1:]) + 2

    def terms(self, layer: Weighted, size: Tensor) -> Tensor:
        bias = None if layer.bias is None else layer.bias.double().abs()
        return self.apply(layer, size, layer.weight.double().abs(), bias)

    def interval(self, layer: Weighted, lower: Tensor, upper: Tensor) -> Box:
        weight = layer.weight.double()
        rounding = 2 * (self.roundings(layer, lower) + 2) * ROUNDOFF  # the model's sums, and these
        centre, reach = (lower.double() + upper).mul_(0.5), (upper.double() - lower).mul_(0.5)
        reach.add_(centre.abs().add_(reach), alpha=rounding)
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.double()
        centre = self.apply(layer, centre, weight, bias)
        reach = self.apply(layer, reach, weight.abs(), rounding * bias.abs() + 1e-300)
        return centre - reach, centre.add_(reach)

    def gain(self, layer: Weighted, x: Tensor, outputs: int) -> LipschitzBound:
        """Eigenvalues cost more than a forward pass, so gains are kept. The key is the weights'
        content, and never their identity, so no way of changing them can leave a stale one."""
        forms = [(name, tensor.shape, tensor.dtype) for name, tensor in layer.named_parameters()]
        content = hashlib.sha256(repr((settings_of(layer), forms, x.shape, outputs)).encode())
        for tensor in layer.parameters():
            content.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        if (found := _GAINS.get(key := content.digest())) is None:
            if len(_GAINS) >= _MOST_GAINS:
                _GAINS.clear()
            found = _GAINS[key] = self._measure(layer, x, outputs)
        return found

    def _measure(self, layer: Weighted, x: Tensor, outputs: int) -> LipschitzBound:
        rows, (l2, column_sum, copies) = layer.weight.double().flatten(1), self.l2_norms(layer, x)
        top, row_sum = max(largest(rows), 1e-300), largest(rows.abs().sum(1))
        row_l2 = top * largest((rows / top).norm(dim=1)) * math.sqrt(copies)
        positive = LipschitzBound(
            row_sum, math.sqrt(row_sum) * math.sqrt(column_sum * copies), row_l2, outputs
        )
        return LipschitzBound(row_sum, l2, min(l2, row_l2), outputs, largest(layer.bias), positive)


class Linear(_Weighted):
    module, settings = nn.Linear, ("in_features", "out_features")

    def apply(self, layer: nn.Linear, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(x, weight, bias)

    def l2_norms(self, layer: nn.Linear, x: Tensor) -> tuple[float, float, float]:
        weight = layer.weight.double()
        return spectral_norm(weight), largest(weight.abs().sum(0)), 1.0

    def lirpa(self, layer: nn.Linear, site: Site) -> list[nn.Module]:
        weight, bias = layer.weight.double(), None if layer.bias is None else layer.bias.double()
        if (axes := site.x.ndim) == 2:
            return [blocks.dense(weight, bias)]
        return [blocks.along(weight, bias, site.x, slice(axes - 1, axes), [len(weight)])]


def check_padding(layer: nn.Conv1d | nn.Conv2d) -> None:
    """Torch pads by a hidden copy of `padding`, unless it pads with zeros."""
    if layer.padding_mode != "zeros" and not isinstance(layer.padding, str):
        stated = [size for size in layer.padding[::-1] for _ in range(2)]
        if stated != list(layer._reversed_padding_repeated_twice):
            raise InputError("its padding was changed after it was built, which torch ignores")


class Conv2d(_Weighted):
    module, limits = nn.Conv2d, {"padding": 256, "dilation": 4096}
    settings = (
        *("in_channels", "out_channels", "kernel_size", "stride"),
        *("padding", "dilation", "groups", "padding_mode"),
    )

    def freeze(self, layer: Any) -> nn.Module:
        check_padding(layer)
        return super().freeze(layer)

    def apply(self, layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.ndim != 4:
            raise ValueError("it would mix the samples of a batch")
        if x.is_cpu:
            return layer._conv_forward(x, weight, bias)
        with torch.backends.cudnn.flags(
            enabled=False
        ):  # it may pick an FFT, which rounds otherwise
            return layer._conv_forward(x, weight, bias)

    def l2_norms(self, layer: nn.Conv2d, x: Tensor) -> tuple[float, float, float]:
        columns = layer.weight.double().abs().unflatten(0, (layer.groups, -1)).sum((1, 3, 4))
        size = x.shape[-2:]
        return convolution_norm(layer, size), largest(columns), padding_copies(layer, size)

    def lirpa(self, layer: nn.Conv2d, site: Site) -> list[nn.Module]:
        """Groups and dilation become zeros in the kernel, and unusual padding its own block."""
        x = site.x
        span = [(k - 1) * d + 1 for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
        weight = layer.weight.double()
        if layer.groups > 1 or layer.dilation != (1, 1):
            blocks.check_size(layer.out_channels * layer.in_channels * math.prod(span))
            parts, weight = weight.chunk(layer.groups), x.new_zeros(len(weight), x.shape[1], *span)
            used = weight[..., :: layer.dilation[0], :: layer.dilation[1]]
            for group, (rows, part) in enumerate(zip(used.chunk(layer.groups), parts, strict=True)):
                rows.chunk(layer.groups, 1)[group].copy_(part)
        bias = None if layer.bias is None else layer.bias.double()
        left, right, top, bottom = ends = layer._reversed_padding_repeated_twice
        mode = "constant" if layer.padding_mode == "zeros" or not any(ends) else layer.padding_mode
        if mode == "constant" and (left, top) == (right, bottom):
            return [blocks.convolution(weight, bias, layer.stride, (top, left))]
        pad = functools.partial(nn.functional.pad, pad=ends, mode=mode)
        return [blocks.rearrangement(pad, x), blocks.convolution(weight, bias, layer.stride)]


@rewrites(layers.AOLConv2d, layers.OrthogonalConv2d, layers.RowL1Conv2d)
@rewrites(layers.OrthogonalLinear, layers.RowL1Linear)
def _constrained(layer: Any) -> list[nn.Module]:
    return [layer.plain()]


@function("linear")
def dense(weight: Tensor, bias: Tensor | None = None) -> nn.Module:
    if weight.ndim != 2:
        raise InputError(f"a product needs a constant matrix, got the shape {list(weight.shape)}")
    plain = nn.Linear(weight.shape[1], len(weight), device="meta")
    bias = None if bias is None else bias.expand(len(weight)).contiguous()
    return filled(plain, weight.contiguous(), bias)


@function("matmul", "mm")
def _product(other: Tensor) -> nn.Module:
    return dense(other.T if other.ndim == 2 else other)


@function("conv2d")
def convolution(
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
) -> nn.Module:
    sizes: Any = weight.shape[1] * groups, len(weight), tuple(weight.shape[2:]), pair(stride)
    padding = padding if isinstance(padding, str) else pair(padding)
    plain = nn.Conv2d(*sizes, padding, pair(dilation), groups, False, padding_mode, "meta")  # type: ignore
    return filled(plain, weight, bias)
