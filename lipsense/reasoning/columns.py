"""Atoms that are read from a table's columns, and not from a learned sensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lipsense.errors import InputError, listing
from lipsense.io.cells import plain_number
from lipsense.reasoning.knowledge_base import KnowledgeBase
from lipsense.reasoning.naming import Headings
from lipsense.reasoning.syntax import split_atom
from lipsense.specification import ROUNDOFF, Box, LogitBounds

# The logit of a tied atom. The rules' weights and the learned logits are each kept under a quarter
# of it in all, so no world that disagrees with a column can win.
CERTAIN = 2.0**23
_TRUTH_VALUES = {"yes": True, "true": True, "no": False, "false": False}


@dataclass(frozen=True)
class Tie:
    """The atom is true where low < x[feature] <= high. A `boolean` column must hold 0 or 1."""

    feature: int
    low: float
    high: float
    boolean: bool = False


def _flag(feature: int, value: bool) -> Tie:
    return Tie(feature, 0.5, math.inf, True) if value else Tie(feature, -math.inf, 0.5, True)


def _comparison(atom: str, headings: Headings) -> Tie | None:
    """For `Doors(4)`, `Smoker(Yes)`, `Above(Age, 65)` and `Below(Age, 18)`."""
    predicate, constants = split_atom(atom)
    number = plain_number(constants[-1]) if constants else None
    if len(constants) == 1 and (feature := headings.find(predicate)) is not None:
        if constants[0].lower() in _TRUTH_VALUES:
            return _flag(feature, _TRUTH_VALUES[constants[0].lower()])
        if number and "." not in number and abs(float(number)) < 2**52:
            return Tie(feature, float(number) - 0.5, float(number) + 0.5)
    compares = predicate in ("Above", "Below") and len(constants) == 2
    if compares and number and (feature := headings.find(constants[0])) is not None:
        if predicate == "Above":
            return Tie(feature, float(number), math.inf)
        return Tie(feature, -math.inf, math.nextafter(float(number), -math.inf))
    return None


def find_ties(atoms: Sequence[str], features: Sequence[str]) -> dict[str, Tie]:
    """The atoms that name one of a table's `features`."""
    if not features:
        return {}
    headings = Headings(features)
    ties = {atom: tie for atom in atoms if (tie := _comparison(atom, headings))}
    flags = headings.match(atom for atom in atoms if atom not in ties)
    return ties | {atom: _flag(feature, True) for atom, feature in flags.items()}


def refuse_untied(atoms: Sequence[str], features: Sequence[str], unused: Sequence[str]) -> None:
    """Refuses an atom that names a column, and would become a learned sensor all the same.

    `unused` are the table's columns that the model does not read.
    """
    columns, ties = [*features, *unused], find_ties(atoms, features)
    headings = Headings(columns)
    for atom in (atom for atom in atoms if columns and atom not in ties):
        if (place := headings.mentioned_by(atom)) is None:
            continue
        advice = (
            "name a column of TRUE and FALSE by one atom, and a number as in Doors(4), "
            "Above(Age, 65) or Below(Age, 18)"
            if place < len(features)
            else "the model does not read it, so make it a feature, or train a sensor for it with "
            "--attributes"
        )
        raise InputError(f"the rules cannot tie {atom} to the column {columns[place]!r}: {advice}")


class _WithColumns(LogitBounds):
    """Bounds on the learned logits, beside a box for the tied ones."""

    def __init__(self, learned: LogitBounds, tied: Box, ties: "Ties") -> None:
        self.learned, self.tied, self.places = learned, tied, ties.sensors
        self.sensors = len(ties.kb.sensors)
        # Where the model could abstain, an infinite magnitude leaves nothing bounded.
        self.magnitude = tied.magnitude.where(learned.magnitude <= ties.largest_logit, torch.inf)

    def lower(self, matrix: Tensor) -> Tensor:
        rest = matrix.clone()
        rest[:, self.places] = 0
        parts = self.learned.lower(rest[:, : self.learned.sensors])
        tied = self.tied.lower(matrix[:, self.places])
        total = parts + tied - (parts.abs() + tied.abs()) * ROUNDOFF
        return total.where(self.magnitude.isfinite()[:, None], torch.nan)


class Ties:
    """Turns a table's rows into the logits of the sensors that `ties` names.

    A network need not have outputs for those that come last, and any that it has are ignored.
    `classes` are the atoms that the model can answer.
    """

    def __init__(
        self, kb: KnowledgeBase, ties: dict[str, Tie], features: Sequence[str], classes: list[str]
    ) -> None:
        if kb.tree.span > CERTAIN / 4:
            raise InputError("the rules' weights could outweigh a column; write hard rules instead")
        self.kb, self.ties, self.features, self.classes = kb, ties, features, classes
        self.sensors = [kb.sensors.index(atom) for atom in ties]
        self.largest_logit = CERTAIN / (4 * len(kb.sensors))

    def logits(self, x: Tensor) -> Tensor:
        """Float64 [batch, ties]."""
        return self._range(x, x)[0]

    def join(self, learned: Tensor, tied: Tensor) -> Tensor:
        """Every sensor's logit, in float64."""
        room = 0, len(self.kb.sensors) - learned.shape[1]
        places = torch.tensor(self.sensors, device=tied.device)
        return torch.nn.functional.pad(learned.double(), room).index_copy(1, places, tied)

    def read(self, learned: Tensor, x: Tensor) -> Tensor:
        """`join` for the rows x. It is NaN where learned logits could outweigh a column."""
        usable = (learned.abs() <= self.largest_logit).all(1) & ~x.isnan().any(1)
        return self.join(learned, self.logits(x)).where(usable[:, None], torch.nan)

    def surrogate(self, x: Tensor, strength: float) -> Tensor:
        """Logits of ±`strength`, with a gradient towards each atom's nearest threshold."""
        values, (low, high) = self._values(x), self._ends(x)
        inwards = (high - values > values - low).double() * 2 - 1
        return self.logits(x).sign() * strength + (values - values.detach()) * inwards * strength

    def bounds(self, learned: LogitBounds, lower: Tensor, upper: Tensor) -> LogitBounds:
        """Bounds on every sensor's logit, for rows between `lower` and `upper`."""
        return _WithColumns(learned, Box(*self._range(lower, upper)), self)

    def check(self, x: Tensor) -> None:
        """Refuses rows whose columns are not what the rules take them for."""
        odd = ((self._values(x) - 0.5).abs() > 1).any(0).tolist()
        for (atom, tie), is_odd in zip(self.ties.items(), odd, strict=True):
            if tie.boolean and is_odd:
                raise InputError(
                    f"the rules tie {atom} to the column {self.features[tie.feature]!r}, which "
                    "must hold TRUE and FALSE, or 1 and 0; for a number, write a rule on an atom "
                    "such as Above(Age, 65)"
                )
        readings = (self.logits(x) > 0).cpu().unique(dim=0)
        known = torch.full((len(readings), len(self.kb.atoms)), torch.nan, dtype=torch.float64)
        known[:, [self.kb.index(atom) for atom in self.ties]] = readings.double()
        tree, classes = self.kb.tree, list(map(self.kb.index, self.classes))
        favoured = torch.zeros_like(known)  # so that the best world has a class if any world has
        favoured[:, classes] = CERTAIN
        scores, best = tree.infer(favoured, tree.agreeing(known), max_product=True)
        for row in (~(scores.isfinite() & best[:, classes].bool().any(1))).nonzero()[:, 0]:
            pairs = zip(self.ties, readings[row].tolist(), strict=True)
            facts = " ^ ".join(atom if holds else f"!{atom}" for atom, holds in pairs)
            cause = "which the hard rules forbid"
            if scores[row].isfinite():
                cause = f"so the hard rules allow none of the classes {listing(self.classes)}"
            raise InputError(f"a row's columns say {facts[:400]}, {cause}")

    def _values(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (len(self.features),):
            raise InputError(f"expected rows of {len(self.features)} columns, got {list(x.shape)}")
        return x[:, [tie.feature for tie in self.ties.values()]].double()

    def _ends(self, like: Tensor) -> Tensor:
        ends = [(tie.low, tie.high) for tie in self.ties.values()]
        return torch.tensor(ends, dtype=torch.float64, device=like.device).T

    def _range(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        (low, high), least, most = self._ends(lower), self._values(lower), self._values(upper)
        surely, possibly = (least > low) & (most <= high), (most > low) & (least <= high)
        return (2 * surely.double() - 1) * CERTAIN, (2 * possibly.double() - 1) * CERTAIN
