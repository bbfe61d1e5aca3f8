"""Which rules put the predicted class ahead of its closest rival."""

import collections

import numpy as np
import torch
from torch import Tensor

from lipsense.reasoning.decision import Reasoner

_NOTICEABLE = 1e-6


def deciding_rules(
    reasoner: Reasoner, logits: Tensor, winners: Tensor, rivals: Tensor
) -> list[list[tuple[int, float]]]:
    """For each sample, the lines of the rule file that favour the winner, with their log odds.

    It compares each class's most probable world. A soft rule gives its weight for each grounding
    that only the winner's world satisfies. A hard rule that would break if the rival took the
    winner's place gives the logits of the sensors that it ties to the class.
    """
    kb, interface = reasoner.kb, reasoner.interface
    z = kb.spread(interface.evidence(kb, logits) if interface else logits).cpu()
    won, lost = (torch.zeros_like(z) for _ in range(2))
    for worlds, classes in (won, winners.cpu()), (lost, rivals.cpu()):
        for y in classes.unique().tolist():
            worlds[classes == y] = kb.tree.infer(
                z[classes == y], reasoner.worlds[y], max_product=True
            )[1]
    class_atoms = [kb.index(atom) for atom in reasoner.class_atoms]
    swapped, evidence = won.clone(), (z * (won - lost)).numpy()
    swapped[:, class_atoms], evidence[:, class_atoms] = lost[:, class_atoms], 0
    signs = [(2 * worlds - 1).numpy().astype(np.int8).T for worlds in (won, lost, swapped)]
    odds: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros(len(z)))
    for rule in kb.program.rules:
        ours, theirs, instead = (rule.formula.truth(world.__getitem__) > 0 for world in signs)
        if rule.weight is None:
            odds[rule.line] += ~instead * evidence[:, sorted(rule.formula.atoms)].sum(1)
        else:
            odds[rule.line] += kb.program.weights[rule.weight] * (1.0 * ours - theirs)
    shares = ([(line, float(each[row])) for line, each in odds.items()] for row in range(len(z)))
    return [sorted((s for s in row if s[1] > _NOTICEABLE), key=lambda s: -s[1]) for row in shares]
