"""Freezing a module into known layers, and passing values, boxes or gains along them."""

import contextlib
import copy
import inspect
import math
import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lipsense.errors import InputError, UnknownLayerError
from lipsense.layers import LinfDistance, Pad, Regions
from lipsense.network.lipschitz import LipschitzBound
from lipsense.network.precision import OWN, Precision
from lipsense.network.registry import REWRITES, TYPES, Box, full_name, type_of
from lipsense.network.spectral import numbered, patch_norm
from lipsense.network.stacks import steps

CHUNK = 500  # samples in one pass through the network
_DISTANCE_CHUNK = 2048  # the same for distance layers, which select their inputs once a pass
_VALUES = 1 << 23  # input values in one pass
_CONVOLVED = 100_000  # the same on the CPU, where float64 convolutions unfold a whole batch


@contextlib.contextmanager
def located(name: str) -> Iterator[None]:
    """Starts a refusal with "layer NAME: ". Nested names join, as in "layer features.3: "."""
    try:
        yield
    except InputError as error:
        if not name:
            raise
        inner = re.match(r"layer (\S+: .*)", str(error), re.DOTALL)
        rest = f".{inner[1]}" if inner else f": {error}"
        raise type(error)(f"layer {name}{rest}") from None


def refuse_hooks(module: nn.Module) -> None:
    """Torch's older `spectral_norm` and `weight_norm` are hooks that only set a weight."""
    shared = nn.modules.module
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    hooks += [*shared._global_forward_hooks.values(), *shared._global_forward_pre_hooks.values()]
    hooked = any(type(hook) not in (SpectralNorm, WeightNorm) for hook in hooks)
    patched = vars(module).keys() & {"forward", "_conv_forward", "_call_impl"}
    if hooked or patched or type(module).__call__ is not nn.Module.__call__:
        name = type(module).__name__
        raise InputError(f"cannot bound {name}: a hook or __call__ may change what it computes")


def copy_of(module: nn.Module) -> nn.Module:
    """A deep copy in eval mode, even of a module that keeps a computed tensor."""

    class Detaching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
            if func is Tensor.__deepcopy__ and not args[0].is_leaf:
                return args[0].detach().clone()
            return func(*args, **kwargs or {})

    name, parts = type(module).__name__, module.modules()
    libraries = {id(v): v for part in parts for v in vars(part).values() if inspect.ismodule(v)}
    try:
        with Detaching():
            module = copy.deepcopy(module, libraries)
    except (NotImplementedError, TypeError) as error:
        raise InputError(f"cannot copy {name}: {error}") from None
    module.eval()
    if stuck := [place or name for place, part in module.named_modules() if part.training]:
        raise InputError(f"cannot bound {name}: eval() leaves {stuck[0]} in train mode")
    return module


def _inherits(module: nn.Sequential, *methods: str) -> bool:
    return all(getattr(type(module), name) is getattr(nn.Sequential, name) for name in methods)


def _known_layers(module: nn.Module) -> list[nn.Module]:
    refuse_hooks(module)
    kind = parametrize.type_before_parametrizations(module)
    if isinstance(module, nn.Sequential) and _inherits(module, "forward", "__iter__"):
        module = module if _inherits(module, "train", "eval") else copy_of(module)
        return [layer for name in module._modules for layer in freeze_child(module, name)]
    if kind is nn.DataParallel:
        return list(freeze_child(module, "module"))
    if computed := bool(module._forward_pre_hooks) or parametrize.is_parametrized(module):
        module = copy_of(module)  # in train mode, computing a weight may update it
        for hook in module._forward_pre_hooks.values():
            hook(module, ())
    if rewrite := REWRITES.get(full_name(kind)):
        return [layer for part in rewrite(module) for layer in _known_layers(part)]
    if kind not in TYPES or (computed and kind not in (nn.Linear, nn.Conv2d)):
        raise UnknownLayerError(
            f"cannot bound the layer {kind.__name__}; docs/guarantee.md lists the known ones, and "
            "lipsense.convert takes a module that combines them"
        )
    return [TYPES[kind].freeze(module)]


def freeze(module: nn.Module) -> nn.Sequential:
    """The function that `module` computes in eval mode, as plain layers that share its weights."""
    device = next((tensor.device.type for tensor in module.parameters()), "cpu")
    with torch.no_grad(), torch.autocast(device, enabled=False):
        found = _known_layers(module)
    if len(found) > 1 and any(isinstance(layer, Regions) for layer in found):
        raise InputError("Regions must be the whole network; put other layers in its networks")
    return nn.Sequential(*found)


def freeze_child(module: nn.Module, name: str) -> nn.Sequential:
    with located(name):
        return freeze(module.get_submodule(name))


def chunk_size(network: nn.Module, x: Tensor) -> int:
    """How many samples like those of x pass through the network at once."""
    convolves = x.is_cpu and any(isinstance(layer, nn.Conv2d) for layer in network.modules())
    values = _CONVOLVED if convolves else _VALUES
    selects = any(isinstance(layer, LinfDistance) for layer in network.modules())
    most = _DISTANCE_CHUNK if selects else CHUNK
    return max(1, min(most, values // max(1, math.prod(x.shape[1:]))))


def run(network: nn.Sequential, x: Tensor) -> Tensor:
    """The network as it is certified: distances in their weights' dtype, other sums in float64."""
    for index, kind, layer in steps(network):
        try:
            y = kind.run(layer, x)
            if y.shape[0] != x.shape[0]:
                raise ValueError("it would mix the samples of a batch")
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            name, shape = type(network[index]).__name__, list(x.shape)
            raise InputError(f"layer {index} ({name}) cannot take {shape}: {error}") from error
        x = y
    return x


def run_surrogate(network: nn.Sequential, x: Tensor, p: float) -> Tensor:
    """Nearly `run`, but quicker, and with gradients that suit an attack."""
    for layer in network:
        x = type_of(layer).surrogate(layer, x, p)
    return x


def run_exported(network: nn.Sequential, x: Tensor) -> Tensor:
    """`run`, without our kernels."""
    for layer in network:
        x = type_of(layer).export(layer, x)
    return x


def propagate(
    network: nn.Sequential, lower: Tensor, upper: Tensor, precision: Precision = OWN
) -> Box:
    """A box around the network's output in this precision, for every lower <= x <= upper."""
    for _, kind, layer in steps(network):
        lower, upper = kind.enclose(layer, lower, upper, precision)
    return lower, upper


@torch.no_grad()
def gains_along(network: nn.Sequential, example: Tensor) -> list[LipschitzBound]:
    """Each layer's gain. Padding before a convolution is counted in the convolution's."""
    gains: list[LipschitzBound] = []
    x, numbers = example[:1], None
    for layer in network:
        y = type_of(layer).run(layer, x)
        gain = type_of(layer).gain(layer, x, y.numel())
        if numbers is not None and type(layer) is nn.Conv2d:
            copies, gains[-1] = gains[-1].l2, replace(gains[-1], l2=1.0)
            l2 = min(gain.l2 * copies, patch_norm(layer, numbers))
            gain = replace(gain, l2=l2, l2_to_linf=min(l2, gain.l2_to_linf * copies))
        copying = type(layer) is Pad and layer.mode != "constant" and len(layer.padding) <= 4
        numbers = layer(numbered(x.shape[2:])) if copying and x.ndim == 4 else None
        gains.append(gain)
        x = y
    return gains
