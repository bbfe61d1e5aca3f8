"""Which rules put the predicted class ahead of its closest rival."""

import collections
import math
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from lipsense.reasoning.columns import CERTAIN
from lipsense.reasoning.decision import Reasoner

_NOTICEABLE = 1e-6


def deciding_rules(
    reasoner: Reasoner,
    logits: Tensor,
    winners: Tensor,
    rivals: Tensor,
    doubted: Collection[str] = (),
) -> list[list[tuple[int, float]]]:
    """For each sample, the lines of the rule file that favour the winner, with their log odds.

    It compares each class's most probable world. A soft rule gives its weight for each grounding
    that only the winner's world satisfies. A hard rule that would break if the rival took the
    winner's place gives the logits of the sensors that it ties to the class, or infinity for a
    table's column. A line that names one of the `doubted` sensors is left out.
    """
    kb, interface = reasoner.kb, reasoner.interface
    z = kb.spread(interface.evidence(kb, logits) if interface else logits).cpu()
    won, lost = (torch.zeros_like(z) for _ in range(2))
    for worlds, classes in (won, winners.cpu()), (lost, rivals.cpu()):
        for y in classes.unique().tolist():
            worlds[classes == y] = kb.tree.infer(
                z[classes == y], reasoner.worlds[y], max_product=True
            )[1]
    # An atom without a sensor follows the class, so it is swapped with it.
    swaps = [*map(kb.index, reasoner.class_atoms), *set(range(len(kb.atoms))) - set(kb.columns)]
    swapped, evidence = won.clone(), (z * (won - lost)).numpy()
    swapped[:, swaps], evidence[:, swaps] = lost[:, swaps], 0
    evidence[evidence > CERTAIN / 2 if reasoner.ties else False] = math.inf
    signs = [(2 * worlds - 1).numpy().astype(np.int8).T for worlds in (won, lost, swapped)]
    odds: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros(len(z)))
    unsure = set(map(kb.index, doubted))
    left_out = {rule.line for rule in kb.program.rules if rule.formula.atoms & unsure}
    for rule in (rule for rule in kb.program.rules if rule.line not in left_out):
        ours, theirs, instead = (rule.formula.truth(world.__getitem__) > 0 for world in signs)
        if rule.weight is None:
            odds[rule.line] += np.where(instead, 0, evidence[:, sorted(rule.formula.atoms)].sum(1))
        else:
            odds[rule.line] += kb.program.weights[rule.weight] * (1.0 * ours - theirs)
    shares = ([(line, float(each[row])) for line, each in odds.items()] for row in range(len(z)))
    return [sorted((s for s in row if s[1] > _NOTICEABLE), key=lambda s: -s[1]) for row in shares]
