"""Randomised smoothing of binary sensors."""

import collections
import hashlib
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lipsense.errors import InputError

LOGIT_LIMIT = 6.0
Settled = Callable[[Tensor, Tensor, Tensor], Tensor]  # logits, lower, upper -> Boolean [batch]
_CHUNK, _SOFT_DRAWS = 500, 4
_GROWTH = 4  # each round of a vote draws this many times more than the one before


def least_probability(counts: Tensor, draws: int, risk: float) -> Tensor:
    """The Clopper-Pearson lower bound, which is wrong with probability at most `risk`."""
    from scipy.special import betaincinv

    hits = counts.cpu().numpy()
    bound = torch.from_numpy(betaincinv(hits.clip(1), draws - hits + 1, risk)).to(counts)
    return bound.where(counts > 0, 0)


def _argmax_is_settled(logits: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    if logits.shape[1] == 1:
        return (lower[:, 0] > 0) | (upper[:, 0] < 0)
    top = logits.argmax(1, keepdim=True)
    return (lower.gather(1, top) > upper.scatter(1, top, -torch.inf)).all(1)


class Smoothed(nn.Module):
    """z = Phi^-1(P(base(x + noise) > 0)), clipped to +-6, under noise N(0, sigma^2 I).

    Each z is (1 / sigma)-Lipschitz in l2. The layer estimates it from `votes` draws, and draws more
    until the class is settled. If a few times `samples` do not settle it, the layer abstains: that
    sample's outputs are NaN. A certificate bounds z from `samples` other draws. An answer and a
    certificate are each wrong with probability at most 1 - `confidence`.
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
        return self.vote(x, _argmax_is_settled)

    def vote(self, x: Tensor, settled: Settled) -> Tensor:
        """Estimates of z, or NaN where `settled` never accepts their confidence intervals."""
        rounds = [self.votes]
        while rounds[-1] < _GROWTH * self.samples:
            rounds.append(rounds[-1] * _GROWTH)
        rows, answers = torch.arange(len(x), device=x.device), None
        for draws in rounds:
            counts = self.count(x[rows], draws, f"vote {draws}")
            logits = torch.special.ndtri((counts + 0.5) / (draws + 1))
            logits = logits.clamp(-LOGIT_LIMIT, LOGIT_LIMIT)
            answers = torch.full_like(logits, torch.nan) if answers is None else answers
            if not len(rows):
                break
            ends = self.confidence_bounds(counts, draws, len(rounds))
            done = settled(logits, *(end.clamp(-LOGIT_LIMIT, LOGIT_LIMIT) for end in ends))
            answers[rows[done]], rows = logits[done], rows[~done]
        assert answers is not None
        return answers

    def confidence_bounds(
        self, counts: Tensor, draws: int, tries: int = 1
    ) -> tuple[Tensor, Tensor]:
        """Bounds on the unclipped z. Both ends of every sensor's hold together, in all `tries`."""
        risk = (1 - self.confidence) / (2 * math.prod(counts.shape[1:]) * tries)
        yes, no = (least_probability(hits, draws, risk) for hits in (counts, draws - counts))
        return torch.special.ndtri(yes), -torch.special.ndtri(no)

    def surrogate(self, x: Tensor) -> Tensor:
        """A differentiable stand-in for attacks: soft votes on a few fresh draws."""
        noisy = self._cast(x) + self.sigma * torch.randn(_SOFT_DRAWS, *x.shape, device=x.device)
        return self.base(noisy.flatten(0, 1)).unflatten(0, (_SOFT_DRAWS, -1)).mean(0)

    @torch.no_grad()
    def count(self, x: Tensor, draws: int, purpose: str) -> Tensor:
        """Float64 [batch, sensors]: the draws on which each sensor fires.

        Each sample has its own draws, seeded by its content, the `purpose` and torch's seed. So
        results repeat and ignore the rest of the batch, yet samples fail independently.
        """
        if not len(x):
            return self.base(self._cast(x)).double()
        x, counts, copies = x.double(), [], collections.Counter[bytes]()
        with torch.autocast(x.device.type, enabled=False):
            for sample, values in zip(x, x.detach().cpu().numpy(), strict=True):
                copies[content := hashlib.sha256(values.tobytes()).digest()] += 1
                key = f"{torch.initial_seed()} {purpose} {copies[content]}".encode()
                seed = int.from_bytes(hashlib.sha256(content + key).digest()[:7])
                counts.append(
                    self._fired(sample, draws, torch.Generator(x.device).manual_seed(seed))
                )
        return torch.stack(counts).double()

    def _fired(self, sample: Tensor, draws: int, generator: torch.Generator) -> Tensor:
        counts = []
        for start in range(0, draws, _CHUNK):
            shape = min(_CHUNK, draws - start), *sample.shape
            noise = torch.randn(shape, generator=generator, device=sample.device)
            # Rounding before the noise is added would make the smoothed function jump.
            counts.append((self.base(self._cast(sample.add(noise, alpha=self.sigma))) > 0).sum(0))
        return torch.stack(counts).sum(0)

    def _cast(self, x: Tensor) -> Tensor:
        return x.to(next(self.base.parameters(), x).dtype)
