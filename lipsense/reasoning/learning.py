"""Learning the weights of soft formulas by maximum likelihood."""

import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.reasoning.knowledge_base import KnowledgeBase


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
