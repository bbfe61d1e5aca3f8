"""Randomised smoothing of binary sensors."""

import math

import torch
from torch import Tensor, nn

from lipsense.errors import InputError

LOGIT_LIMIT = 6.0
_CHUNK, _SOFT_DRAWS = 500, 4


class Smoothed(nn.Module):
    """z = Phi^-1(P(base(x + noise) > 0)), clipped to +-6, under noise N(0, sigma^2 I).

    Each z is (1 / sigma)-Lipschitz in l2. The layer estimates it from `votes` fixed draws. A
    certificate bounds it from `samples` others, and fails with probability 1 - `confidence`.
    """

    def __init__(
        self,
        base: nn.Module,
        sigma: float,
        votes: int = 100,
        samples: int = 1000,
        confidence: float = 0.999,
    ) -> None:
        super().__init__()
        if not (0 < sigma < math.inf and 0 < confidence < 1 and min(votes, samples) >= 1):
            raise InputError("smoothing needs sigma > 0, 0 < confidence < 1 and at least one draw")
        self.base, self.sigma, self.votes = base, sigma, votes
        self.samples, self.confidence = samples, confidence

    def forward(self, x: Tensor) -> Tensor:
        share = (self.count(x, self.votes, seed=0) + 0.5) / (self.votes + 1)
        return torch.special.ndtri(share).clamp(-LOGIT_LIMIT, LOGIT_LIMIT)

    def surrogate(self, x: Tensor) -> Tensor:
        """A differentiable stand-in for attacks: soft votes on a few fresh draws."""
        noisy = self._cast(x) + self.sigma * torch.randn(_SOFT_DRAWS, *x.shape, device=x.device)
        return self.base(noisy.flatten(0, 1)).unflatten(0, (_SOFT_DRAWS, -1)).mean(0)

    @torch.no_grad()
    def count(self, x: Tensor, draws: int, seed: int) -> Tensor:
        """Float64 [batch, sensors]: the draws on which each sensor fires. Samples share draws."""
        generator = torch.Generator(x.device).manual_seed(seed)
        counts = []
        with torch.autocast(x.device.type, enabled=False):
            for start in range(0, draws, _CHUNK):
                shape = min(_CHUNK, draws - start), *x.shape[1:]
                noise = self.sigma * torch.randn(shape, generator=generator, device=x.device)
                # Rounding before the noise is added would make the smoothed function jump.
                fired = [(self.base(self._cast(one + noise)) > 0).sum(0) for one in x.double()]
                counts.append(torch.stack(fired) if fired else self.base(self._cast(x)))
        return torch.stack(counts).sum(0).double()

    def _cast(self, x: Tensor) -> Tensor:
        return x.to(next(self.base.parameters(), x).dtype)
