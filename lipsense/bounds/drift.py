"""How far rounding can move a network's logits, from the norms of its values."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lipsense.bounds.scaling import scaling_error
from lipsense.network import CHUNK, run
from lipsense.network.lipschitz import SPARE
from lipsense.network.precision import OWN, Precision
from lipsense.network.registry import type_of

Norms = tuple[Tensor, Tensor]  # l-infinity and l2
_UNDERFLOW = 1e-37  # more than a float32 operation loses; it also covers constants that underflow
_OVERFLOW = 1e38  # no allowance covers a value that leaves float32's range


def _sum(*parts: Norms) -> Norms:
    return sum(part[0] for part in parts), sum(part[1] for part in parts)  # type: ignore[return-value]


@dataclass(frozen=True)
class _Forms:
    """Bounds on a layer's computed output, and on its distance from the exact one.

    Each is a linear form in a few sizes of the input, held as its coefficients, so one pass over
    the layers serves every sample. `one` is the form of the constant 1. `peak` bounds every sum
    so far, to rule out overflow.
    """

    size: Norms
    error: Norms
    peak: Tensor
    one: Tensor

    def through(self, network: nn.Sequential, x: Tensor, precision: Precision) -> "_Forms":
        """The same after these layers, on inputs shaped like x."""
        forms = self
        for layer in network:
            y = type_of(layer).run(layer, x)
            forms, x = forms._step(layer, x, y.numel(), precision), y
        return forms

    def constant(self, value: float, count: int) -> Norms:
        """The norms of `count` entries of this size."""
        return self.one * value, self.one * (value * math.sqrt(count))

    def _step(self, layer: nn.Module, x: Tensor, outputs: int, precision: Precision) -> "_Forms":
        kind = type_of(layer)
        if paths := [self.through(*path, precision) for path in kind.paths(layer, x)]:
            terms = size = _sum(*(path.size for path in paths))
            error = _sum(*(path.error for path in paths))
            peak = torch.stack([path.peak for path in paths]).amax(0)
        else:
            gain, peak = kind.gain(layer, x, outputs), self.peak
            offset = self.constant(gain.offset, outputs)
            size, error = _sum(gain.stretch(*self.size), offset), gain.stretch(*self.error)
            terms = _sum((gain.terms or gain).stretch(*self.size), offset)
        floor = max(_UNDERFLOW, precision.underflow) * (kind.roundings(layer, x) + 1)
        share = kind.relative_error(layer, x, precision)
        local = _sum((terms[0] * share, terms[1] * share), self.constant(floor, outputs))
        headroom = kind.headroom(layer, x) if precision.dtype else 1.0
        peak = peak.maximum((terms[0] + local[0]) * headroom)
        return _Forms(_sum(size, local), _sum(error, local), peak, self.one)


class Drift:
    """The most that rounding can move a logit, at a sample and at one changed input together.

    The first `scaling` layers only scale and reshape. They are followed feature by feature, so that
    a feature in small units does not magnify another's large values. The error is then linear in
    four sizes: the norms of the input, of its scaled values and of their terms, and 1. A budget of
    1 adds `unit` to an input and `scaled_unit` to the others, or `spread` times that in l2.
    """

    def __init__(
        self,
        network: nn.Sequential,
        example: Tensor,
        precision: Precision,
        scaling: int,
        unit: float,
        scaled_unit: float,
        spread: float,
    ) -> None:
        self.scaling, self.rest, self.precision = network[:scaling], network[scaling:], precision
        self.norms = 2 if precision.dtype else 1  # l2 pays only for a module's coarse rounding
        ours = self._forms(example[:1], OWN)  # the logits at the sample are ours
        theirs = self._forms(example[:1], precision) if precision.dtype else ours
        self.forms = torch.stack([ours.error[0] + theirs.error[0], ours.peak + theirs.peak], 2)
        growth = self.forms.new_tensor([unit, scaled_unit, scaled_unit, 0.0])
        self.slopes = growth @ self.forms * growth.new_tensor([[1.0], [spread]])[: self.norms]
        self.overflow = min(_OVERFLOW, precision.limits.max)

    def prepare(self, x: Tensor) -> Tensor:
        """[batch, 4]: the error and the largest sum, then their slopes in the budget."""
        raw = scaled = terms = self._norms(x)
        if len(self.scaling):
            scaled, terms = torch.cat(list(map(self._scaled, x.split(CHUNK))), 1)
        sizes = torch.stack([raw, scaled, terms, torch.ones_like(raw)], 2)
        found = (sizes[..., None] * self.forms).sum(2)
        found = torch.cat([found, self.slopes.expand_as(found)], 2)
        return found[:, 0].where(found[:, :1, 0] <= found[:, -1:, 0], found[:, -1])

    def error(self, prepared: Tensor, eps: Tensor) -> Tensor:
        """[batch]. It is linear in eps, or infinite where a sum could overflow."""
        error, peak = prepared[:, :2].addcmul(prepared[:, 2:], eps[:, None]).unbind(1)
        return error.where(peak < self.overflow, torch.inf)

    def _forms(self, x: Tensor, precision: Precision) -> _Forms:
        """Coefficients [norms, 4]. Row 0 takes the sizes in l-infinity, and row 1 in l2."""
        eye = torch.eye(4, dtype=torch.float64, device=x.device)
        raw, scaled, terms, one = eye[:, None].expand(4, self.norms, 4)
        to_l2 = eye.new_tensor([[math.sqrt(x.numel()) * SPARE], [1.0]])[: self.norms]
        forms = _Forms((raw, raw * to_l2), (0 * raw, 0 * raw), raw, one)
        forms = forms.through(self.scaling, x, precision)  # only its peak is kept
        share = terms * scaling_error(self.scaling, x, precision)[1]
        error = _sum(
            (share, share * to_l2), forms.constant(max(_UNDERFLOW, precision.underflow), x.numel())
        )
        forms = replace(forms, size=_sum((scaled, scaled * to_l2), error, error), error=error)
        return forms.through(self.rest, run(self.scaling, x), precision)

    def _scaled(self, x: Tensor) -> Tensor:
        terms = scaling_error(self.scaling, x, self.precision)[0]
        return torch.stack([self._norms(run(self.scaling, x)), self._norms(terms)])

    def _norms(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        norms = [torch.maximum(-x.amin(1), x.amax(1)).double()]
        if self.norms > 1:
            norms.append(x.norm(dim=1, dtype=torch.float64) * SPARE)
        return torch.stack(norms, 1)
