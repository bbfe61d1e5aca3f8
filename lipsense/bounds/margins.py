"""From bounds on the differences of scores to bounds on the differences of probabilities."""

import torch
from torch import Tensor


def probability_margins(margins: Tensor) -> Tensor:
    """The least p[y] - p[j] under a softmax, from lower bounds [..., rivals] on s[y] - s[j].

    With u = exp(s - s[y]) it is (1 - u[j]) / (1 + sum(u)), which falls as u[j] grows. The other
    rivals dilute a lead, so there they are at their largest; they ease a deficit, so there at 0.
    """
    share = torch.nn.functional.pad(-margins, (1, 0)).softmax(-1)[..., :1]
    least = torch.where(margins > 0, -(-margins).expm1() * share, (margins / 2).tanh())
    return least.where(margins.isfinite().all(-1, keepdim=True), torch.nan)
