"""The paper's multi-level perturbation detector."""

import torch
from torch import Tensor, nn

from rome_bridge.models.networks import Part, pooled_features


def lp_pool(probabilities: Tensor) -> Tensor:
    """[batch, experts, classes] -> each expert's l1 and l2 norms, largest and least (eq. 14)."""
    norms = [probabilities.norm(p, dim=2) for p in (1, 2)]
    return torch.cat([*norms, probabilities.amax(2), probabilities.amin(2)], 1)


def moments(signal: Tensor) -> Tensor:
    """[batch, 4]: the mean size and log power of the signal's positive and negative parts.

    Small networks in short runs do not find these by themselves, and then miss faint jammers.
    """
    parts = torch.stack([signal.flatten(1), -signal.flatten(1)], 1).relu()
    return torch.cat([parts.mean(2), (parts.square().mean(2) + 1e-3).log()], 1)


class PowerDetector(Part):
    """The received signal and the experts' probabilities -> a logit for each power level."""

    stored = ("channels", "width", "blocks", "levels")

    def __init__(self, channels: int, width: int, blocks: int, levels: int) -> None:
        super().__init__()
        self.channels, self.width, self.blocks, self.levels = channels, width, blocks, levels
        self.signal = pooled_features(channels, width, blocks)
        self.behaviour = nn.Sequential(nn.Linear(4 * levels, width), nn.ReLU())
        self.power = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, width), nn.ReLU())
        self.merge = nn.Linear(3 * width, levels)

    def forward(self, signal: Tensor, probabilities: Tensor) -> Tensor:
        signal = signal.float().contiguous(memory_format=torch.channels_last)
        streams = self.signal(signal), self.behaviour(lp_pool(probabilities.float()))
        return self.merge(torch.cat([*streams, self.power(moments(signal))], 1)).float()
