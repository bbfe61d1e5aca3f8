"""Frozen networks: flat sequences of known layers, and the arithmetic in which they run."""

import copy
import functools
import math

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lipsense import layers
from lipsense.errors import InputError, UnknownLayerError
from lipsense.layers.linear import filled

# Every layer of a frozen network, with the constructor arguments that a model file stores.
# Types match exactly, because a subclass may compute anything.
SETTINGS: dict[type, tuple[str, ...]] = {
    layers.Affine: (),
    layers.GroupSort: ("size",),
    layers.LinfDistance: ("in_features", "out_features"),
    layers.Regions: ("windows", "summed"),
    layers.Residual: (),
    layers.Smoothed: ("sigma", "votes", "samples", "confidence"),
    layers.SortNetLayer: ("in_features", "out_features", "keep", "k"),
    layers.Summaries: ("size",),
    nn.AdaptiveAvgPool2d: ("output_size",),
    nn.AvgPool2d: (
        "kernel_size",
        "stride",
        "padding",
        "ceil_mode",
        "count_include_pad",
        "divisor_override",
    ),
    nn.Conv2d: (
        "in_channels",
        "out_channels",
        "kernel_size",
        "stride",
        "padding",
        "dilation",
        "groups",
        "padding_mode",
    ),
    nn.Flatten: ("start_dim", "end_dim"),
    nn.Hardtanh: ("min_val", "max_val"),
    nn.LeakyReLU: ("negative_slope",),
    nn.Linear: ("in_features", "out_features"),
    nn.MaxPool2d: ("kernel_size", "stride", "padding", "dilation", "ceil_mode"),
    nn.PixelUnshuffle: ("downscale_factor",),
    nn.ReLU: (),
    nn.Sigmoid: (),
    nn.Tanh: (),
    nn.Unflatten: ("dim", "unflattened_size"),
}
# The constructor arguments that are networks themselves.
NESTED: dict[type, tuple[str, ...]] = {
    layers.Regions: ("networks",),
    layers.Residual: ("branch", "shortcut"),
    layers.Smoothed: ("base",),
}
_CONSTRAINED = {
    layers.AOLConv2d,
    layers.OrthogonalConv2d,
    layers.OrthogonalLinear,
    layers.RowL1Linear,
}
_IDENTITIES = {nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Identity}
_LEAK = 0.1
CHUNK = 500  # samples in one pass through the network
_CONVOLVED = 100_000  # input values in one pass; float64 convolutions unfold a whole batch
# Layers that only move, pick or clip values lose nothing in float32.
LOSSLESS = {layers.GroupSort, nn.Flatten, nn.MaxPool2d, nn.PixelUnshuffle, nn.ReLU, nn.Unflatten}


def settings_of(layer: nn.Module, kind: type | None = None) -> dict[str, object]:
    return {name: getattr(layer, name) for name in SETTINGS[kind or type(layer)]}


def pair(size: int | tuple[int, ...]) -> tuple[int, int]:
    """A pooling layer's setting, for the height and the width."""
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def _batch_norm(layer: nn.BatchNorm1d | nn.BatchNorm2d) -> layers.Affine:
    if layer.running_mean is None or layer.running_var is None:
        raise InputError(f"cannot bound {type(layer).__name__} without running statistics")
    scale = (layer.running_var.double() + layer.eps).rsqrt()
    scale = scale if layer.weight is None else scale * layer.weight
    shift = -layer.running_mean * scale
    return layers.Affine(scale, shift if layer.bias is None else shift + layer.bias)


def refuse_hooks(module: nn.Module) -> None:
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    if hooked or type(module).__call__ is not nn.Module.__call__:
        name = type(module).__name__
        raise InputError(f"cannot bound {name}: a hook or __call__ may change what it computes")


def _check_paths(residual: nn.Module) -> None:
    for layer in residual.modules():
        if isinstance(layer, layers.LinfDistance | layers.Regions | layers.Smoothed):
            raise InputError(f"cannot bound {type(layer).__name__} inside Residual")
        if getattr(layer, "inplace", False):
            raise InputError("cannot bound Residual: an in-place layer may change the other path")


def _primitives(module: nn.Module) -> list[nn.Module]:
    refuse_hooks(module)
    kind = parametrize.type_before_parametrizations(module)
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        return [layer for child in module for layer in _primitives(child)]
    if kind in _IDENTITIES:
        return []
    if isinstance(module, nn.Linear | nn.Conv2d) and kind in SETTINGS:
        if parametrize.is_parametrized(module):  # in train mode, reading a weight may update it
            module = copy.deepcopy(module).eval()
        return [
            filled(kind(**settings_of(module, kind), device="meta"), module.weight, module.bias)
        ]
    if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and kind.__module__.startswith("torch."):
        return [_batch_norm(module)]
    if kind in _CONSTRAINED:
        return [module.plain()]  # type: ignore[operator]
    if kind is layers.MaxMin:
        return [layers.GroupSort(2)]
    if isinstance(module, nn.Hardtanh) and kind is nn.ReLU6:
        return [nn.Hardtanh(module.min_val, module.max_val)]
    if isinstance(module, layers.Regions) and kind in NESTED:
        for layer in module.networks.modules():
            if isinstance(layer, layers.Regions | layers.Smoothed):
                raise InputError(f"cannot bound {type(layer).__name__} inside Regions")
            if getattr(layer, "inplace", False):
                raise InputError("cannot bound an in-place layer inside Regions")
        return [kind(networks=list(map(freeze, module.networks)), **settings_of(module))]
    if kind in NESTED:
        parts = {name: freeze(getattr(module, name)) for name in NESTED[kind]}
        if kind is layers.Residual:
            _check_paths(module)
        return [kind(**parts, **settings_of(module))]
    if type(module) not in SETTINGS or getattr(module, "return_indices", False):
        raise UnknownLayerError(
            f"cannot bound the layer {kind.__name__}; docs/guarantee.md lists the known ones, and "
            "lipsense.convert takes a module that combines them"
        )
    if isinstance(module, layers.LinfDistance):
        module = copy.copy(module)
        module.p = math.inf
    return [kind(**settings_of(module)) if getattr(module, "inplace", False) else module]


def freeze(module: nn.Module) -> nn.Sequential:
    """The function that `module` computes in eval mode, as plain layers that share its weights."""
    device = next((tensor.device.type for tensor in module.parameters()), "cpu")
    with torch.no_grad(), torch.autocast(device, enabled=False):
        found = _primitives(module)
    if len(found) > 1 and any(isinstance(layer, layers.Regions) for layer in found):
        raise InputError("Regions must be the whole network; put other layers in its networks")
    return nn.Sequential(*found)


def run_layer(layer: nn.Module, x: Tensor) -> Tensor:
    """The layer as it is certified: distances in their weights' dtype, other sums in float64."""
    if isinstance(layer, layers.LinfDistance):
        return layer.exact(x)
    if isinstance(layer, layers.Residual):
        return layer.add(functools.partial(run, x=x.double()))
    if isinstance(layer, layers.Regions):
        return layer.join(x, lambda network, part: run(network, part).double())
    if type(layer) in LOSSLESS or isinstance(layer, layers.Smoothed):
        return layer(x)
    if isinstance(layer, nn.Linear | nn.Conv2d):
        bias = None if layer.bias is None else layer.bias.double()
        return apply_linear(layer, x.double(), layer.weight.double(), bias)
    return layer(x.double())


def apply_linear(layer: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A dense or convolutional layer with other weights."""
    if isinstance(layer, nn.Conv2d):
        return layer._conv_forward(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


def chunk_size(network: nn.Module, x: Tensor) -> int:
    """How many samples like those of x pass through the network at once."""
    if x.is_cpu and any(isinstance(layer, nn.Conv2d) for layer in network.modules()):
        return max(1, min(CHUNK, _CONVOLVED // max(1, math.prod(x.shape[1:]))))
    return CHUNK


def run(network: nn.Sequential, x: Tensor) -> Tensor:
    for index, layer in enumerate(network):
        try:
            y = run_layer(layer, x)
            if len(y) != len(x) or (isinstance(layer, nn.Conv2d) and x.ndim != 4):
                raise ValueError("it would mix the samples of a batch")
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            name, shape = type(layer).__name__, list(x.shape)
            raise InputError(f"layer {index} ({name}) cannot take {shape}: {error}") from error
        x = y
    return x


def run_surrogate(network: nn.Sequential, x: Tensor, p: float) -> Tensor:
    """Nearly `run`, but quicker, and with gradients that suit an attack."""
    for layer in network:
        if isinstance(layer, layers.LinfDistance):
            x = layer.surrogate(x, p)
        elif isinstance(layer, layers.Smoothed):
            x = layer.surrogate(x)
        elif isinstance(layer, layers.Residual):
            x = layer.add(functools.partial(run_surrogate, x=x, p=p))
        elif isinstance(layer, layers.Regions):
            x = layer.join(x, functools.partial(run_surrogate, p=p))
        elif isinstance(layer, nn.Linear | nn.Conv2d):
            x = layer(x.to(layer.weight.dtype))
        elif isinstance(layer, nn.Hardtanh):  # a clipped value may still be within reach of its end
            x = layer(x) + _LEAK * (x - x.detach())
        else:
            x = layer(x)
    return x
