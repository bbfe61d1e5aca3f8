"""Turns sensor logits into class scores, and bounds on logits into bounds on class margins."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.reasoning.bounding import Bounder, Pair
from lipsense.reasoning.columns import Ties, find_ties
from lipsense.reasoning.faults import faulty_margins, joint_readings, masked_margins
from lipsense.reasoning.interface import MAX_MASKED_SENSORS, Interface
from lipsense.reasoning.knowledge_base import KnowledgeBase
from lipsense.reasoning.odds import Method
from lipsense.reasoning.syntax import split_atom
from lipsense.specification import Box, LogitBounds

DECISIONS = ("marginal", "world")
_MAX_MAGNITUDE = 1e50  # sums of such logits stay finite


def class_atoms_in(kb: KnowledgeBase, classes: Sequence[str]) -> list[str]:
    """The atoms of one predicate, `Class` if there is one, whose only constant is a class's name in
    any letter case. A class may also be a bare predicate."""
    families: dict[str, dict[str, str]] = {}  # predicate -> label -> atom
    for atom in kb.atoms:
        predicate, constants = split_atom(atom)
        if len(constants) < 2:
            family = families.setdefault(predicate if constants else "", {})
            family[constants[0] if constants else predicate] = atom

    def find(name: str, family: dict[str, str]) -> str | None:
        alike = [atom for label, atom in family.items() if label.casefold() == name.casefold()]
        return family.get(name, alike[0] if len(alike) == 1 else None)

    candidates = [families["Class"]] if "Class" in families else families.values()
    found = [[find(str(name), family) for name in classes] for family in candidates]
    complete = [list(filter(None, atoms)) for atoms in found if all(atoms)]
    if len(complete) > 1:
        raise InputError("several predicates name every class; call the right one Class")
    if not complete:
        name = classes[min(found, key=lambda atoms: atoms.count(None)).index(None) if found else 0]
        raise InputError(f'the class {name!r} needs exactly one atom such as Class("{name}")')
    return complete[0]


def with_sensors(kb: KnowledgeBase, sensors: Sequence[str]) -> KnowledgeBase:
    """The same rules and evidence, with logits for these atoms."""
    if list(sensors) == kb.sensors:
        return kb
    return kb.parse(kb.text, sensors, evidence=kb.evidence, closed_world=kb.closed_world)


class Reasoner:
    """Predicts the class with the largest marginal or, for the `decision` "world", the class of the
    most probable world. An `interface` stands between the sensors and the rules.

    `features` names a table's columns. The atoms that name one are `tied` to it, and join the
    sensors if they are none yet.
    """

    def __init__(
        self,
        kb: KnowledgeBase,
        class_atoms: Sequence[str],
        decision: str = "marginal",
        interface: Interface | None = None,
        features: Sequence[str] = (),
    ) -> None:
        self._numbers = [kb.index(atom) for atom in class_atoms]
        others = np.delete(np.array(kb.atoms, object), self._numbers).tolist()
        self.features, self.tied = list(features), find_ties(others, features)
        if self.tied and interface:
            raise InputError("an interface would let sensors outvote the columns that rules name")
        kb = with_sensors(kb, list(dict.fromkeys([*kb.sensors, *self.tied])))
        self.ties = Ties(kb, self.tied, self.features, list(class_atoms)) if self.tied else None
        if len(set(self._numbers)) < max(2, len(self._numbers)):
            raise InputError("each of at least two classes needs an atom of its own")
        if decision not in DECISIONS:
            raise InputError(f"the decision rule must be 'marginal' or 'world', got {decision!r}")
        if interface and interface.mask and not 0 < len(kb.sensors) <= MAX_MASKED_SENSORS:
            raise InputError(f"masking can be certified for 1 to {MAX_MASKED_SENSORS} sensors")
        self.kb, self.class_atoms = kb, [kb.atoms[number] for number in self._numbers]
        self.decision, self.interface, self._max_product = decision, interface, decision == "world"
        self.worlds = [kb.tree.given(number, True) for number in self._numbers]
        settled = np.stack([kb.tree.settled(worlds) for worlds in self.worlds])
        self.settled = settled  # [classes, atoms]: 1 if the class implies it, -1 its negation, or 0
        for atom, number, row in zip(self.class_atoms, self._numbers, settled, strict=True):
            if row[number] < 0:
                raise InputError(f"the hard rules never allow {atom}")
        # Where each class settles every sensor, its score is linear: code . z + prior.
        self._always_settled = torch.from_numpy(settled[:, kb.columns].all(0))
        self.linear = bool(self._always_settled.all())
        self._codes = torch.from_numpy(settled[:, kb.columns] > 0).double()
        self._priors = self._totals(self._codes.new_zeros(1, len(kb.sensors)))[0]
        self._bounder = Bounder(kb.tree, kb.columns, self._max_product)
        exhaustive = not kb.tree.possible(
            ~np.isin(np.arange(len(kb.tree.owner)), self._numbers)
        ).any()
        exclusive = ((settled[:, self._numbers] >= 0).sum(1) == 1).all()
        self.partitions = exhaustive and bool(exclusive)  # every world has exactly one class

    @classmethod
    def for_classes(cls, kb: KnowledgeBase, classes: Sequence[str], **options: Any) -> "Reasoner":
        return cls(kb, class_atoms_in(kb, classes), **options)

    def replace(self, **changes: Any) -> "Reasoner":
        """A copy with other constructor arguments."""
        names = "kb", "class_atoms", "decision", "interface", "features"
        return Reasoner(**{name: getattr(self, name) for name in names} | changes)

    @functools.cached_property
    def outputs(self) -> int:
        """How many logits a network must give: tied sensors at the end need none."""
        learned = (place for place, atom in enumerate(self.kb.sensors, 1) if atom not in self.tied)
        return max(learned, default=0)

    @functools.cached_property
    def class_sensors(self) -> list[int] | None:
        """The logit column of each class, if every class has a sensor of its own."""
        if not set(self.class_atoms) <= set(self.kb.sensors):
            return None
        return [self.kb.sensors.index(atom) for atom in self.class_atoms]

    @functools.cached_property
    def best_method(self) -> str:
        """The tightest bound that is affordable."""
        if self.linear or (self.interface and self.interface.mask):
            return "exact"
        return max(self._bounder.best_method(self._pairs(y)) for y in range(len(self._numbers)))

    def scores(self, logits: Tensor) -> Tensor:
        """[batch, classes]: the log probability of each class, or of its most probable world."""
        return self._scores(self.interface.evidence(self.kb, logits) if self.interface else logits)

    def flagged(self, logits: Tensor) -> Tensor:
        """Boolean [batch]: the readings' joint probability is under the interface's floor."""
        return (self.interface or Interface()).flagged(self.kb, logits)

    def linearise(self, logits: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Slopes [batch, classes, sensors] and offsets [batch, classes] of the scores at `logits`,
        with no interface. Both leave out a term that all classes share, and are differentiable in
        `weights`."""
        device, tree = logits.device, self.kb.tree
        weights = None if weights is None else weights.cpu()
        if self.linear:
            zero = self._codes.new_zeros(1, logits.shape[1])
            priors = self._priors if weights is None else self._totals(zero, weights)[0]
            slopes = self._codes.to(device).expand(len(logits), -1, -1)
            return slopes, priors.to(device).expand(len(logits), -1)
        z = self.kb.spread(logits.detach().cpu())  # one copy from a GPU serves every class
        found = (
            tree.infer(z, worlds, weights=weights, max_product=self._max_product)
            for worlds in self.worlds
        )
        values, slopes = (torch.stack(parts, 1) for parts in zip(*found, strict=True))
        offsets = values - (slopes * z[:, None]).sum(2)
        return slopes[:, :, self.kb.columns].to(device), offsets.to(device)

    def margins(self, bounds: LogitBounds, y: int, method: Method, faults: int = 0) -> Tensor:
        """[batch, classes - 1]: lower bounds on score[y] minus each other score, even if any
        `faults` sensors give arbitrary logits."""
        size = bounds.magnitude[:, None]
        usable = size <= _MAX_MAGNITUDE

        def usable_box() -> list[Tensor]:
            return [end.where(usable, 0) for end in bounds.box()]

        if not self.interface:
            if faults:
                raise InputError(
                    "one unbounded logit can outvote all others, so certifying against faulty "
                    "sensors needs an Interface; see Classifier.with_interface"
                )
            if self.linear:
                margins = self._margins(bounds, y, method)
            else:
                margins = self._partly_linear(bounds, usable_box(), y, method)
        else:
            lower, upper = map(self.interface.readings, usable_box())
            size, limit = size.new_tensor(self.interface.limit), self.interface.limit
            faults, others = min(int(faults), len(self.kb.sensors)), self._others(y)
            if self.interface.mask:
                signs, scores = self._outcomes
                margins = masked_margins(
                    signs, scores[:, y, None] - scores[:, others], lower, upper, faults
                )
            else:
                slopes = self._codes[y] - self._codes[others] if self.linear else None
                honest = functools.partial(self._margins, y=y, method=method)
                margins = faulty_margins(honest, slopes, lower, upper, limit, faults)
        return (margins - self.kb.rounding(size)).where(usable, torch.nan)

    def _totals(self, logits: Tensor, weights: Tensor | None = None) -> Tensor:
        z, tree = self.kb.spread(logits.cpu()), self.kb.tree
        parts = [
            tree.total(z, worlds, weights=weights, max_product=self._max_product)
            for worlds in self.worlds
        ]
        return torch.stack(parts, 1).to(logits.device)

    def _scores(self, evidence: Tensor) -> Tensor:
        if self.linear:
            on = evidence.device
            joint = evidence.double() @ self._codes.to(on).T + self._priors.to(on)
        else:
            joint = self._totals(evidence)
        if self.partitions and not self._max_product:
            return joint - joint.logsumexp(1, keepdim=True)
        return joint - self.kb.tree.total(self.kb.spread(evidence))[:, None]

    def _others(self, y: int) -> list[int]:
        return [j for j in range(len(self._numbers)) if j != y]

    def _pairs(self, y: int) -> list[Pair]:
        return [((self._numbers[y], True), (self._numbers[j], True)) for j in self._others(y)]

    def _margins(self, bounds: LogitBounds, y: int, method: Method) -> Tensor:
        on, others = bounds.magnitude.device, self._others(y)
        if self.linear:  # both methods are exact on a box, but only "exact" sees past the box
            codes, priors = self._codes.to(on), self._priors.to(on)
            bounds = bounds if method.name == "exact" else Box(*bounds.box())
            return bounds.lower(codes[y] - codes[others]) + priors[y] - priors[others]
        lower, upper = map(self.kb.spread, bounds.box())
        return self._bounder.lower_bounds(self._pairs(y), lower, upper, method)

    def _partly_linear(
        self, bounds: LogitBounds, box: list[Tensor], y: int, method: Method
    ) -> Tensor:
        """A sensor that every class settles adds a linear term to each score, which "exact" bounds
        without the box."""
        if method.name != "exact" or not self._always_settled.any():
            return self._margins(Box(*box), y, method)
        linear = self._always_settled.to(on := bounds.magnitude.device)
        slopes = (self._codes[y] - self._codes[self._others(y)]).to(on) * linear
        rest = Box(*(end.masked_fill(linear, 0) for end in box))
        return bounds.lower(slopes) + self._margins(rest, y, method)

    @functools.cached_property
    def _outcomes(self) -> tuple[Tensor, Tensor]:
        """The sign of each joint reading, once for each way to mask it, and the scores then."""
        assert self.interface is not None
        signs = joint_readings(len(self.kb.sensors))
        evidence, rows = self.interface.outcomes(self.kb, signs * self.interface.limit)
        return signs[rows], self._scores(evidence)
