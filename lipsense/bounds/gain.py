"""Proven upper bounds on how far each layer can stretch a change, and on how it rounds."""

import hashlib
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lipsense import layers
from lipsense.bounds.spectral import convolution_norm, padding_copies, spectral_norm
from lipsense.errors import InputError
from lipsense.network import LOSSLESS, pair, run_layer, settings_of
from lipsense.specification import ROUNDOFF

_SPARE = 1 + 2.0**-30  # covers the float64 sums that compute a constant
_KNOWN: dict[bytes, "Gain"] = {}
_MOST_KNOWN = 4096


@dataclass(frozen=True)
class Gain:
    """Lipschitz constants between norms, for a layer with `outputs` values a sample.

    Each computed output is at most linf * max|x| + offset in size, and is within `rounding`
    times that of the exact one.
    """

    linf: float
    l2: float
    l2_to_linf: float
    outputs: int
    offset: float = 0.0
    rounding: float = 0.0

    def stretch(self, linf: Tensor, l2: Tensor) -> tuple[Tensor, Tensor]:
        """Both norms of the output's change, from both norms of the input's."""
        linf = torch.minimum(linf * self.linf, l2 * self.l2_to_linf) * _SPARE
        whole = linf * (math.sqrt(self.outputs) * _SPARE)
        return linf, torch.minimum(l2 * self.l2 * _SPARE, whole)


def _largest(tensor: Tensor | None) -> float:
    return 0.0 if tensor is None else torch.stack(tensor.aminmax()).abs().max().item()


def _remembered(layer: nn.Linear | nn.Conv2d, x: Tensor, outputs: int) -> Gain:
    """Eigenvalues cost more than a forward pass. The key is the weights' content, and never their
    identity, so no way of changing them can leave a stale constant."""
    forms = [(name, tensor.shape, tensor.dtype) for name, tensor in layer.named_parameters()]
    content = hashlib.sha256(repr((settings_of(layer), forms, x.shape, outputs)).encode())
    for tensor in layer.parameters():
        content.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    if (found := _KNOWN.get(key := content.digest())) is None:
        if len(_KNOWN) >= _MOST_KNOWN:
            _KNOWN.clear()
        found = _KNOWN[key] = _linear(layer, x, outputs)
    return found


def _linear(layer: nn.Linear | nn.Conv2d, x: Tensor, outputs: int) -> Gain:
    weight = layer.weight.double()
    rows = weight.flatten(1)
    if isinstance(layer, nn.Conv2d):
        l2, copies = convolution_norm(layer, x.shape[-2:]), padding_copies(layer, x.shape[-2:])
    else:
        l2, copies = spectral_norm(weight), 1.0
    top = max(_largest(rows), 1e-300)
    row_l2 = top * _largest((rows / top).norm(dim=1)) * math.sqrt(copies)
    return Gain(
        _largest(rows.abs().sum(1)),
        l2,
        min(l2, row_l2),
        outputs,
        _largest(layer.bias),
        (rows.shape[1] + 2) * ROUNDOFF,
    )


def _pool(layer: nn.Module, x: Tensor, outputs: int) -> Gain:
    if isinstance(layer, nn.MaxPool2d):  # one pixel may be the maximum of every window it is in
        size, stride, gap = (pair(v) for v in (layer.kernel_size, layer.stride, layer.dilation))
        windows = (
            min(k, -(-((k - 1) * d + 1) // s)) for k, s, d in zip(size, stride, gap, strict=True)
        )
        return Gain(1, math.sqrt(math.prod(windows)), 1, outputs)
    # Averages have no negative weight, so ones give the row sums and, backwards, the column sums.
    with torch.inference_mode(False), torch.enable_grad():
        ones = torch.ones(x.shape, dtype=torch.float64, device=x.device, requires_grad=True)
        row_sums = layer(ones)
        column_sums = torch.autograd.grad(row_sums.sum(), ones)[0]
    l2 = math.sqrt(_largest(row_sums) * _largest(column_sums))
    return Gain(_largest(row_sums), l2, l2, outputs, 0, (x.numel() + 2) * ROUNDOFF)


def _uniform(slope: float, outputs: int, offset: float = 0.0, rounding: float = 0.0) -> Gain:
    return Gain(slope, slope, slope, outputs, offset, rounding)


@torch.no_grad()
def gains_along(network: nn.Sequential, example: Tensor) -> list[Gain]:
    gains, x = [], example[:1]
    for layer in network:
        y = run_layer(layer, x)
        gains.append(gain_of(layer, x, y.numel()))
        x = y
    return gains


def leading_scaling(network: nn.Sequential, units: Tensor) -> tuple[int, float]:
    """How many first layers only scale and reshape, and the most that one unit becomes in them."""
    count, units = 0, units[None]
    for layer in network:
        if isinstance(layer, layers.Affine):
            units = (units.movedim(1, -1) * layer.scale.double().abs()).movedim(-1, 1)
        elif isinstance(layer, nn.Flatten):
            units = layer(units)
        else:
            break
        count, units = count + 1, units * _SPARE + 1e-300
    return count, _largest(units) * _SPARE


def _path(network: nn.Sequential, x: Tensor) -> tuple[float, ...]:
    """The constants, offset and rounding of layers in a row. Relative errors add up."""
    linf, offset, rounding, growth = 1.0, 0.0, 0.0, 1.0
    unit = torch.ones((), dtype=torch.float64)
    change = unit, unit
    for gain in gains_along(network, x):
        linf, offset = linf * gain.linf * _SPARE, (offset * gain.linf + gain.offset) * _SPARE
        change, rounding = gain.stretch(*change), rounding + gain.rounding
        growth *= max(1, gain.linf + gain.offset)
    if not growth < 1e200:  # inside the path, values could overflow or underflows grow large
        raise InputError("the weights inside Residual are too large to bound")
    return linf, change[1].item(), change[0].item(), offset, 2 * math.expm1(rounding)


def _residual(layer: layers.Residual, x: Tensor, outputs: int) -> Gain:
    pairs = zip(_path(layer.branch, x), _path(layer.shortcut, x), strict=True)
    linf, l2, l2_to_linf, offset, rounding = ((a + b) * _SPARE for a, b in pairs)
    return Gain(linf, l2, l2_to_linf, outputs, offset, rounding + 2 * ROUNDOFF)


def gain_of(layer: nn.Module, x: Tensor, outputs: int) -> Gain:
    """The gain of a frozen layer on inputs shaped like x."""
    match layer:
        case layers.LinfDistance():
            if layer.weight.dtype.itemsize < 4:
                raise InputError(f"{type(layer).__name__} in {layer.weight.dtype} is too coarse")
            terms = len(layer.coefficients) if isinstance(layer, layers.SortNetLayer) else 0
            offset = _largest(layer.weight) + _largest(layer.bias)
            rounding = (terms + 2) * torch.finfo(layer.weight.dtype).eps
            return Gain(1, math.sqrt(outputs), 1, outputs, offset, rounding)
        case nn.Linear() | nn.Conv2d():
            return _remembered(layer, x, outputs)
        case nn.MaxPool2d() | nn.AvgPool2d() | nn.AdaptiveAvgPool2d():
            return _pool(layer, x, outputs)
        case layers.Summaries():  # a pixel is in one square and four blocks of each pool
            return Gain(1, math.sqrt(15) * _SPARE, 1, outputs, 0, (layer.size**2 + 8) * ROUNDOFF)
        case layers.Residual():
            return _residual(layer, x, outputs)
        case layers.Affine():
            return _uniform(_largest(layer.scale), outputs, _largest(layer.shift), 2 * ROUNDOFF)
        case nn.LeakyReLU():
            return _uniform(max(1, abs(layer.negative_slope)), outputs, 0, ROUNDOFF)
        case nn.Hardtanh():
            return _uniform(1, outputs, max(layer.min_val, -layer.max_val, 0))
        case nn.Tanh():
            return _uniform(1, outputs, 1, 8 * ROUNDOFF)
        case nn.Sigmoid():
            return _uniform(0.25, outputs, 1, 8 * ROUNDOFF)
    if type(layer) in LOSSLESS:
        return _uniform(1, outputs)
    raise InputError(f"the layer {type(layer).__name__} has no proven Lipschitz constant")
