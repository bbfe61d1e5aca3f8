"""`cnn-smoothing`: a CNN trained under Gaussian noise, then smoothed (Cohen et al., 2019)."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval

from lipsense.backends.base import Backend, GoalAt, Recipe, Task
from lipsense.devices import training_dtype
from lipsense.errors import InputError
from lipsense.layers import Affine, MajorityVote, Smoothed

# preset: each 3 x 3 convolution's channels and stride, the dense width, training samples, and noise
# draws for each certificate
_PRESETS = {
    "quick": ([(12, 2), (24, 2)], 128, 400_000, 1000),
    "standard": ([(24, 2), (64, 2), (128, 2)], 256, 2_000_000, 1000),
    "paper": ([(64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1)], 512, 6_000_000, 100_000),
}


def noise_level(task: Task) -> float:
    """A thousand draws certify at most 2.46 sigma, and a small budget can bear more noise."""
    radius = task.eps * (math.sqrt(math.prod(task.input_shape)) if task.norm == "linf" else 1)
    sigma = 0.4 * radius + 0.5 * math.sqrt(radius * task.std)
    return min(max(sigma, 0.1 * task.std), 12 * task.std)  # more would hide every input


class Smoothing(Backend):
    """Votes on the class. Under further rules each sensor votes by its sign, so each then trains as
    a binary classifier too."""

    def __init__(self, task: Task) -> None:
        if len(task.input_shape) != 3 or min(task.input_shape[1:]) < 4:
            raise InputError(f"a CNN needs images of at least 4 x 4 pixels, got {task.input_shape}")
        convolutions, width, samples, self.draws = _PRESETS[task.preset]
        self.sigma, (inputs, *sides) = noise_level(task), task.input_shape
        network = nn.Sequential(Affine.normalise(task.mean, math.hypot(task.std, self.sigma)))
        for channels, stride in convolutions:
            convolution = nn.Conv2d(inputs, channels, 3, stride, padding=1, bias=False)
            network.extend([convolution, nn.BatchNorm2d(channels), nn.ReLU()])
            inputs, sides = channels, [-(-side // stride) for side in sides]
        hidden = nn.Linear(inputs * math.prod(sides), width, bias=False)
        network.extend([nn.Flatten(), hidden, nn.BatchNorm1d(width), nn.ReLU()])
        network.append(nn.Linear(width, task.sensors))
        recipe = Recipe(samples, 128, 5e-3, weight_decay=0.1, warm_up=0.03, linear_tail=0.6)
        super().__init__(task, network, "smoothing", recipe)

    def _noisy(self, x: Tensor) -> Tensor:
        return (x + self.sigma * torch.randn_like(x)).contiguous(memory_format=torch.channels_last)

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        is_halved = training_dtype(x.device) == torch.bfloat16
        with torch.autocast(x.device.type, torch.bfloat16) if is_halved else nullcontext():
            logits = self.network(self._noisy(x)).float()
        goal = goal_at(logits)
        loss = goal.cross_entropy(goal.margins(logits))
        if self.task.exclusive:
            return loss
        # Unweighted, the sensor of a rare atom would hardly ever fire, and its vote would be lost.
        rate = goal.truth.mean(0).clamp(0.05, 0.95)
        balance = ((1 - rate) / rate).sqrt()
        votes = nn.functional.binary_cross_entropy_with_logits
        return loss + 4 * votes(logits, goal.truth, pos_weight=balance)

    def finish(self, x: Tensor) -> nn.Module:
        """Folds each batch normalisation into its layer, since a certificate runs them often."""
        if len(x) > 1:  # one sample has no statistics
            batches = map(self._noisy, x.tensor_split(max(1, len(x) // 500)))
            torch.optim.swa_utils.update_bn(batches, self.network)
        base: list[nn.Module] = []
        for layer in self.network:
            if isinstance(layer, nn.BatchNorm2d):
                base[-1] = fuse_conv_bn_eval(base[-1], layer)  # type: ignore[type-var]
            elif isinstance(layer, nn.BatchNorm1d):
                base[-1] = fuse_linear_bn_eval(base[-1], layer)  # type: ignore[type-var]
            else:
                base.append(layer)
        vote = MajorityVote if self.task.exclusive else Smoothed
        return vote(nn.Sequential(*base), self.sigma, samples=self.draws)
