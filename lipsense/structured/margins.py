"""Lower bounds on how far a world stays ahead of every world with another answer.

A sensor's bounds enter as `leads` [batch, columns]. For a class, that is the least by which the
world's own class beats it. For a logit, it is the least logit in favour of the world's truth value.
A rival loses at least the leads of the classes that it picks and of the atoms that it flips.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from lipsense.structured.queries import Query
from lipsense.structured.structure import Structure

MOST_FAULT_SETS = 256  # beyond this, arbitrary inputs are priced and not listed
SHARES = 32  # the steps in which a shared budget is bounded
_PRICE_STEPS = 14
_GOLDEN = (math.sqrt(5) - 1) / 2
_NO_RIVAL = 1e300


def _best_price(bound: Callable[[Tensor], Tensor], highest: Tensor) -> Tensor:
    """The largest `bound` that a golden-section search finds at prices from 0 to `highest`.

    Each price gives a sound bound, and the bound is concave in the price.
    """
    low, high = torch.zeros_like(highest), highest
    left, right = high.lerp(low, _GOLDEN), low.lerp(high, _GOLDEN)
    at_left, at_right = bound(left), bound(right)
    for _ in range(_PRICE_STEPS):
        falls = at_left >= at_right
        low, high = low.where(falls, left), right.where(falls, high)
        tried = high.lerp(low, _GOLDEN).where(falls, low.lerp(high, _GOLDEN))
        found = bound(tried)
        left, right = tried.where(falls, right), left.where(falls, tried)
        at_left, at_right = found.where(falls, at_right), at_left.where(falls, found)
    return at_left.maximum(at_right).maximum(bound(highest * 0))


class Margins:
    """Bounds for the Boolean worlds `world` [batch, atoms], against rivals that answer `query`
    otherwise. Where a bound is positive, no such rival can be the most probable world."""

    def __init__(self, structure: Structure, query: Query, world: Tensor) -> None:
        self.structure, self.worlds, device = structure, query.worlds, world.device
        self.agrees = self.worlds.tree.agreeing(query.observed(query.answer(world)))
        kept = torch.full_like(world, torch.nan, dtype=torch.float64)
        kept[:, query.unrelated] = world[:, query.unrelated].double()
        self.allowed = self.worlds.tree.agreeing(kept)
        self.prior = self.worlds.best(torch.zeros_like(world, dtype=torch.float64), world)[0]
        self.true, self.sources = world[:, structure.atoms], structure.sources.to(device)
        self.own = self.true & structure.is_class.to(device)  # a rival that keeps it loses nothing
        # An input's price is spread over the classes and atoms that a rival can change at once.
        changes = torch.zeros(len(structure.inputs), dtype=torch.float64, device="cpu")
        for layout in structure.sensors.values():
            for number in layout.inputs:
                changes[number] += 1 if layout.classes else layout.atoms.shape[1]
        self.share = (1 / changes).to(device)[self.sources]
        self.slack = self.worlds.rounding(int(changes.sum()), 4 * structure.reach)

    def clipped(self, leads: Tensor) -> Tensor:
        """The leads after the structure's limit, from those of the sensors' own scores.

        If the own class can trail the best one by t, the others can lie only limit - t below it.
        """
        structure, limit = self.structure, self.structure.reach
        parts = zip(structure.by_sensor(leads), structure.sensors.values(), strict=True)
        return structure.joined(
            part.minimum(
                (limit + part.amin(1, keepdim=True).clamp(-limit, 0)) if layout.classes else part
            )
            for part, layout in parts
        ).clamp(-limit, limit)

    def honest(self, rows: Tensor, leads: Tensor) -> Tensor:
        """[rows]: the world's score minus its best rival's, if all leads are as low as this."""
        true, leads = self.true[rows], leads.masked_fill(self.own[rows], 0)
        z = self.structure.spread(leads.where(true, -leads), self.worlds)
        chosen = rows.cpu().numpy()
        rival = self.worlds.best_two(z, self.agrees[chosen], self.allowed[chosen])[:, 1]
        return (self.prior[rows] + (leads * true).sum(1) - rival).clamp_max(_NO_RIVAL) - self.slack

    def prices(self, faults: int) -> bool:
        """Whether there are too many sets of `faults` inputs to try each."""
        return math.comb(len(self.structure.inputs), faults) > MOST_FAULT_SETS

    def with_faults(self, rows: Tensor, leads: Tensor, faults: int) -> Tensor:
        """`honest`, when any `faults` inputs are arbitrary, so that their leads are -limit."""
        count, limit = len(self.structure.inputs), self.structure.reach
        if not (faults := min(faults, count)):
            return self.honest(rows, leads)
        if not self.prices(faults):
            sets = torch.tensor(list(itertools.combinations(range(count), faults))).to(rows)
            masks = (self.sources[:, None] == sets[:, None]).any(2)
            found = [self.honest(rows, leads.masked_fill(mask, -limit)) for mask in masks]
            return torch.stack(found).amin(0)

        def at_price(price: Tensor) -> Tensor:
            """The attacker may buy any number of inputs, and is given the price of `faults`."""
            bought = price[:, None] * self.share - limit
            return self.honest(rows, leads.minimum(bought)) - price * faults - self.slack

        return _best_price(at_price, ((leads + limit) / self.share).amax(1))

    def with_shared_budget(self, rows: Tensor, leads: Tensor, faults: int) -> Tensor:
        """`with_faults`, when the squares of the inputs' shares of the budget add up to at most 1.

        `leads` is [rows, SHARES, columns], and entry q holds for shares up to (q + 1) / SHARES.
        The attacker may buy any shares, and is given the price of the whole budget.
        """
        costs = (torch.arange(SHARES).to(leads) / SHARES).square()[:, None] * self.share

        def at_price(price: Tensor) -> Tensor:
            bought = (leads + price[:, None, None] * costs).amin(1)
            return self.with_faults(rows, bought, faults) - price - self.slack

        # A rival that loses d_i to a whole budget on input i is bounded best at |d| / 2.
        fall = (leads[:, 0] - leads[:, -1]).clamp_min(0).masked_fill(self.own[rows], 0)
        return _best_price(
            at_price, (fall / self.share).amax(1) * len(self.structure.inputs) ** 0.5
        )

    def weakest_inputs(self, rows: Tensor, leads: Tensor, faults: int) -> Tensor:
        """Boolean [rows, inputs]: `faults` inputs, each in turn the most harmful to lose."""
        count, limit = len(self.structure.inputs), self.structure.reach
        taken = rows.new_zeros(len(rows), count, dtype=torch.bool)
        for _ in range(min(faults, count)):
            masks = (taken[:, self.sources] | (self.sources == n) for n in range(count))
            found = torch.stack([self.honest(rows, leads.masked_fill(m, -limit)) for m in masks], 1)
            taken.scatter_(1, found.masked_fill(taken, torch.inf).argmin(1, keepdim=True), True)
        return taken
