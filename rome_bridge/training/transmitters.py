"""Training the encoder: end to end as in the paper, in strong noise, or on a certified margin."""

import copy
import functools
import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lipsense.backends import Backend, Recipe
from lipsense.data import Dataset
from lipsense.errors import InputError
from lipsense.model import Classifier
from lipsense.reasoning.decision import Reasoner
from lipsense.training.loop import optimise
from lipsense.training.objective import Objective
from rome_bridge.channel import Channel
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.models.networks import Baseline, DecidingEncoder, Encoder, ResNet
from rome_bridge.models.recorded import Recorded
from rome_bridge.presets import BaselineSizes
from rome_bridge.training.context import TrainingContext, autocast

_LAST_SHARPNESS = 30.0
_MESSAGE_SNR_DB = 18.0  # of noise training: a whole message's energy over one symbol's noise
_TRUNK_SLOWDOWN = 30  # against the rate at which the baseline first trained


def untrained_baseline(data: Dataset, sizes: BaselineSizes) -> Baseline:
    if data.layout.symbols:
        given = Recorded.fitting(data.train.shape)
        return Baseline(given, ResNet(given.shape[0], sizes.expert_width, len(data.classes)))
    images = data.train.x
    if images.ndim != 4 or min(images.shape[2:]) < 4:
        raise InputError(f"the encoder needs images of at least 4 x 4 pixels: {images.shape[1:]}")
    std, mean = torch.std_mean(images)
    layout = sizes.stem, sizes.stages, sizes.rectified
    encoder = Encoder(images.shape[1], mean.item(), std.item() or 1.0, *layout)
    return Baseline(encoder, ResNet(sizes.stages[-1][0], sizes.expert_width, len(data.classes)))


def train_baseline(
    data: Dataset, channel: Channel, sizes: BaselineSizes, device: torch.device
) -> Baseline:
    """The encoder and G0, through the channel and with no jammer."""
    return _train(untrained_baseline(data, sizes), data, channel, sizes, device)


def noise_train(baseline: Baseline, context: TrainingContext) -> Baseline:
    """The baseline after a little more training, still with no jammer, in very strong noise.

    That moves the encoder's power from an image's details to what tells the classes apart.
    """
    sizes, symbols = context.preset.baseline, math.prod(context.shape) // 2
    short = replace(sizes, samples=sizes.samples // 10, learning_rate=0.375 * sizes.learning_rate)
    channel = Channel("awgn", _MESSAGE_SNR_DB - 10 * math.log10(symbols))
    start = copy.deepcopy(baseline).requires_grad_()
    return _train(start, context.images, channel, short, context.device)


def _train(
    baseline: Baseline, data: Dataset, channel: Channel, sizes: BaselineSizes, device: torch.device
) -> Baseline:
    split = data.train.to(device)
    baseline.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def loss_on(rows: Tensor, progress: float) -> Tensor:
        with autocast(device):
            received = channel(baseline.encoder(data.augment(split.x[rows]))).received
            return F.cross_entropy(baseline.classifier(received), split.y[rows])

    recipe = Recipe(sizes.samples, 128, sizes.learning_rate, weight_decay=0.05, warm_up=0.1)
    optimise([(baseline, 1)], loss_on, len(split), recipe, label="encoder")
    return baseline


def co_train(
    baseline: Baseline, expert: Backend, reasoner: Reasoner, context: TrainingContext
) -> DecidingEncoder:
    """The baseline, a bottleneck and a codebook, trained with `expert` on the expert's own loss."""
    device, data, recipe = context.device, context.images, expert.recipe
    encoder = DecidingEncoder(copy.deepcopy(baseline), context.shape, 1.0).to(device)
    split, objective = data.train.to(device), Objective(reasoner, device)

    def loss_on(rows: Tensor, progress: float) -> Tensor:
        with autocast(device):
            logits = encoder.logits(data.augment(split.x[rows]))
        encoder.sharpness = _LAST_SHARPNESS**progress
        # No receiver can undo the encoder's mistakes. Charging it for them would pull the codewords
        # of confusable classes together, so it learns to hear what was decided.
        decided = logits.argmax(1)
        # A sharp softmax passes rare, huge gradients, which would undo the layers before it.
        passed = (decided == split.y[rows])[:, None] * (0.1 / encoder.sharpness)
        received = context.channel(encoder.send(logits.detach().lerp(logits, passed))).received
        certified = expert.loss(received, functools.partial(objective, decided), progress)
        return certified + F.cross_entropy(logits, split.y[rows])

    slow = context.preset.baseline.learning_rate / _TRUNK_SLOWDOWN / recipe.learning_rate
    groups = [(expert, 1), (encoder.codebook, 1), (encoder.baseline, slow)]
    joint = Recipe(context.preset.co_training, 128, recipe.learning_rate, warm_up=0.1)
    optimise(groups, loss_on, len(split), joint, label="co-training")
    return encoder.eval()


def codeword_control(
    baseline: Baseline, shape: tuple[int, ...]
) -> tuple[DecidingEncoder, Ensemble]:
    """A transmitter that classifies and sends a corner of a simplex, and its correlator."""
    classes, values = baseline.classifier.classes, math.prod(shape)
    generator = torch.Generator().manual_seed(0)
    corners = nn.init.orthogonal_(torch.empty(classes, values), generator=generator)
    codewords = F.normalize(corners - corners.mean(0))
    encoder, correlator = DecidingEncoder(baseline, shape, None), nn.Linear(values, classes, False)
    encoder.codebook.weight.data, correlator.weight.data = codewords, codewords.clone()
    expert = Classifier(nn.Sequential(nn.Flatten(), correlator), input_shape=shape)
    return encoder.eval(), Ensemble([expert])
