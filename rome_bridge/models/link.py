"""A trained system, from the image to the class."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lipsense.model import check_range, check_shape
from lipsense.network import CHUNK
from rome_bridge.channel import as_signal
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.models.networks import Part


class Link(Part):
    """An encoder and its receiver. `settings` records how they were made."""

    stored = ("encoder", "receiver", "input_shape", "classes", "settings")

    def __init__(
        self,
        encoder: nn.Module,
        receiver: Ensemble,
        input_shape: Sequence[int],
        classes: Sequence[str],
        settings: dict[str, Any],
    ) -> None:
        super().__init__()
        self.encoder, self.receiver, self.settings = encoder, receiver, settings
        self.input_shape, self.classes = tuple(input_shape), list(classes)
        self.eval()

    def train(self, mode: bool = True) -> "Link":
        return super().train(False)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Images in [0, 1], or a recording's symbols -> the signal to send."""
        if isinstance(images, Tensor) and images.is_complex():
            images = as_signal(images)[..., None, None]
        domain = self.settings.get("domain", (0, 1))
        check_shape(images, self.input_shape, domain)
        check_range(images, domain)
        with torch.autocast(images.device.type, enabled=False):
            return torch.cat([self.encoder(part) for part in images.float().split(CHUNK)])
