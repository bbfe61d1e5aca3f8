"""What the hard rules let one say of a sample whose class is only known to lie in a set."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lipsense.reasoning.decision import Reasoner

KIND = "Kind("


class Hierarchy:
    """`atoms` are those that some classes imply, though not all, and `members` [atoms, classes]
    marks those classes. They go from fine to coarse: the `Kind` atoms by size, and then the other
    atoms by size. Without a reasoner there are none.

    `families` [classes, classes] marks the members of each class's smallest `Kind`. A class that is
    of no kind is a family of its own.
    """

    def __init__(self, reasoner: Reasoner | None, classes: Sequence[str]) -> None:
        self.classes, count = classes, len(classes)
        names, own = (reasoner.kb.atoms, set(reasoner.class_atoms)) if reasoner else ([], set())
        implied = torch.tensor(reasoner.settled.T > 0) if reasoner else torch.zeros(0, count) > 0
        ranked = sorted(
            (not atom.startswith(KIND), size, place)
            for place, (atom, size) in enumerate(zip(names, implied.sum(1).tolist(), strict=True))
            if 0 < size < count and atom not in own
        )
        order = [place for *_, place in ranked]
        self.atoms, self.members = [names[place] for place in order], implied[order]
        self.kinds = sum(atom.startswith(KIND) for atom in self.atoms)
        sets = torch.cat([self.members[: self.kinds], torch.eye(count, dtype=torch.bool)])
        self.families = sets[sets.int().argmax(0)]

    def holding(self, possible: Tensor) -> Tensor:
        """Boolean [batch, atoms]: those that every class in `possible` [batch, classes] implies."""
        return possible.double() @ (~self.members).to(possible.device).double().T == 0

    def finest(self, possible: Tensor) -> list[str | None]:
        """Each sample's class if only one is possible, or else its first atom that holds."""
        alone = possible & (possible.sum(1, keepdim=True) == 1)
        holds = torch.cat([alone, self.holding(possible), torch.ones_like(alone[:, :1])], 1).int()
        names = [*self.classes, *self.atoms, None]
        return [names[place] for place in holds.argmax(1).tolist()]
