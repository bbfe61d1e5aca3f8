"""Learning the weights of soft formulas by maximum likelihood."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.io.files import read_text
from lipsense.reasoning.knowledge_base import KnowledgeBase
from lipsense.reasoning.syntax import Source


def learn_weights(
    kb: KnowledgeBase, observed: Tensor, logits: Tensor | None = None, *, prior: float = 10.0
) -> KnowledgeBase:
    """The rules with the weights that make `observed` likeliest, given the sensors' `logits`.

    `observed` is [batch, atoms] of 1, 0 and NaN for unknown. A normal prior with the standard
    deviation `prior` keeps the weight of a formula that always holds finite.
    """
    if not len(weights := kb.weights.requires_grad_()) or not prior > 0:
        raise InputError("learning needs a soft formula and a positive prior")
    logits = logits.detach() if isinstance(logits, Tensor) else logits
    if len(broken := kb.log_likelihood(observed, logits).isinf().nonzero()):
        raise InputError(f"observation {int(broken[0])} breaks a hard rule or the evidence")
    optimiser = torch.optim.LBFGS(
        [weights], max_iter=500, tolerance_change=1e-13, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        fit = kb.log_likelihood(observed, logits, weights=weights).sum().cpu()
        value = ((weights / prior).square().sum() / 2 - fit) / max(1, len(observed))
        value.backward()
        return value

    optimiser.step(loss)
    return kb.with_weights(weights.detach())


def learn_from_evidence(rules: Path, evidence: Path, predicted: Sequence[str]) -> str:
    """The rule text whose weights best predict these predicates' evidence from the rest.

    The evidence is one whole world: every atom that it does not make true is false.
    """
    declarations = Source.parse(read_text(rules), str(rules), "rules").of_kind("bare")
    closed = [str(statement.children[0].children[0]) for statement in declarations]
    kb = KnowledgeBase.read(rules, [], evidence=evidence, closed_world=closed)
    predicates = [atom.partition("(")[0] for atom in kb.atoms]
    if missing := set(predicted) - set(predicates):
        raise InputError(f"the rules have no predicate {min(missing)}")
    world = [kb.program.known.get(atom, False) for atom in range(len(kb.atoms))]
    lines = (
        "?" * (predicate in predicted) + atom if true or predicate in predicted else f"!{atom}"
        for atom, predicate, true in zip(kb.atoms, predicates, world, strict=True)
    )
    asked = KnowledgeBase.parse(kb.text, [], evidence="\n".join(lines), source=str(rules))
    observed = torch.tensor([[world[kb.index(atom)] for atom in asked.atoms]])
    return learn_weights(asked, observed).text
