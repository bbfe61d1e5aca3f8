"""A trained system, from the image to the class."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from lipsense.data.arrays import is_iq
from lipsense.errors import InputError
from lipsense.io.metadata import Origin, checked, is_text
from lipsense.model import check_range, check_shape
from lipsense.network import CHUNK
from lipsense.threat import Domain
from rome_bridge.channel import paired
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.models.networks import Part


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


@dataclass(frozen=True, kw_only=True)
class LinkMetadata(Origin):
    """A link's origin, the range of its inputs, and the channel and jammer of its training."""

    domain: Domain = (0.0, 1.0)
    channel: str | None = checked(is_text)
    snr_db: float | None = checked(_is_number)
    subcarriers: int = 1
    estimate_mse: float = 0.0
    threat: str | None = checked(is_text)
    encoder: str | None = None  # how it was trained, such as "frozen"
    expert_seconds: float | None = checked(_is_number)  # the experts' part of `train_seconds`


class Link(Part):
    """An encoder and its receiver. `metadata` records how they were made."""

    stored = ("encoder", "receiver", "input_shape", "classes", "settings")

    def __init__(
        self,
        encoder: nn.Module,
        receiver: Ensemble,
        input_shape: Sequence[int],
        classes: Sequence[str],
        settings: Mapping[str, Any] | LinkMetadata,
    ) -> None:
        super().__init__()
        self.encoder, self.receiver, self.metadata = encoder, receiver, LinkMetadata.read(settings)
        self.input_shape, self.classes = tuple(input_shape), list(classes)
        self.eval()

    @property
    def settings(self) -> Mapping[str, Any]:
        """`metadata` as a model file stores it. It is read-only."""
        return MappingProxyType(self.metadata.as_dict())

    def train(self, mode: bool = True) -> "Link":
        return super().train(False)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Images in [0, 1], or symbols as complex [N, T] or I/Q [N, 2, T] -> the signal to send."""
        images = self.checked_inputs(images)
        with torch.autocast(images.device.type, enabled=False):
            return torch.cat([self.encoder(part) for part in images.float().split(CHUNK)])

    def checked_inputs(self, given: Tensor) -> Tensor:
        """What the encoder takes. Symbols in any of their forms get `input_shape`."""
        if isinstance(given, Tensor):
            if given.is_complex() or (is_iq(given.shape) and len(self.input_shape) == 3):
                given = paired(given)[..., None, None]
            values = math.prod(self.input_shape)
            forms = (values, 1, 1), (1, values // 2, 2)  # in which data sets hold symbols
            takes_symbols = self.metadata.layout.symbols or self.input_shape in forms
            if takes_symbols and given.shape[1:] in forms:
                given = given.reshape(-1, *self.input_shape)
        check_shape(given, self.input_shape, self.metadata.domain)
        check_range(given, self.metadata.domain)
        peaks = given.flatten(1).abs().amax(1)
        if self.metadata.domain is None and ((peaks > 0) & (peaks.log10().abs() > 30)).any():
            raise InputError("a link computes in float32, so scale each sample to 1e-30 to 1e30")
        return given
