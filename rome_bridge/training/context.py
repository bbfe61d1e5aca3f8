"""What every training stage shares: the encoded training signals, and the training loop."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lipsense.backends import Recipe
from lipsense.data import Dataset, Split
from lipsense.devices import training_dtype
from lipsense.training.loop import optimise
from rome_bridge.channel import Channel, Reception, symbol_count
from rome_bridge.presets import Preset
from rome_bridge.threat import Threat

_LEAST_SIGNALS = 12_000  # a small training set is encoded several times, under augmentation


def autocast(device: torch.device) -> torch.autocast:
    """Residual networks train in bfloat16 where the hardware has it."""
    return torch.autocast(device.type, torch.bfloat16, training_dtype(device) == torch.bfloat16)


@dataclass(frozen=True)
class Signals(Dataset):
    """Encoded training images. Channel noise serves as their augmentation."""

    channel: Channel = field(default_factory=Channel)

    def augment(self, x: Tensor) -> Tensor:
        return self.channel.draw(x)["received"]


@dataclass
class TrainingContext:
    """Training on what one fixed encoder sends."""

    encoder: nn.Module
    images: Dataset
    channel: Channel
    threat: Threat
    preset: Preset
    device: torch.device

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.encoder(self.images.train.x[:1].to(self.device)).shape[1:])

    @functools.cached_property
    def signals(self) -> Signals:
        train = self.images.train
        copies = -(-_LEAST_SIGNALS // len(train))
        batches = (part.to(self.device) for _ in range(copies) for part in train.x.split(250))
        with torch.no_grad(), autocast(self.device), torch.random.fork_rng():
            torch.manual_seed(0)  # the same whichever stage asks first
            sent = [self.encoder(self.images.augment(part)).contiguous() for part in batches]
        split = Split(torch.cat(sent), train.y.repeat(copies).to(self.device))
        name, classes = self.images.name, self.images.classes
        return Signals(name, split, split[:0], classes, domain=None, channel=self.channel)

    @functools.cached_property
    def ceiling(self) -> float:
        """The highest PSR worth aiming at: past it, an expert gives up clean accuracy.

        It is 1 dB over the PSR that carries a typical class's mean halfway to the nearest other.
        """
        split = self.signals.train
        means = torch.stack([split.x[split.y == y].mean(0).flatten() for y in split.y.unique()])
        gap = torch.cdist(means, means).fill_diagonal_(torch.inf).amin(1).median() / 2
        return 1 + 10 * (gap.square() / symbol_count(split.x)).clamp(1e-6, 1).log10().item()

    def draw(self, count: int) -> tuple[Reception, Tensor]:
        """Random training signals through the channel, and their labels."""
        split = self.signals.train[torch.randint(len(self.signals.train), (count,))]
        return self.channel(split.x), split.y

    def fit(
        self,
        modules: Sequence[nn.Module],
        loss: Callable[[Reception, Tensor], Tensor],
        samples: int,
        label: str,
        untrained: bool = False,
    ) -> None:
        split = self.signals.train

        def loss_on(rows: Tensor, progress: float) -> Tensor:
            with autocast(self.device):
                return loss(self.channel(split.x[rows]), split.y[rows])

        groups = [(module.to(self.device), 1.0) for module in modules]
        rate = self.preset.learning_rate * (5 if untrained else 1)
        recipe = Recipe(samples, learning_rate=rate, warm_up=0.05)
        optimise(groups, loss_on, len(split), recipe, label=label)
