"""Networks that turn a random trigger into a jamming signal, without seeing the victim's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rome_bridge.models.networks import Part, Stages, convolution, residual_blocks


class PowerAnticipation(nn.Module):
    """Rescales channels, given their means and the intended jamming power (equation 8)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.calibrate = nn.Sequential(
            nn.Linear(channels + 1, channels), nn.ReLU(), nn.Linear(channels, channels)
        )

    def forward(self, features: Tensor, power: Tensor) -> Tensor:
        gains = self.calibrate(torch.cat([power[:, None], features.mean((2, 3))], 1))
        low, high = gains.amin(1, keepdim=True), gains.amax(1, keepdim=True)
        return features * ((gains - low) / (high - low + 1e-6))[..., None, None]


class Generator(Part):
    """With `anticipates` this is the APG. Without, it is the PG or the PGM, by its training."""

    stored = ("trigger", "stem", "stages", "anticipates")

    def __init__(
        self, trigger: Sequence[int], stem: int, stages: Stages, anticipates: bool
    ) -> None:
        super().__init__()
        self.trigger, self.stem, self.stages, self.anticipates = trigger, stem, stages, anticipates
        self.start = nn.Sequential(*convolution(trigger[0], stem))
        self.blocks = nn.ModuleList(residual_blocks(stem, stages))
        widths = [channels for channels, blocks, _ in stages for _ in range(blocks)]
        self.anticipation = nn.ModuleList(map(PowerAnticipation, widths if anticipates else []))

    def forward(self, amplitude: Tensor) -> Tensor:
        """A direction for each of these jamming amplitudes."""
        trigger = torch.randn(len(amplitude), *self.trigger, device=amplitude.device)
        features = self.start(trigger.contiguous(memory_format=torch.channels_last))
        power = 8 * amplitude.float() - 4  # spreads -15 to -1 dB over about -3 to 3
        for index, block in enumerate(self.blocks):
            features = features.relu()
            change = block.get_submodule("branch")(features)
            if self.anticipates:
                change = self.anticipation[index](change, power)
            features = change + block.get_submodule("shortcut")(features)
        return features.float()
