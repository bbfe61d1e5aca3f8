"""The `radius` certifier: margins against the network's Lipschitz constant."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lipsense.bounds.base import Certifier
from lipsense.bounds.gain import Gain, gains_along, leading_scaling
from lipsense.model import as_classifier
from lipsense.network import CHUNK, run
from lipsense.specification import ROUNDOFF, LogitBounds
from lipsense.threat import check_budget

_OVERFLOW = 1e38  # no allowance covers a value that leaves float32's range


def layer_constants(model: nn.Module, x: Tensor, norm: str = "linf") -> list[tuple[str, float]]:
    """Each frozen layer's name and proven Lipschitz constant in `norm`, on inputs shaped like x."""
    check_budget(norm, 0)
    network = as_classifier(model).network
    run(network, x[:1])  # names a layer that does not fit
    pairs = zip(network, gains_along(network, x), strict=True)
    return [(type(layer).__name__, float(getattr(gain, norm))) for layer, gain in pairs]


@dataclass
class _Ball(LogitBounds):
    """Logits whose change is within `change` in both norms, before and after a last dense layer."""

    logits: Tensor
    change: tuple[Tensor, Tensor]
    head: Tensor | None
    error: Tensor  # [batch]: how far rounding can move any logit, at two inputs together

    def __post_init__(self) -> None:
        self.sensors = self.logits.shape[1]
        reach = self.change[0] * (1 if self.head is None else self.head.abs().sum(1).max())
        self.magnitude = self.logits.abs().amax(1) + reach + self.error

    def lower(self, matrix: Tensor) -> Tensor:
        rows = matrix if self.head is None else matrix @ self.head  # the tight pairwise bound
        linf, l2 = (size[:, None] for size in self.change)
        top = rows.abs().amax(1).clamp_min(1e-300)  # squares of tiny rows would underflow
        loss = torch.minimum(linf * rows.abs().sum(1), l2 * top * (rows / top[:, None]).norm(dim=1))
        slack = self.error + self.magnitude * (2 * (self.sensors + rows.shape[1] + 4) * ROUNDOFF)
        return self.logits @ matrix.T - loss - slack[:, None] * matrix.abs().sum(1)


class Radius(Certifier):
    """Carries a change's l-infinity and l2 norms through the layers, so any mix of them works."""

    affine, batch_size = True, 10_000

    def set_up(self, example: Tensor) -> None:
        network, norm = self.network, self.norm
        self.gains, self.root = gains_along(network, example), math.sqrt(example[0].numel())
        last = network[-1] if len(network) else None
        self.head = last.weight.detach().double() if isinstance(last, nn.Linear) else None
        first, factor = (0, 1.0) if self.units is None else leading_scaling(network, self.units)
        unit = example.new_tensor(factor, dtype=torch.float64)
        self.slopes = unit, unit * (self.root * (1 + ROUNDOFF) if norm == "linf" else 1)
        for gain in self.gains[first : None if self.head is None else -1]:
            self.slopes = gain.stretch(*self.slopes)
        self.scaling, self.factor = network[:first], factor
        # Rounding errors are linear in max|x|, in 1, and in the largest value after the scaling.
        # The last keeps one feature in small units from magnifying another's large values.
        sizes, offsets, scaled = torch.eye(3, dtype=torch.float64, device=example.device)
        size, error = (sizes, sizes * self.root), (sizes * 0, sizes * 0)
        self.peak, self.early = sizes, error[0]
        for index, gain in enumerate(self.gains):
            if index == first > 0:
                self.early, size = error[0], (scaled, scaled * self.root)
            self.peak = self.peak.maximum(gain.linf * size[0] + gain.offset * offsets)
            local = gain.rounding * (gain.linf * size[0] + gain.offset * offsets) + 1e-37 * offsets
            error = _grown(gain, error, local)
            size = _grown(gain, size, local + gain.offset * offsets)
        self.error = error[0]

    def prepare(self, x: Tensor, logits: Tensor) -> Tensor:
        raw = scaled = _largest(x)
        if len(self.scaling):
            scaled = torch.cat([_largest(run(self.scaling, part)) for part in x.split(CHUNK)])
        return torch.cat([logits, raw, scaled], 1)

    def bounds(self, prepared: Tensor, eps: Tensor) -> LogitBounds:
        raw = prepared[:, -2] + eps * self.largest_unit
        scaled = prepared[:, -1] + eps * self.factor + 2 * (self.early[0] * raw + self.early[1])
        sizes = torch.stack([raw, torch.ones_like(raw), scaled], 1)
        error = (2 * sizes @ self.error).where(sizes @ self.peak < _OVERFLOW, torch.inf)
        change = eps * self.slopes[0], eps * self.slopes[1]
        return _Ball(prepared[:, :-2], change, self.head, error)


def _largest(x: Tensor) -> Tensor:
    return torch.maximum(-x.flatten(1).amin(1), x.flatten(1).amax(1)).double()[:, None]


def _grown(gain: Gain, norms: tuple[Tensor, Tensor], added: Tensor) -> tuple[Tensor, Tensor]:
    """Both norms of a vector after the layer, when up to `added` then joins each of its entries."""
    linf, l2 = gain.stretch(*norms)
    return linf + added, l2 + added * math.sqrt(gain.outputs)
