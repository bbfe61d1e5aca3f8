"""Sets up the shared PGD attack for several inputs, each with its budget, and arbitrary ones."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lipsense.attack import search
from lipsense.errors import InputError
from lipsense.structured.budgets import Budget
from lipsense.structured.margins import Margins
from lipsense.structured.queries import Query
from lipsense.structured.sensors import Sensor, answer, input_threats, scores
from lipsense.structured.structure import Structure
from lipsense.threat import Threat

_CHUNK = 1000  # samples
_UNBOUNDED = 10  # with no domain, an arbitrary input moves this many times the batch's range
_FARTHEST = 1e15


@dataclass(frozen=True, eq=False)
class _Balls(Threat):
    """Flat vectors whose runs of `sizes` entries each have an l2 budget of their own."""

    sizes: tuple[int, ...] = ()

    def lengths(self, delta: Tensor) -> Tensor:
        scaled = Threat("linf", units=self.units).lengths(delta.double())
        parts = scaled.split(self.sizes, 1)
        return torch.cat([p.norm(dim=1, keepdim=True).expand_as(p) for p in parts], 1).to(delta)

    def steepest(self, direction: Tensor) -> Tensor:
        assert self.units is not None
        parts = (direction * self.units).split(self.sizes, 1)
        return (torch.cat(list(map(Threat("l2").steepest, parts)), 1) * self.units).to(direction)


class _Target:
    """Scores (right, wrong) for flat vectors: all inputs, then a copy of them if some may be
    arbitrary, then the sample's number, which the attack cannot move."""

    def __init__(
        self,
        structure: Structure,
        sensors: list[Sensor],
        parts: list[Tensor],
        query: Query,
        observed: Tensor,
        faults: int,
    ) -> None:
        self.structure, self.sensors, self.parts, self.query = structure, sensors, parts, query
        self.observed, self.copies = observed, 2 if faults else 1
        self.agrees = query.worlds.tree.agreeing(observed)
        self.taken = self._weakest_inputs(faults) if faults else None

    def start(self) -> Tensor:
        flat = [part.flatten(1) for part in self.parts] * self.copies
        return torch.cat([*flat, torch.arange(len(flat[0])).to(flat[0])[:, None]], 1)

    def inputs(self, point: Tensor) -> list[Tensor]:
        sizes, count = [math.prod(part.shape[1:]) for part in self.parts], len(self.parts)
        flat = point[:, :-1].split(sizes * self.copies, 1)
        if self.taken is not None:
            taken = self.taken[point[:, -1].long()]
            flat = tuple(flat[count + n].where(taken[:, n, None], flat[n]) for n in range(count))
        return [each.unflatten(1, p.shape[1:]) for each, p in zip(flat, self.parts, strict=True)]

    def __call__(self, x: Tensor) -> Tensor:
        said = self.query.observed(answer(self.structure, self.sensors, self.inputs(x), self.query))
        wrong = ((said - self.observed[x[:, -1].long()]).abs() > 0).any(1)
        return torch.stack([~wrong, wrong], 1).double()

    def surrogate(self, x: Tensor, p: float) -> Tensor:
        """The exact margin, with the gradient of a smooth one: that reaches every input, and passes
        through the limit."""
        structure, worlds, rows = self.structure, self.query.worlds, x[:, -1].long()
        raw = scores(structure, self.sensors, self.inputs(x), p)
        z = structure.spread(evidence := structure.clipped(raw.detach()), worlds)
        right, wrong = worlds.best_two(z, self.agrees[rows.cpu().numpy()]).T
        margin = (right - wrong).clamp(-_FARTHEST, _FARTHEST)
        temperature = (margin.abs() / 8 + evidence.abs().mean(1) / p).clamp_min(1e-30)
        given = worlds.marginals(z, self.observed[rows], temperature)[1]
        slope = (given - worlds.marginals(z, None, temperature)[1])[:, structure.atoms]
        slope = slope / slope.abs().amax(1, keepdim=True).clamp_min(1e-300)
        margin = margin + ((raw - raw.detach()) * slope).sum(1)
        return torch.stack([margin, torch.zeros_like(margin)], 1)

    def _weakest_inputs(self, faults: int) -> Tensor:
        structure, worlds = self.structure, self.query.worlds
        evidence = structure.clipped(scores(structure, self.sensors, self.parts))
        world = worlds.best(structure.spread(evidence, worlds))[1]
        bounds, rows = Margins(structure, self.query, world), torch.arange(len(world))
        return bounds.weakest_inputs(
            rows.to(world.device), structure.leads(evidence, bounds.true), faults
        )


def _threat(parts: list[Tensor], threats: list[Threat], budget: Budget) -> Threat:
    """The changes of `_Target`'s vectors, for an eps of 1."""
    units, free, lows, highs = [], [], [], []
    for part, threat, scale in zip(parts, threats, budget.scales, strict=True):
        ones = part.new_ones(part.shape[1:].numel(), dtype=torch.float64)
        own = ones if threat.units is None else threat.units.flatten()
        units.append(own * min(budget.eps * scale, _FARTHEST))
        low, high = threat.domain or (-math.inf, math.inf)
        width = min(high - low, _UNBOUNDED * (float(part.max() - part.min()) or 1.0))
        free.append(ones * width * (len(ones) ** 0.5 if budget.norm == "l2" else 1))
        lows.append(ones * low)
        highs.append(ones * high)
    copies, last = 2 if budget.faults else 1, units[0].new_zeros(1)
    sizes = [len(each) for each in units]
    sizes = ([sum(sizes)] if budget.shared else sizes) + sizes * (copies - 1) + [1]
    low_ends = torch.cat([*lows * copies, last - math.inf]).to(parts[0])
    high_ends = torch.cat([*highs * copies, last + math.inf]).to(parts[0])
    domain, scales = (low_ends, high_ends), torch.cat([*units, *free * (copies - 1), last])
    if budget.norm == "linf":
        return Threat("linf", domain, scales)  # type: ignore[arg-type]
    return _Balls("l2", domain, scales, sizes=tuple(sizes))  # type: ignore[arg-type]


@torch.inference_mode(False)
@torch.no_grad()
def attack(
    structure: Structure,
    sensors: list[Sensor],
    parts: list[Tensor],
    query: Query,
    answers: Tensor,
    budget: Budget,
    **effort: int,
) -> tuple[list[Tensor], Tensor]:
    """Each input as it was found, and Boolean [batch]: where the query's answer is then wrong."""
    threats, device = input_threats(structure, sensors, parts, budget.norm), parts[0].device
    observed = query.observed(answers).to(device)
    if len(observed) != len(parts[0]) or torch.as_tensor(answers).isnan().any():
        raise InputError("an attack needs a whole answer for each sample")
    if len({part.dtype for part in parts}) > 1:
        raise InputError("an attack needs inputs of one dtype")
    found = [part.clone() for part in parts]
    fooled = torch.zeros(len(observed), dtype=torch.bool, device=device)
    for start in range(0, len(observed), _CHUNK):
        rows = slice(start, start + _CHUNK)
        chunk = [part[rows] for part in found]
        target = _Target(structure, sensors, chunk, query, observed[rows], budget.faults)
        right = torch.zeros(len(chunk[0]), dtype=torch.long, device=device)
        threat = _threat(chunk, threats, budget)
        points, fooled[rows] = search(
            target, target.start(), right, threat, right.double() + 1, **effort
        )
        for part, changed in zip(found, target.inputs(points), strict=True):
            part[rows] = changed
    return found, fooled
