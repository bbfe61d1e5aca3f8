"""Turns sensor logits into class scores, and bounds on logits into bounds on class margins."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.reasoning.knowledge_base import KnowledgeBase
from lipsense.reasoning.odds import Odds
from lipsense.reasoning.parser import split_atom
from lipsense.specification import LogitBounds

AFFORDABLE_COST = 1 << 17  # table rows visited for one sample's exact margins
_MAX_MAGNITUDE = 1e50  # far under the tree's stand-in for log 0


class Reasoner:
    """Predicts the class whose atom has the largest marginal."""

    def __init__(self, kb: KnowledgeBase, class_atoms: Sequence[str]) -> None:
        numbers = [kb.index(atom) for atom in class_atoms]
        if len(set(numbers)) < max(2, len(numbers)):
            raise InputError("each of at least two classes needs an atom of its own")
        self.kb, self.class_atoms = kb, [kb.atoms[number] for number in numbers]
        self._worlds = [kb.tree.given(number, True) for number in numbers]
        for atom, worlds in zip(self.class_atoms, self._worlds, strict=True):
            if not worlds.satisfiable:
                raise InputError(f"the hard rules never allow {atom}")
        settled = torch.stack([worlds.settled[kb.columns] for worlds in self._worlds])
        # Where each class settles every sensor, its score is linear: code . z + prior.
        self.linear = bool(settled.all())
        self._codes = (settled > 0).double()
        zero = kb.spread(self._codes.new_zeros(1, len(kb.sensors)))
        self._priors = torch.cat([worlds.log_partition(zero) for worlds in self._worlds])

    @classmethod
    def for_classes(cls, kb: KnowledgeBase, classes: Sequence[str]) -> "Reasoner":
        """Find the classes' atoms: those of one predicate, `Class` if there is one, whose only
        constant is a class's name in any letter case. A class may also be a bare predicate."""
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
        found = [[find(name, family) for name in classes] for family in candidates]
        complete = [list(filter(None, atoms)) for atoms in found if all(atoms)]
        if len(complete) > 1:
            raise InputError("several predicates name every class; call the right one Class")
        if not complete:
            name = classes[
                min(found, key=lambda atoms: atoms.count(None)).index(None) if found else 0
            ]
            raise InputError(f'the class {name!r} needs exactly one atom such as Class("{name}")')
        return cls(kb, complete[0])

    @cached_property
    def class_sensors(self) -> list[int] | None:
        """The logit column of each class, if every class has a sensor of its own."""
        if not set(self.class_atoms) <= set(self.kb.sensors):
            return None
        return [self.kb.sensors.index(atom) for atom in self.class_atoms]

    @cached_property
    def best_method(self) -> str:
        """The tightest bound that is affordable."""
        classes = range(len(self._worlds))
        costs = (sum(odds.exact_cost for odds in self._rivals(y)) for y in classes)
        return "exact" if self.linear or all(c <= AFFORDABLE_COST for c in costs) else "lagrangian"

    def scores(self, logits: Tensor) -> Tensor:
        """[batch, classes]: the log marginal of each class."""
        z = self.kb.spread(logits)
        if self.linear:
            joint = logits.double() @ self._codes.to(z.device).T + self._priors.to(z.device)
        else:
            joint = torch.stack([worlds.log_partition(z) for worlds in self._worlds], 1)
        return joint - self.kb.tree.log_partition(z)[:, None]

    @torch.no_grad()
    def linearise(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Slopes [batch, classes, sensors] and offsets [batch, classes] of the scores at `logits`.

        Both leave out a term that all classes share.
        """
        if self.linear:
            slopes, priors = self._codes.to(logits.device), self._priors.to(logits.device)
            return slopes.expand(len(logits), -1, -1), priors.expand(len(logits), -1)
        z = self.kb.spread(logits)
        values, gradients = zip(*(worlds.marginals(z) for worlds in self._worlds), strict=True)
        slopes = torch.stack(gradients, 1)
        offsets = torch.stack(values, 1) - (slopes * z[:, None]).sum(2)
        return slopes[:, :, self.kb.columns], offsets

    def margins(self, bounds: LogitBounds, y: int, method: str) -> Tensor:
        """[batch, classes - 1]: lower bounds on score[y] minus each other score."""
        size = bounds.magnitude[:, None]
        usable = size <= _MAX_MAGNITUDE
        if self.linear and method == "exact":
            others = [j for j in range(len(self._worlds)) if j != y]
            codes, priors = self._codes.to(size.device), self._priors.to(size.device)
            margins = bounds.lower(codes[y] - codes[others]) + priors[y] - priors[others]
        else:
            lower, upper = (self.kb.spread(end.where(usable, 0)) for end in bounds.box())
            found = [odds.lower_bound(lower, upper, method) for odds in self._rivals(y)]
            margins = torch.stack(found, 1)
        return (margins - self.kb.rounding(size)).where(usable, torch.nan)

    def _rivals(self, y: int) -> list[Odds]:
        mine, sensed = self._worlds[y], self.kb.sensed
        return [Odds(mine, theirs, sensed) for theirs in self._worlds if theirs is not mine]
