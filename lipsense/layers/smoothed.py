"""Randomised smoothing: of binary sensors, and of a classifier's answer."""

import collections
import hashlib
import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from lipsense.errors import InputError

LOGIT_LIMIT = 6.0
MAX_DRAWS = 10**7
Settled = Callable[[Tensor, Tensor, Tensor], Tensor]  # logits, lower, upper -> Boolean [batch]
_CHUNK, _SOFT_DRAWS = 500, 4
_CPU_VALUES, _GPU_VALUES = 1 << 18, 1 << 22  # in a chunk of draws; a CPU's must fit its cache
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

    def certificate_risk(self, outputs: int) -> float:
        """The chance of being wrong that each of a certificate's bounds may take."""
        return (1 - self.confidence) / (2 * outputs)

    def certificate_bounds(self, counts: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Bounds on the unclipped z, from `samples` draws on which `logits` do not depend."""
        return self.confidence_bounds(counts, self.samples)

    def surrogate(self, x: Tensor) -> Tensor:
        """A differentiable stand-in for attacks: soft votes on a few fresh draws."""
        return self._soft_votes(x).mean(0)

    def _soft_votes(self, x: Tensor) -> Tensor:
        noisy = self._cast(x + self.sigma * torch.randn(_SOFT_DRAWS, *x.shape, device=x.device))
        return self.base(noisy.flatten(0, 1)).unflatten(0, (_SOFT_DRAWS, -1))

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
        values = _CPU_VALUES if sample.is_cpu else _GPU_VALUES
        counts, size = [], max(1, min(_CHUNK, values // sample.numel()))
        for start in range(0, draws, size):
            shape = min(size, draws - start), *sample.shape
            noise = torch.randn(shape, generator=generator, device=sample.device)
            # Rounding before the noise is added would make the smoothed function jump.
            outputs = self.base(self._cast(sample.add(noise, alpha=self.sigma)))
            counts.append(self._fires(outputs).sum(0))
        return torch.stack(counts).sum(0)

    def _fires(self, outputs: Tensor) -> Tensor:
        return outputs > 0

    def _cast(self, x: Tensor) -> Tensor:
        return x.to(next(self.base.parameters(), x).dtype)


class MajorityVote(Smoothed):
    """Cohen et al.'s smoothing: z = Phi^-1(P(base(x + noise) is largest at that class)).

    A certificate bounds the answer's probability p from below, and every other's by 1 - p. Its l2
    radius is then sigma * Phi^-1(p).
    """

    def certificate_risk(self, outputs: int) -> float:
        return 1 - self.confidence

    def certificate_bounds(self, counts: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        answer = logits.nan_to_num().argmax(1, keepdim=True)
        risk = self.certificate_risk(counts.shape[1])
        least = torch.special.ndtri(least_probability(counts.gather(1, answer), self.samples, risk))
        lower = torch.full_like(counts, -torch.inf).scatter(1, answer, least)
        return lower, (-least).expand_as(counts).scatter(1, answer, torch.inf)

    def surrogate(self, x: Tensor) -> Tensor:
        """The log of the mean softmax, as in Salman et al.'s SmoothAdv."""
        return self._soft_votes(x).log_softmax(2).logsumexp(0)

    @torch.no_grad()
    def check_base(self, x: Tensor) -> None:
        """Draws count as independent, so a sample's scores must not depend on its batch."""
        noise = torch.randn(6, *x.shape[1:], generator=torch.Generator().manual_seed(0)).to(x)
        noise[2:] = 10 * noise[2:] + 3
        batch = self._cast(x[:1] + self.sigma * noise)
        try:
            with torch.autocast(x.device.type, enabled=False):
                scores, pair = self.base(batch.clone()), self.base(batch[:2].clone())
                opposed = self.base(torch.cat([batch[:3], -10 * batch[3:]]))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"the model cannot take {list(batch.shape)}: {cause}") from None
        if not isinstance(scores, Tensor) or scores.ndim != 2 or len(scores) != len(batch):
            raise InputError("a majority vote needs one tensor of scores, [batch, classes]")
        if scores.shape[1] < 2 or not scores.is_floating_point():
            raise InputError("a majority vote needs a score for each of at least two classes")
        finite = pair.nan_to_num(0, 0, 0).abs().max()
        tolerance = max(1e-2, 8 * torch.finfo(scores.dtype).eps) * finite.item()
        # Batches of one size round alike, so there even the tiny probabilities must agree.
        limits = torch.finfo(scores.dtype)
        share = max(1e-3, 8 * limits.eps)
        floor = share / 10 * finite.item() if (scores < 0).any() else limits.tiny
        if (
            len(pair) != 2
            or not scores[:2].allclose(pair, 0, tolerance, equal_nan=True)
            or not scores[:3].allclose(opposed[:3], share, floor, equal_nan=True)
        ):
            raise InputError(
                "a sample's scores depend on the rest of its batch or on chance, even in eval mode"
            )

    def _fires(self, outputs: Tensor) -> Tensor:
        """A tie goes to the first class, as in `argmax`. Scores with a NaN cast no vote."""
        votes = nn.functional.one_hot(outputs.argmax(1), outputs.shape[1]).bool()
        return votes & ~outputs.isnan().any(1, keepdim=True)


class Untraced(nn.Module):
    """A user's module that a `MajorityVote` runs as it is. It stays in eval mode."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module.eval()

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, x: Tensor) -> Tensor:
        if not len(x):  # few modules take an empty batch
            return self.module(x.new_zeros(2, *x.shape[1:]))[:0]
        return self.module(x)
