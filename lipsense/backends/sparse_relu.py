"""The ReLU network with sparse weights that the bound-trained backends share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import lipkernels
from lipsense import distributed
from lipsense.backends.base import Backend, GoalAt, Recipe, Task
from lipsense.devices import training_dtype
from lipsense.layers.linear import filled
from lipsense.specification import Goal
from lipsense.threat import clip

Convolutions = Sequence[tuple[int, int, int, bool]]  # channels, kernel, stride, if it max-pools
LARGE = [(64, 3, 1, False)] * 2 + [(128, 4, 2, False)] + [(128, 3, 1, False)] * 2
_BATCH = 128
_SLOWER = 0.06  # at the full rate, biases and gains would switch most units off for good
_HEAD_SCALE = 0.12  # the head's weights share the hidden layers' large rate


class Stage(nn.Module):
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
        """A radius without axes is that of an l2 ball."""
        signed, size = lipkernels.signed_square(self.root, centre.dtype)
        centre = self.linear(centre, signed)
        radius = self.reach(radius, size).expand_as(centre)
        rows = centre.flatten(0, -2), radius.flatten(0, -2)
        box = lipkernels.rectify_box(*rows, self._in_training, self.gain, self.bias)
        centre, radius = (end.view(centre.shape) for end in box)
        if not self.pools:
            return centre, radius
        ends = ((centre + sign * radius).movedim(3, 1) for sign in (-1, 1))
        low, high = (F.max_pool2d(end, 2).movedim(1, 3) for end in ends)
        return (high + low) / 2, (high - low) / 2

    def normalised(self, centre: Tensor) -> tuple[Tensor, Tensor]:
        """The ReLU's input, and the weight with the batch normalisation's scale in it."""
        signed = lipkernels.signed_square(self.root, centre.dtype)[0]
        rows = (centre := self.linear(centre, signed)).flatten(0, -2).float()
        moments = torch.stack([rows.mean(0), rows.square().mean(0)])
        scale, shift = self._in_training(moments, self.gain, self.bias)
        weight = signed * scale.to(signed.dtype).view(-1, *[1] * (signed.ndim - 1))
        return shift.addcmul(rows, scale).view(centre.shape).to(centre.dtype), weight

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if weight.ndim == 2:
            return F.linear(x.flatten(1), weight)
        first = x.movedim(3, 1), weight.movedim(3, 1)
        return F.conv2d(*first, None, self.stride, self.padding).movedim(1, 3)

    def transposed(self, rows: Tensor, weight: Tensor, incoming: Sequence[int]) -> Tensor:
        """The transpose of `linear`, for a layer whose samples have the `incoming` shape."""
        if weight.ndim == 2:
            return (rows @ weight).view(-1, *incoming)
        rest = [(side + 2 * self.padding - weight.shape[1]) % self.stride for side in incoming[:2]]
        first = rows.movedim(3, 1), weight.movedim(3, 1)
        return F.conv_transpose2d(*first, None, self.stride, self.padding, rest).movedim(1, 3)

    def reach(self, radius: Tensor, size: Tensor) -> Tensor:
        """How far `linear` can move over a box or a ball, from the weights' absolute values."""
        return self.linear(radius, size) if radius.ndim else radius * size.flatten(1).norm(dim=1)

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

    def _in_training(self, moments: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        moments = distributed.mean(moments)
        self.moments.lerp_(moments.detach(), 0.05)
        return self._line(moments, gain, bias)

    @staticmethod
    def _line(moments: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        # Keeping a hundredth of the squared mean stops the scale from magnifying bfloat16's error.
        scale = gain * (moments[1] - 0.99 * moments[0].square() + 1e-3).rsqrt()
        return torch.stack([scale, bias - moments[0] * scale])


def sparse_recipe(samples: int, rate: float = 0.06) -> Recipe:
    decay = 2 * _BATCH / (rate * samples)  # weights are forgotten about once over the run
    return Recipe(
        samples,
        _BATCH,
        rate,
        clip=5,
        weight_decay=decay,
        warm_up=0.03,
        linear_tail=0.6,
        vector_share=_SLOWER,
    )


class SparseRelu(Backend):
    """A fixed `front`, convolutions, one hidden dense layer of this `width`, and a dense head.

    Vectors get no convolutions.
    """

    def __init__(
        self,
        task: Task,
        front: nn.Sequential,
        convolutions: Convolutions,
        width: int,
        certifier: str,
        recipe: Recipe,
    ) -> None:
        super().__init__(task, front, certifier, recipe)
        (channels, *sides), stages = task.input_shape, []
        for outputs, size, stride, pools in convolutions if len(sides) == 2 else ():
            if min(sides) >= size:
                stages.append(Stage((outputs, size, size, channels), stride, pools))
                sides = [((side - 2 + size % 2) // stride + 1) // (1 + pools) for side in sides]
                channels = outputs
        self.stages = nn.Sequential(*stages, Stage((width, channels * math.prod(sides))))
        self.head = nn.Linear(width, task.sensors)
        self.head.weight.data /= _HEAD_SCALE

    @property
    def stage_list(self) -> list[Stage]:
        return [stage for stage in self.stages if isinstance(stage, Stage)]

    @property
    def head_weight(self) -> Tensor:
        return self.head.weight * _HEAD_SCALE

    def box(self, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The channels-last centre and radius, behind the front, of the inputs within eps of x."""
        ends = (self.network(clip(x + reach, self.task.domain)) for reach in (-eps, eps))
        low, high = (end.movedim(1, -1).contiguous() for end in ends)
        centre, radius = (
            (end / 2).to(training_dtype(x.device)) for end in (high + low, high - low)
        )
        return centre, radius

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features.float(), self.head_weight, self.head.bias)

    def interval_margins(
        self, centre: Tensor, radius: Tensor, goal_at: GoalAt
    ) -> tuple[Goal, Tensor]:
        """The goal, and its margins' lower bounds by interval propagation."""
        for stage in self.stages:
            centre, radius = stage(centre, radius)
        goal = goal_at(logits := self.logits(centre))
        return goal, goal.margins(logits) - goal.dense_loss(self.head_weight, radius.float())

    @torch.no_grad()
    def finish(self, x: Tensor) -> nn.Module:
        network = nn.Sequential(*self.network)
        for stage in self.stage_list:
            network.extend(stage.plain(network(x[:1]).shape[1:]))
        head = nn.Linear(self.head.in_features, self.head.out_features, device="meta")
        return network.append(filled(head, self.head_weight, self.head.bias))
