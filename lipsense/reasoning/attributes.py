"""The learned sensors that are not classes, and what they should read on labelled samples."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lipsense.reasoning.decision import Reasoner
from lipsense.reasoning.naming import Headings

_NOTICEABLE = 1e-6  # of a rule's weight


def _preferred(reasoner: Reasoner, y: int, atoms: np.ndarray) -> np.ndarray:
    """The sign of each atom in the most probable worlds of class y, or 0 where they differ."""
    tree, found = reasoner.kb.tree, []
    zero = torch.zeros(len(atoms), len(reasoner.kb.atoms), dtype=torch.float64)
    for value in True, False:
        allowed = np.stack([reasoner.worlds[y] & tree.given(atom, value) for atom in atoms])
        found.append(tree.total(zero, allowed, max_product=True).numpy())
    return np.sign(found[0] - found[1]) * (np.abs(found[0] - found[1]) > _NOTICEABLE)


class Attributes:
    """`atoms` names them, and `sensors` has their logits' columns. A value is a sign: 1 for true,
    -1 for false and 0 for unknown.

    `labelled` names the attributes that the data has labels for. `implied` [classes, attributes]
    is what the rules say of each class. Where some class has no sensor, the other classes' sensors
    must mean their names too, so they count as attributes.
    """

    def __init__(self, reasoner: Reasoner, labelled: Sequence[str] = ()) -> None:
        kb, classes = reasoner.kb, set(reasoner.class_atoms)
        learned = [atom for atom in kb.sensors if atom not in reasoner.tied]
        self.atoms = [atom for atom in learned if atom not in classes]
        self.labels = Headings(labelled).match(self.atoms) if labelled else {}
        if self.atoms and reasoner.class_sensors is None:
            self.atoms = learned
        self.sensors = [kb.sensors.index(atom) for atom in self.atoms]
        numbers = np.array([kb.index(atom) for atom in self.atoms], int)
        implied = reasoner.settled[:, numbers].astype(np.int8)
        # Soft rules on a column say nothing of a class until the column is known.
        for y, row in enumerate(implied if len(kb.weights) and not reasoner.tied else ()):
            if not row.all():
                row[row == 0] = _preferred(reasoner, y, numbers[row == 0])
        self.implied = torch.from_numpy(implied)

    def own_values(self, labels: np.ndarray) -> Tensor:
        """[batch, attributes], on the CPU, from the data's labels alone."""
        found = np.zeros((len(labels), len(self.atoms)), np.int8)
        places = [self.atoms.index(atom) for atom in self.labels]
        found[:, places] = labels[:, list(self.labels.values())]
        return torch.from_numpy(found)

    def values(self, y: Tensor, labels: np.ndarray | None = None) -> Tensor:
        """[batch, attributes]: each sample's own label, or else its class's value."""
        implied = self.implied.to(y.device)[y]
        if labels is None:
            return implied
        own = self.own_values(labels).to(y.device, non_blocking=True)
        return own.where(own != 0, implied)

    def accuracies(self, logits: Tensor, values: Tensor) -> dict[str, dict[str, float | None]]:
        """For each attribute with a known value: how often its logit has that sign, the mean of
        this over true and false samples, and the share of the commoner value."""
        right, found = logits[:, self.sensors] * values > 0, {}
        for atom, hits, signs in zip(self.atoms, right.T.double(), values.T, strict=True):
            if sides := [side for sign in (1, -1) if len(side := hits[signs == sign])]:
                count, means = sum(map(len, sides)), [side.mean().item() for side in sides]
                found[atom] = {
                    "accuracy": hits.sum().item() / count,
                    "balanced": sum(means) / 2 if len(means) == 2 else None,
                    "majority": max(map(len, sides)) / count,
                }
        return found
