"""AutoAttack (Croce and Hein, 2020), as the package `pyautoattack` runs it."""

from typing import Any

import torch
from torch import Tensor, nn

from lipsense.errors import InputError
from lipsense.layers import Smoothed
from lipsense.model import Classifier, as_classifier
from lipsense.threat import Threat, check_budget

_NORMS = {"linf": "Linf", "l2": "L2"}
_POWER = 256.0  # distance layers lend the gradient of this norm, as in PGD's last steps
_TARGETS = 9
_BATCH_VALUES, _BATCH = 1 << 20, 250


def check_autoattack(model: Classifier, x: Tensor, threat: Threat) -> Any:
    """The package's attack class. Refuses what it is not defined for."""
    if x.ndim != 4 or threat.units is not None:
        raise InputError("AutoAttack needs images, with one budget for every pixel")
    if any(isinstance(layer, Smoothed) for layer in model.modules()):
        raise InputError("AutoAttack needs a model that draws no noise, and this one is smoothed")
    try:
        from pyautoattack import AutoAttack
    except ImportError:
        raise InputError("AutoAttack needs: pip install 'lipsense[autoattack]'") from None
    return AutoAttack


def _standard(kind: Any, scores: Any, classes: int, **options: Any) -> Any:
    """The standard version, without the losses that need more classes than there are."""
    attack = kind(scores, version="standard", **options)
    attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = min(_TARGETS, classes - 1)
    if classes < 4:
        attack.attacks_to_run = ["apgd-ce", *["apgd-dlr"] * (classes == 3), "fab-t", "square"]
    return attack


@torch.inference_mode(False)
@torch.no_grad()
def autoattack(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    norm: str | Threat = "linf",
    eps: float = 0.0,
    *,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """`pgd`'s call and result, by AutoAttack. x holds images, and y each one's class.

    Each input that it finds is pulled into the budget, and counts only if the model itself then
    gets it wrong.
    """
    eps = check_budget(eps)
    with torch.backends.cudnn.flags(enabled=False):  # its rounding hinders only a certificate
        target = as_classifier(model, x)
    target.check_inputs(x)
    threat, x = target.threat(norm, x, None), x.detach().clone()
    kind, classes = check_autoattack(target, x, threat), target(x[:1]).shape[1]
    if y.shape != (len(x),) or bool(((y < 0) | (y >= classes)).any()):
        raise InputError(f"y must hold one class from 0 to {classes - 1} a sample")
    found, fooled = x.clone(), target.predict(x) != y
    if not (eps and len(rows := (~fooled).nonzero()[:, 0])):
        return found, fooled
    # It searches [0, 1], which here stands for the domain, or for all that the budget can reach.
    low, high = threat.domain or (x.min().item() - eps, x.max().item() + eps)
    width = high - low or 1.0

    def scores(points: Tensor) -> Tensor:
        raw = (points.to(x.dtype) * width + low).contiguous()
        return target.surrogate(raw, _POWER).float().clamp(-1e30, 1e30)

    with torch.random.fork_rng():
        options = {"norm": _NORMS[threat.norm], "eps": eps / width, "device": x.device}
        points, _ = _standard(kind, scores, classes, seed=seed, **options).run_standard_evaluation(
            ((x[rows] - low) / width).float().contiguous(),
            y[rows].long(),
            batch_size=max(1, min(_BATCH, _BATCH_VALUES // x[0].numel())),
        )
    points = threat.project((points.double() * width + low).nan_to_num(), x[rows], eps)
    won = target.predict(points) != y[rows]
    found[rows[won]], fooled[rows] = points[won], won
    return found, fooled
