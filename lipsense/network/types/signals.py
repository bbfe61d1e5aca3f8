"""1-D convolution and pooling, as their 2-D forms on an image of one row."""

from typing import Any

from torch import Tensor, nn

from lipsense.network.registry import function, rewrites
from lipsense.network.types.linear import check_padding, convolution


def _on_one_row(layer: nn.Module) -> list[nn.Module]:
    return [nn.Unflatten(2, (1, -1)), layer, nn.Flatten(2)]


def _row(size: Any, height: int = 1) -> Any:
    """A 1-D setting as a 2-D one."""
    return size if isinstance(size, str) else (height, size if isinstance(size, int) else size[0])


@function("conv1d")
def convolution_1d(
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
) -> nn.Module:
    settings = _row(stride), _row(padding, 0), _row(dilation), groups, padding_mode
    return nn.Sequential(*_on_one_row(convolution(weight[:, :, None], bias, *settings)))


@rewrites(nn.Conv1d)
def plain_conv1d(layer: nn.Conv1d) -> list[nn.Module]:
    check_padding(layer)
    settings = layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    return [convolution_1d(layer.weight, layer.bias, *settings)]


@rewrites(nn.MaxPool1d)
def _max_pool(layer: nn.MaxPool1d) -> list[nn.Module]:
    sizes = _row(layer.kernel_size), _row(layer.stride), _row(layer.padding, 0)
    return _on_one_row(
        nn.MaxPool2d(*sizes, _row(layer.dilation), layer.return_indices, layer.ceil_mode)
    )


@rewrites(nn.AvgPool1d)
def _avg_pool(layer: nn.AvgPool1d) -> list[nn.Module]:
    sizes = _row(layer.kernel_size), _row(layer.stride), _row(layer.padding, 0)
    return _on_one_row(nn.AvgPool2d(*sizes, layer.ceil_mode, layer.count_include_pad))


@rewrites(nn.AdaptiveAvgPool1d)
def _adaptive_avg_pool(layer: nn.AdaptiveAvgPool1d) -> list[nn.Module]:
    return _on_one_row(nn.AdaptiveAvgPool2d(_row(layer.output_size)))


@rewrites(nn.AdaptiveMaxPool1d)
def _adaptive_max_pool(layer: nn.AdaptiveMaxPool1d) -> list[nn.Module]:
    return _on_one_row(nn.AdaptiveMaxPool2d(_row(layer.output_size), layer.return_indices))


@function("max_pool1d")
def _max_pool_1d(kernel_size: Any, stride: Any = None, *rest: Any, **named: Any) -> nn.Module:
    named |= dict(zip(("padding", "dilation", "ceil_mode"), rest, strict=False))
    return nn.MaxPool1d(kernel_size, stride or None, **named)


@function("avg_pool1d")
def _avg_pool_1d(kernel_size: Any, stride: Any = None, *rest: Any, **named: Any) -> nn.Module:
    return nn.AvgPool1d(kernel_size, stride or kernel_size, *rest, **named)


function("adaptive_avg_pool1d")(nn.AdaptiveAvgPool1d)
function("adaptive_max_pool1d")(nn.AdaptiveMaxPool1d)
