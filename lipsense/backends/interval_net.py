"""`interval-net`: a ReLU CNN with sparse weights, trained on its own interval bounds."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import lipkernels
from lipsense import team
from lipsense.backends.base import Backend, GoalAt, Recipe, Task
from lipsense.devices import training_dtype
from lipsense.layers import Affine
from lipsense.layers.linear import filled
from lipsense.threat import clip

# preset: (channels, kernel, stride) of each convolution, the dense width, training samples
_PRESETS = {
    "quick": ([(32, 4, 2), (64, 4, 2)], 256, 300_000),
    "standard": ([(32, 4, 2), (64, 4, 2)], 256, 3_000_000),
    "paper": ([(64, 3, 1), (64, 3, 1), (128, 4, 2), (128, 3, 1), (128, 3, 1)], 512, 12_000_000),
}
_RAMP = 0.3  # the share of training that the budget takes to reach its end
_CAP = 0.5  # a hopeless sample costs at most the inverse of this
_ROOT = 10 ** (1 / 3)  # sets the size of the weights' cube roots
_TWO_TONED = 0.75  # of the variance that black and white images of the same mean would have


class _Stage(nn.Module):
    """A dense or convolutional layer, batch normalisation and a ReLU, on channels-last boxes.

    Each weight is the cube of a parameter. That makes rows sparse, and so keeps boxes narrow.
    """

    moments: Tensor

    def __init__(self, shape: tuple[int, ...], stride: int = 1) -> None:
        """`shape` is [out, in] or [out, height, width, in]."""
        super().__init__()
        self.stride, self.padding = stride, (shape[1] - 1) // 2
        self.root = nn.Parameter(0.1 * _ROOT * torch.randn(shape))
        self.gain, self.bias = (
            nn.Parameter(torch.ones(shape[0])),
            nn.Parameter(torch.zeros(shape[0])),
        )
        self.register_buffer("moments", torch.eye(2)[1, :, None].repeat(1, shape[0]))

    def forward(self, centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        box = list(map(self._linear, (centre, radius), lipkernels.cubed(self.root, centre.dtype)))
        rows = (end.flatten(0, -2) for end in box)
        centre, radius = lipkernels.rectify_box(*rows, self._in_training, self.gain, self.bias)  # type: ignore[arg-type]
        return centre.view(box[0].shape), radius.view(box[0].shape)

    def plain(self, incoming: torch.Size) -> list[nn.Module]:
        """The same function in standard layers, on a channels-first input of this shape."""
        scale, shift = self._line(self.moments, self.gain, self.bias)
        weight = (self.root.pow(3).movedim(0, -1) * scale).movedim(-1, 0)
        if weight.ndim == 2:
            weight = weight.unflatten(1, (*incoming[1:], incoming[0])).movedim(-1, 1).flatten(1)
            dense = nn.Linear(weight.shape[1], len(weight), device="meta")
            return [nn.Flatten(), filled(dense, weight, shift), nn.ReLU()]
        outputs, size, _, inputs = weight.shape
        layer = nn.Conv2d(inputs, outputs, size, self.stride, self.padding, device="meta")
        return [filled(layer, weight.movedim(3, 1), shift), nn.ReLU()]

    def _linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if weight.ndim == 2:
            return F.linear(x.flatten(1), weight)
        first = x.movedim(3, 1), weight.movedim(3, 1)
        return F.conv2d(*first, None, self.stride, self.padding).movedim(1, 3)

    def _in_training(self, moments: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        moments = team.mean(moments)
        self.moments.lerp_(moments.detach(), 0.05)
        return self._line(moments, gain, bias)

    @staticmethod
    def _line(moments: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        # Keeping a hundredth of the squared mean stops the scale from magnifying bfloat16's error.
        scale = gain * (moments[1] - 0.99 * moments[0].square() + 1e-3).rsqrt()
        return torch.stack([scale, bias - moments[0] * scale])


def _gate(task: Task) -> tuple[float, float] | None:
    """Where nearly every value lies at an end of the domain, clipping eps from each end leaves
    those values out of the attacker's reach."""
    if task.domain is None:
        return None
    low, high = task.domain
    if task.std**2 < _TWO_TONED * (task.mean - low) * (high - task.mean):
        return None
    depth = min(max(task.eps, 0.3 * (high - low)), 0.45 * (high - low))
    return low + depth, high - depth


class IntervalNet(Backend):
    """Minimises a capped cross-entropy of the margins' lower bounds, while the budget ramps up.

    Only boxes pass through it, so a step costs two ordinary ones.
    """

    def __init__(self, task: Task) -> None:
        convolutions, width, samples = _PRESETS[task.preset]
        front, spread = nn.Sequential(), task.std
        if gate := _gate(task):
            front.append(nn.Hardtanh(*gate))
            spread *= (gate[1] - gate[0]) / (task.domain[1] - task.domain[0])  # type: ignore[index]
            mean = gate[0] + (task.mean - task.domain[0]) * spread / task.std  # type: ignore[index]
        front.append(Affine.normalise(mean if gate else task.mean, spread))
        recipe = Recipe(
            samples,
            128,
            0.02 * _ROOT,
            clip=5.0,
            weight_decay=0.015,
            warm_up=0.03,
            decay_vectors=False,
        )
        super().__init__(task, front, "interval", recipe)
        (channels, *sides), self.stages = task.input_shape, nn.Sequential()
        for outputs, size, stride in convolutions if len(sides) == 2 else ():
            if min(sides) >= size:
                self.stages.append(_Stage((outputs, size, size, channels), stride))
                channels, sides = outputs, [(s - 2 + size % 2) // stride + 1 for s in sides]
        self.stages.append(_Stage((width, channels * math.prod(sides))))
        self.head = nn.Linear(width, task.sensors)

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        eps, dtype = self.task.eps * min(progress / _RAMP, 1) ** 1.5, training_dtype(x.device)
        low, high = (
            self.network(clip(x + e, self.task.domain)).movedim(1, -1) for e in (-eps, eps)
        )
        form = {"dtype": dtype, "memory_format": torch.contiguous_format}
        centre, radius = ((end / 2).to(**form) for end in (high + low, high - low))
        for stage in self.stages:
            centre, radius = stage(centre, radius)
        logits = self.head(centre.float())
        goal = goal_at(logits)
        loss = (goal.matrix @ self.head.weight).abs() @ radius.float()[:, :, None]
        cap = _CAP * min(2 * progress, 1) + 1e-3
        return goal.cross_entropy(goal.margins(logits) - loss[:, :, 0], cap)

    @torch.no_grad()
    def finish(self, x: Tensor) -> nn.Module:
        network = nn.Sequential(*self.network)
        for stage in self.stages:
            network.extend(stage.plain(network(x[:1]).shape[1:]))  # type: ignore[operator]
        return network.append(self.head)
