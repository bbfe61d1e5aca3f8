"""`interval-net`: a ReLU network with sparse weights, trained on its own interval bounds."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import lipkernels
from lipsense import distributed
from lipsense.backends.base import Backend, GoalAt, Recipe, Task
from lipsense.devices import training_dtype
from lipsense.layers import Affine
from lipsense.layers.linear import filled
from lipsense.threat import clip

Convolutions = list[tuple[int, int, int, bool]]  # channels, kernel, stride, whether it max-pools
_GREY: Convolutions = [(32, 4, 2, False), (64, 4, 2, False)]
_COLOUR: Convolutions = [(32, 4, 2, False), (128, 4, 2, True)]
_LARGE = [(64, 3, 1, False)] * 2 + [(128, 4, 2, False)] + [(128, 3, 1, False)] * 2
# preset: the convolutions for grey and for colour images, the dense width, training samples
_PRESETS = {
    "quick": (_GREY, _COLOUR, 256, 300_000),
    "standard": (_GREY, _COLOUR, 384, 2_000_000),
    "paper": (_LARGE, _LARGE, 512, 12_000_000),
}
_BATCH, _RATE = 128, 0.06
_SLOWER = 0.06  # at the full rate, biases and gains would switch most units off for good
_HEAD_SCALE = 0.12  # the head's weights share the hidden layers' large rate
_RAMP = 0.2  # the share of training that the budget takes to reach its end
_CAP = 0.5  # a hopeless sample costs at most the inverse of this
_TWO_TONED = 0.75  # of the variance that black and white images of the same mean would have
_GATE = 0.3  # of the domain's width


class _Stage(nn.Module):
    """A dense or convolutional layer, batch normalisation and a ReLU, on channels-last boxes.

    Each weight is the signed square of a parameter. That makes rows sparse, and boxes narrow.
    """

    moments: Tensor

    def __init__(self, shape: tuple[int, ...], stride: int = 1, pools: bool = False) -> None:
        """`shape` is [out, in] or [out, height, width, in]."""
        super().__init__()
        self.stride, self.padding, self.pools = stride, (shape[1] - 1) // 2, pools
        self.root, ones = nn.Parameter(0.1 * torch.randn(shape)), torch.ones(shape[0])
        self.gain, self.bias = nn.Parameter(ones.clone()), nn.Parameter(0 * ones)
        self.register_buffer("moments", torch.stack([0 * ones, ones]))

    def forward(self, centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        signed, size = lipkernels.signed_square(self.root, centre.dtype)
        centre, radius = self._linear(centre, signed), self._linear(radius, size)
        rows = centre.flatten(0, -2), radius.flatten(0, -2)
        box = lipkernels.rectify_box(*rows, self._in_training, self.gain, self.bias)
        centre, radius = (end.view(centre.shape) for end in box)
        if not self.pools:
            return centre, radius
        ends = ((centre + sign * radius).movedim(3, 1) for sign in (-1, 1))
        low, high = (F.max_pool2d(end, 2).movedim(1, 3) for end in ends)
        return (high + low) / 2, (high - low) / 2

    def plain(self, incoming: torch.Size) -> list[nn.Module]:
        """The same function in standard layers, on a channels-first input of this shape."""
        scale, shift = self._line(self.moments, self.gain, self.bias)
        weight = ((self.root * self.root.abs()).movedim(0, -1) * scale).movedim(-1, 0)
        if weight.ndim == 2:
            weight = weight.unflatten(1, (*incoming[1:], incoming[0])).movedim(-1, 1).flatten(1)
            dense = nn.Linear(weight.shape[1], len(weight), device="meta")
            return [nn.Flatten(), filled(dense, weight, shift), nn.ReLU()]
        outputs, size, _, inputs = weight.shape
        layer = nn.Conv2d(inputs, outputs, size, self.stride, self.padding, device="meta")
        pool = [nn.MaxPool2d(2)] if self.pools else []
        return [filled(layer, weight.movedim(3, 1), shift), *pool, nn.ReLU()]

    def _linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if weight.ndim == 2:
            return F.linear(x.flatten(1), weight)
        first = x.movedim(3, 1), weight.movedim(3, 1)
        return F.conv2d(*first, None, self.stride, self.padding).movedim(1, 3)

    def _in_training(self, moments: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        moments = distributed.mean(moments)
        self.moments.lerp_(moments.detach(), 0.05)
        return self._line(moments, gain, bias)

    @staticmethod
    def _line(moments: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        # Keeping a hundredth of the squared mean stops the scale from magnifying bfloat16's error.
        scale = gain * (moments[1] - 0.99 * moments[0].square() + 1e-3).rsqrt()
        return torch.stack([scale, bias - moments[0] * scale])


def _front(task: Task) -> tuple[nn.Sequential, float]:
    """The fixed first layers, and the budget to train on.

    Where nearly every value lies at an end of the domain, clipping both ends puts those values out
    of the attacker's reach. A small budget then gains from training on a little more.
    """
    low, high = task.domain or (-math.inf, math.inf)
    if task.std**2 < _TWO_TONED * (task.mean - low) * (high - task.mean):
        return nn.Sequential(Affine.normalise(task.mean, task.std)), task.eps
    share = task.eps / (high - low)
    depth = min(max(share, _GATE), 0.45) * (high - low)
    kept = 1 - 2 * depth / (high - low)
    normalise = Affine.normalise(low + depth + (task.mean - low) * kept, task.std * kept)
    budget = task.eps * (1 + max(_GATE - share, 0))
    return nn.Sequential(nn.Hardtanh(low + depth, high - depth), normalise), budget


class IntervalNet(Backend):
    """Minimises a capped cross-entropy of the margins' lower bounds, while the budget ramps up.

    Only boxes pass through it, so a step costs two ordinary ones. Vectors get no convolutions.
    """

    def __init__(self, task: Task) -> None:
        grey, colour, width, samples = _PRESETS[task.preset]
        decay = 2 * _BATCH / (_RATE * samples)  # weights are forgotten about once over the run
        recipe = Recipe(
            samples,
            _BATCH,
            _RATE,
            clip=5,
            weight_decay=decay,
            warm_up=0.03,
            linear_tail=0.6,
            vector_share=_SLOWER,
        )
        front, self.budget = _front(task)
        super().__init__(task, front, "interval", recipe)
        (channels, *sides), self.stages = task.input_shape, nn.Sequential()
        for outputs, size, stride, pools in (colour if channels == 3 else grey) * (len(sides) == 2):
            if min(sides) >= size:
                self.stages.append(_Stage((outputs, size, size, channels), stride, pools))
                sides = [((side - 2 + size % 2) // stride + 1) // (1 + pools) for side in sides]
                channels = outputs
        self.stages.append(_Stage((width, channels * math.prod(sides))))
        self.head = nn.Linear(width, task.sensors)
        self.head.weight.data /= _HEAD_SCALE

    def loss(self, x: Tensor, goal_at: GoalAt, progress: float) -> Tensor:
        eps, dtype = self.budget * min(progress / _RAMP, 1) ** 1.5, training_dtype(x.device)
        ends = (self.network(clip(x + reach, self.task.domain)) for reach in (-eps, eps))
        low, high = (end.movedim(1, -1).contiguous() for end in ends)
        centre, radius = ((end / 2).to(dtype) for end in (high + low, high - low))
        for stage in self.stages:
            centre, radius = stage(centre, radius)
        weight = self.head.weight * _HEAD_SCALE
        goal = goal_at(logits := F.linear(centre.float(), weight, self.head.bias))
        loss = goal.dense_loss(weight, radius.float())
        return goal.cross_entropy(goal.margins(logits) - loss, _CAP * min(2 * progress, 1) + 1e-3)

    @torch.no_grad()
    def finish(self, x: Tensor) -> nn.Module:
        network = nn.Sequential(*self.network)
        for stage in self.stages:
            network.extend(stage.plain(network(x[:1]).shape[1:]))  # type: ignore[operator]
        head = nn.Linear(self.head.in_features, self.head.out_features, device="meta")
        return network.append(filled(head, self.head.weight * _HEAD_SCALE, self.head.bias))
