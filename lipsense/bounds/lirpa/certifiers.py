"""The certifiers that auto_LiRPA computes."""

import torch
from torch import Tensor, nn

from lipsense.bounds.base import Certifier
from lipsense.bounds.interval import Interval
from lipsense.bounds.lirpa.cost import Cost, chunk_values, fits_patches
from lipsense.bounds.lirpa.lowering import lower
from lipsense.bounds.lirpa.relaxation import split_preprocessing
from lipsense.bounds.lirpa.rigorous import Memo, Rigorous
from lipsense.errors import InputError
from lipsense.network import run
from lipsense.specification import LogitBounds

_MAX_VALUES = 1 << 24  # of one sample, in all the blocks together
_MAX_WORK, _MAX_GPU_WORK = 5e11, 5e13  # products in one bound of one sample
_BATCH_WORK = 2e9  # past this a batch only wastes rows on neurons that most samples have stable
_MAX_TUNED = 1 << 23  # coefficients that alpha-CROWN keeps for its gradient


class _Relaxed(LogitBounds):
    def __init__(self, certifier: "_Lirpa", x: Tensor, eps: Tensor) -> None:
        rough, size = certifier.interval.bounds(x, eps), certifier.batch_size
        self.certifier, self.sensors, self.magnitude = certifier, rough.sensors, rough.magnitude
        self.batches = [
            (Memo(), *part) for part in zip(x.split(size), eps.split(size), strict=True)
        ]

    def lower(self, matrix: Tensor) -> Tensor:
        if not len(matrix) or not len(self.magnitude):
            return matrix.new_zeros(len(self.magnitude), len(matrix))
        chunks = matrix.split(self.certifier.rows)
        least = torch.cat(
            [
                torch.cat([self.certifier.lower(*batch, rows) for rows in chunks], 1)
                for batch in self.batches
            ]
        )
        # The intervals have no finite magnitude where the model itself could overflow.
        return least.where(least.isfinite() & self.magnitude.isfinite()[:, None], -torch.inf)


class _Lirpa(Certifier):
    method: str
    equal_slopes = False
    search_steps = 10

    def set_up(self, example: Tensor) -> None:
        preprocessing, body = split_preprocessing(self.network)
        empty = run(preprocessing, example[:1])[:0].double()
        body = lower(body, empty, len(preprocessing), self.precision)
        self.has_slopes = any(isinstance(block, nn.ReLU) for block in body.modules())
        cost = Cost(body, empty, self.threat.norm, patches=False)
        tuned = isinstance(self, AlphaCrown) and cost.hidden_values <= _MAX_TUNED
        patches = not tuned and fits_patches(body, empty)
        cost = Cost(body, empty, self.threat.norm, patches) if patches else cost
        self._plan(cost, example, tuned)
        self.relaxation = Rigorous(
            preprocessing,
            body,
            example,
            self.threat,
            precision=self.precision,
            cost=cost,
            patches=patches,
            tune_hidden=tuned,
            equal_slopes=self.equal_slopes,
        )
        self.interval = Interval(self.network, example, self.threat, self.precision)

    def _plan(self, cost: Cost, example: Tensor, tuned: bool) -> None:
        """Sets how many samples and specification rows go into one pass, or refuses the network."""
        work = 0 if "IBP" in self.method else cost.work
        limit = _MAX_WORK if example.is_cpu else _MAX_GPU_WORK
        if cost.values > _MAX_VALUES:
            raise InputError(f"one sample takes {cost.values:,} values, past {_MAX_VALUES:,}")
        if work > limit:
            raise InputError(f"one bound takes {work:.0e} products a sample, past {limit:.0e}")
        room = chunk_values(example) * 2 // cost.values
        samples = room if self.method == "IBP" else room // 10
        if tuned:
            samples = min(samples, int(_MAX_TUNED // (cost.hidden_values + 1)))
        if example.is_cpu:
            samples = min(samples, int(_BATCH_WORK // (work + 1)))
        self.batch_size = max(1, min(samples, Certifier.batch_size))
        self.rows = max(10 if self.method == "IBP" else 1, room // self.batch_size)

    def bounds(self, prepared: Tensor, eps: Tensor) -> LogitBounds:
        return _Relaxed(self, prepared, eps)

    def lower(self, memo: Memo, x: Tensor, eps: Tensor, matrix: Tensor) -> Tensor:
        return self.relaxation.lower_given(memo, x, eps, matrix.expand(len(x), -1, -1), self.method)


class Ibp(_Lirpa):
    method = "IBP"


class CrownIbp(_Lirpa):
    method = "CROWN-IBP"


class Crown(_Lirpa):
    method = "CROWN"


class Cap(_Lirpa):
    """Wong and Kolter's bound: CROWN with one slope for both sides of each ReLU."""

    method, equal_slopes = "CROWN", True


class AlphaCrown(_Lirpa):
    """CROWN, and then gradient ascent on the slope under each ReLU (Xu et al., 2021)."""

    method = "CROWN"

    def lower(self, memo: Memo, x: Tensor, eps: Tensor, matrix: Tensor) -> Tensor:
        start = super().lower(memo, x, eps, matrix)
        if not self.has_slopes:
            return start
        batched = matrix.expand(len(x), -1, -1)
        return start.fmax(self.relaxation.lower_given(memo, x, eps, batched, "CROWN-Optimized"))
