"""Projected gradient descent against the whole pipeline, sensors and reasoning together."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.layers import Smoothed
from lipsense.model import as_classifier, best_class
from lipsense.network import CHUNK
from lipsense.schema import Schema
from lipsense.threat import GivenUnits, Threat, check_budget, per_sample

# A maximum passes its gradient to one input, so distance layers lend that of an lp norm instead.
_POWERS = (16.0, 32.0, 64.0, 256.0)
_MOMENTUM = 0.7
_FARTHEST = 1e15  # the length of a longer step could overflow
_KEPT_BYTES = 1 << 29
_SPHERE = Threat("l2")


class Target(Protocol):
    """Class scores, and a stand-in for them that grows more faithful as p rises."""

    def __call__(self, x: Tensor) -> Tensor: ...

    def surrogate(self, x: Tensor, p: float) -> Tensor: ...


def _outside(scores: Tensor, allowed: Tensor) -> Tensor:
    """Boolean [batch]: the model abstains, or predicts a class that is not allowed."""
    best = best_class(scores)
    return (best < 0) | ~allowed.gather(1, best.clamp_min(0)[:, None])[:, 0]


def _allowed(y: Tensor, classes: int, count: int) -> Tensor:
    """Boolean [batch, classes], from such a tensor or from each sample's class."""
    if y.dtype == torch.bool and y.shape == (count, classes) and bool(y.any(1).all()):
        return y.clone()
    if y.shape != (count,) or bool(((y < 0) | (y >= classes)).any()):
        raise InputError(
            f"y must hold one class from 0 to {classes - 1} a sample, or a Boolean row that marks "
            "at least one"
        )
    return y.long()[:, None] == torch.arange(classes, device=y.device)


def _descend(
    model: Target,
    x: Tensor,
    allowed: Tensor,
    target: Tensor | None,
    start: Tensor,
    threat: Threat,
    eps: Tensor,
    steps: int,
) -> tuple[Tensor, Tensor]:
    """One run. Returns the last points, and which of them the real model gets wrong."""
    points, point, velocity = start.clone(), start, torch.zeros_like(start)
    rows, fooled = torch.arange(len(x), device=x.device), allowed.new_zeros(len(x))
    project = threat.projector(x, eps)
    # Near its boundary, a smoothed model's answer takes thousands of draws.
    layers = model.modules() if isinstance(model, nn.Module) else ()
    checks_each_step = not any(isinstance(layer, Smoothed) for layer in layers)
    for step in range(steps):
        with torch.enable_grad():
            leaf = point.detach().requires_grad_()
            scores = model.surrogate(leaf, _POWERS[step * len(_POWERS) // steps])
            own = scores.where(allowed[rows], -torch.inf).amax(1, keepdim=True)
            rivals = scores.masked_fill(allowed[rows], -torch.inf) - own
            gain = rivals.amax(1) if target is None else rivals.gather(1, target[rows, None])
            gradient = torch.autograd.grad(gain.sum(), leaf)[0].nan_to_num()
        if checks_each_step and (suspect := rivals.amax(1) >= 0).any():
            fooled[rows[suspect]] = _outside(model(point[suspect]), allowed[rows[suspect]])
        if (done := fooled[rows]).any():
            points[rows[done]] = point[done]
            rows, point, velocity, gradient = (t[~done] for t in (rows, point, velocity, gradient))
            if not len(rows):
                return points, fooled
            project = threat.projector(x[rows], eps[rows])
        if threat.domain:  # pushing against the domain's edge would waste an l2 budget
            low, high = threat.domain
            room = (point - low).sign_().clamp_min_(0), (high - point).sign_().clamp_min_(0)
            gradient = gradient.clamp_max(0).mul_(room[0]).addcmul_(gradient.relu_(), room[1])
        velocity.mul_(_MOMENTUM).add_(_SPHERE.steepest(gradient))
        length = eps[rows].to(x.dtype) * (0.02 + (1 + math.cos(math.pi * step / steps)) / 2)
        point = project(point.addcmul(per_sample(length, x), threat.steepest(velocity)))
    points[rows], fooled[rows] = point, _outside(model(point), allowed[rows])
    return points, fooled


def _chunk_size(model: Target, x: Tensor) -> int:
    """How many samples to attack at once, by the activations that one keeps for its gradient."""
    kept = [x[:1].nbytes]

    def count(tensor: Tensor) -> None:
        kept.append(tensor.nbytes * (not tensor.is_leaf))

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda _: x):
        model.surrogate(x[:1].clone().requires_grad_(), _POWERS[0])
    return max(1, min(CHUNK, _KEPT_BYTES // sum(kept)))


def _lead(scores: Tensor, allowed: Tensor) -> Tensor:
    """How far the best class that is not allowed is ahead of the best one that is."""
    return scores.masked_fill(allowed, -torch.inf).amax(1) - scores.where(allowed, -torch.inf).amax(
        1
    )


def _worst_rows(model: Target, x: Tensor, allowed: Tensor, schema: Schema) -> Tensor:
    """Of the rows that each of a table's rows stands for, the one nearest to a wrong answer.

    It tries each case at the corner that the gradient points to. A row whose answer is wrong
    already is left as it is.
    """
    scores = model(filled := schema.filled(x))
    is_wrong = _outside(scores, allowed)
    worst, lead = filled.where(~is_wrong[:, None], x), _lead(scores, allowed)
    rows = (schema.is_open(x) & ~is_wrong).nonzero()[:, 0]
    numeric = torch.tensor(schema.numeric, device=x.device)
    for cases in schema.cases(x, rows):
        for lower, upper, places in cases.split(CHUNK):
            owner = rows[places]
            with torch.enable_grad():
                centre = lower.lerp(upper, 0.5).requires_grad_()
                gain = _lead(model.surrogate(centre, _POWERS[0]), allowed[owner])
                corner = upper.where(torch.autograd.grad(gain.sum(), centre)[0] > 0, lower)
            points = corner.where(numeric | (lower == upper), filled[owner])
            found = _lead(model(points), allowed[owner]).nan_to_num(torch.inf)
            lead.scatter_reduce_(0, owner, found, "amax")
            best = (found == lead[owner]).nonzero()[:, 0]
            last = torch.full_like(lead, -1, dtype=torch.long)
            last.scatter_reduce_(0, owner[best], best, "amax")  # one of several equal leads
            worst[last >= 0] = points[last[last >= 0]]
    return worst


def search(
    model: Target,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    eps: Tensor,
    *,
    steps: int = 40,
    restarts: int = 5,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """`pgd` on any target and threat, with a float64 budget for each sample."""
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(seed)
        x, eps = x.detach().clone(), eps.clamp_max(_FARTHEST)
        scores = model(x)
        y, given = _allowed(y, scores.shape[1], len(x)), x
        if threat.schema and threat.schema.is_open(x).any():
            scores = model(x := _worst_rows(model, x, y, threat.schema))
        with torch.random.fork_rng():
            size = _chunk_size(model, x) if len(x) > 1 else 1
        found, fooled = x.clone(), _outside(scores, y)
        closest, rivals = scores.masked_fill(y, -torch.inf).argsort(1, descending=True), (~y).sum(1)
        for restart in range(restarts):
            for rows in filter(len, (~fooled & (rivals > 0)).nonzero()[:, 0].split(size)):
                start, target, reach = x[rows], None, eps[rows]
                if restart:
                    target = closest[rows, (restart - 1) % rivals[rows]]
                    noise = threat.steepest(torch.randn_like(start)) * torch.rand_like(start)
                    start = threat.project(start + per_sample(reach, x) * noise, start, reach)
                points, won = _descend(model, x[rows], y[rows], target, start, threat, reach, steps)
                found[rows[won]], fooled[rows] = points[won], won
    return (found if x is given else found.where(per_sample(fooled, x), given)), fooled


def pgd(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    norm: str | Threat = "linf",
    eps: float = 0.0,
    *,
    units: GivenUnits = None,
    category_changes: int | None = None,
    **effort: Any,
) -> tuple[Tensor, Tensor]:
    """Look within eps of x for inputs that `model` does not classify as y.

    y holds each sample's class, or is Boolean [batch, classes] and marks the classes that will do.
    Returns the inputs found (x where there is none), and a Boolean [batch] that marks them. There
    are `restarts` = 5 runs of `steps` = 40, under `seed` = 0. The first starts at x; each later one
    starts at random and aims at the next closest class. `units` and `category_changes` are as in
    `certify`. On a table, the runs start from the worst choice of categories and missing cells.
    """
    eps = check_budget(eps)
    with torch.backends.cudnn.flags(enabled=False):  # its rounding hinders only a certificate
        model = as_classifier(model, x)
    model.check_inputs(model.filled(x))
    budgets = x.new_full((len(x),), eps, dtype=torch.float64)
    threat = model.threat(norm, x, units, category_changes=category_changes)
    return search(model, x, y, threat, budgets, **effort)
