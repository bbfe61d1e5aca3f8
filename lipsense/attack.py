"""Projected gradient descent against the whole pipeline, sensors and reasoning together."""

import math

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.model import CHUNK, Classifier, as_classifier
from lipsense.network import run_surrogate
from lipsense.threat import check_budget, per_sample, project

# A maximum passes its gradient to one input, so distance layers lend that of an lp norm instead.
_POWERS = (16.0, 32.0, 64.0, 256.0)
_MOMENTUM = 0.7


def _unit(direction: Tensor, norm: str) -> Tensor:
    """The step of length 1 that goes furthest along `direction`."""
    if norm == "linf":
        return direction.sign()
    direction = direction / per_sample(direction.flatten(1).abs().amax(1), direction).clamp_min(
        1e-30
    )
    return direction / per_sample(direction.flatten(1).norm(dim=1), direction).clamp_min(1e-30)


def _descend(
    model: Classifier,
    x: Tensor,
    y: Tensor,
    target: Tensor | None,
    start: Tensor,
    norm: str,
    eps: float,
    steps: int,
) -> tuple[Tensor, Tensor]:
    """One run. Returns the last points, and which of them the real model gets wrong."""
    points, velocity = start.clone(), torch.zeros_like(start)
    rows, fooled = torch.arange(len(x), device=x.device), torch.zeros_like(y, dtype=torch.bool)
    for step in range(steps):
        with torch.enable_grad():
            point = points[rows].requires_grad_()
            p = _POWERS[step * len(_POWERS) // steps]
            scores = model.decide(run_surrogate(model.network, point, p))
            own = y[rows, None]
            rivals = scores.scatter(1, own, -torch.inf) - scores.gather(1, own)
            gain = rivals.amax(1) if target is None else rivals.gather(1, target[rows, None])
            gradient = torch.autograd.grad(gain.sum(), point)[0].nan_to_num()
        suspects = rows[rivals.amax(1) >= 0]
        fooled[suspects] = model(points[suspects]).argmax(1) != y[suspects]
        rows, gradient = rows[~fooled[rows]], gradient[~fooled[rows]]
        if not len(rows):
            break
        if model.domain:  # pushing against the domain's edge would waste an l2 budget
            low, high = model.domain
            gradient = gradient * torch.where(gradient > 0, points[rows] < high, points[rows] > low)
        velocity[rows] = _MOMENTUM * velocity[rows] + _unit(gradient, "l2")
        length = eps * (0.02 + (1 + math.cos(math.pi * step / steps)) / 2)
        moved = points[rows] + length * _unit(velocity[rows], norm)
        points[rows] = project(moved, x[rows], norm, eps, model.domain)
    fooled[rows] = model(points[rows]).argmax(1) != y[rows]
    return points, fooled


def pgd(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    norm: str = "linf",
    eps: float = 0.0,
    *,
    steps: int = 40,
    restarts: int = 5,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """Look within eps of x for inputs that `model` does not classify as y.

    Returns the inputs found (x where there is none), and a Boolean [batch] that marks them. The
    first run starts at x; each later one starts at random and aims at the next closest class.
    """
    check_budget(norm, eps)
    model = as_classifier(model)
    model.check_inputs(x)
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(seed)
        x, y = x.detach().clone(), y.long().clone()
        scores = model(x)
        if y.shape != (len(x),) or bool(((y < 0) | (y >= scores.shape[1])).any()):
            raise InputError(f"y must hold one class from 0 to {scores.shape[1] - 1} a sample")
        found, fooled = x.clone(), scores.argmax(1) != y
        closest = scores.scatter(1, y[:, None], -torch.inf).argsort(1, descending=True)[:, :-1]
        for restart in range(restarts):
            for rows in (~fooled).nonzero()[:, 0].split(CHUNK) if not fooled.all() else ():
                start, target = x[rows], None
                if restart:
                    target = closest[rows, (restart - 1) % closest.shape[1]]
                    noise = eps * _unit(torch.randn_like(start), norm) * torch.rand_like(start)
                    start = project(start + noise, start, norm, eps, model.domain)
                points, won = _descend(model, x[rows], y[rows], target, start, norm, eps, steps)
                found[rows[won]], fooled[rows] = points[won], won
    return found, fooled
