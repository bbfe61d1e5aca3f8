"""Layers whose neurons measure a distance to their weights. They are 1-Lipschitz in l-infinity."""

import math

import torch
from torch import Tensor, nn

import lipkernels
from lipsense import distributed
from lipsense.errors import InputError

_ROUNDOFF = 2.0**-24  # training may leave out a term that float32 would round away
_ATTACK_TOLERANCE = 0.05  # smaller terms of an lp norm do not make an attack stronger


class LinfDistance(nn.Module):
    """y[j] = ||x - weight[j]||_inf + bias[j], from [batch, in] to [batch, out].

    To train, set `p` to a power of two. In train mode the layer then takes the lp norm, which is
    not 1-Lipschitz, and subtracts the batch mean in place of adding `bias`. `recentre` sets the
    bias afterwards. Eval mode and every certificate use the exact layer.
    """

    bias: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features, self.p = in_features, out_features, math.inf
        weight = torch.empty(out_features, in_features)
        # Drawing numbers on the meta device, where files are loaded, imports torch's compiler.
        self.weight = nn.Parameter(weight if weight.is_meta else weight.normal_())
        self.register_buffer("bias", torch.zeros(out_features))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or math.isinf(self.p):
            return self.exact(x)
        y = self._relaxed(x.to(self.weight.dtype))
        mean = distributed.mean(y.mean(0))
        self.bias.lerp_(-mean.detach(), 0.1)
        return y - mean

    def exact(self, x: Tensor) -> Tensor:
        return self._distance(x.to(self.weight.dtype)) + self.bias

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """The range of `exact` over a box, rounding included."""
        low, high = self._range(lower.to(self.weight.dtype), upper.to(self.weight.dtype))
        return low + self.bias, high + self.bias

    def surrogate(self, x: Tensor, p: float) -> Tensor:
        """The exact value with the lp norm's gradient, which reaches more inputs than a maximum."""
        if math.isinf(p):
            return self.exact(x)
        return self._smoothed(x.to(self.weight.dtype), self.weight.detach(), p).add_(self.bias)

    @torch.no_grad()
    def recentre(self, x: Tensor) -> Tensor:
        """Set the bias so that the exact outputs on x have zero mean, and return those outputs."""
        y = self._distance(x)
        self.bias.copy_(-y.mean(0))
        return y.add_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"

    def _distance(self, x: Tensor) -> Tensor:
        return lipkernels.distance(x, self.weight)

    def _range(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return lipkernels.distance_interval(lower, upper, self.weight)

    def _relaxed(self, x: Tensor) -> Tensor:
        return lipkernels.distance(x, self.weight, self.p, tolerance=_ROUNDOFF)

    def _smoothed(self, x: Tensor, weight: Tensor, p: float) -> Tensor:
        return lipkernels.smoothed_distance(x, weight, p, tolerance=_ATTACK_TOLERANCE)


class SortNetLayer(LinfDistance):
    """y[j] = c . sort(|x - weight[j]|) + bias[j], with c_r proportional to (1 - keep)^r for r < k.

    The coefficients sum to 1. The sum is the expected maximum over a random subset that holds each
    input with probability `keep`, so at finite `p` training takes the lp norm of such a subset.
    """

    def __init__(
        self, in_features: int, out_features: int, keep: float = 0.75, k: int = 10
    ) -> None:
        super().__init__(in_features, out_features)
        if not 0 < keep <= 1 or k < 1:
            raise InputError(f"SortNet needs 0 < keep <= 1 and k >= 1, got {keep} and {k}")
        self.keep, self.k = keep, k

    @property
    def coefficients(self) -> list[float]:
        series = [(1 - self.keep) ** rank for rank in range(min(self.k, self.in_features))]
        total = sum(series)
        return [term / total for term in series]

    def _distance(self, x: Tensor) -> Tensor:
        return lipkernels.topk_distance(x, self.weight, self.coefficients)

    def _range(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return lipkernels.topk_distance_interval(lower, upper, self.weight, self.coefficients)

    def _relaxed(self, x: Tensor) -> Tensor:
        groups = math.ceil(len(x) / lipkernels.MASK_ROWS)
        mask = torch.rand(groups, self.in_features, device=x.device) < self.keep
        return lipkernels.distance(x, self.weight, self.p, mask=mask, tolerance=_ROUNDOFF)

    def _smoothed(self, x: Tensor, weight: Tensor, p: float) -> Tensor:
        smooth = lipkernels.distance(x, weight, p, tolerance=_ATTACK_TOLERANCE)
        return self._distance(x.detach()).detach() + (smooth - smooth.detach())
