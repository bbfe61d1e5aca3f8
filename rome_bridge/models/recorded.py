"""Symbols that lipsense did not make: recordings, or the output of the user's own encoder."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from lipsense.data import Dataset, Split
from lipsense.data.spool import collect
from lipsense.errors import InputError
from rome_bridge.channel import has_rows, normalise_power, paired
from rome_bridge.models.networks import Part

_SIDE, _MOST_CHANNELS = 8, 64


class Recorded(Part):
    """Stands in for an encoder. It only scales each sample to unit power, and gives it `shape`."""

    stored = ("shape",)

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = shape

    @classmethod
    def fitting(cls, shape: tuple[int, ...]) -> "Recorded":
        """A flat run of symbols is folded, in order, into a few small planes for convolutions."""
        if shape[1:] != (1, 1):
            return cls(shape)
        symbols = shape[0] // 2
        width = max(n for n in range(1, _SIDE + 1) if symbols % n == 0)
        height = max(n for n in range(1, _SIDE + 1) if symbols // width % n == 0)
        channels = shape[0] // (height * width)
        folded = (
            (channels, height, width)
            if channels <= _MOST_CHANNELS
            else (2, symbols // width, width)
        )
        return cls((1, shape[0], 1) if has_rows(folded) else folded)  # it would pass for I and Q

    def forward(self, symbols: Tensor) -> Tensor:
        return normalise_power(symbols.reshape(-1, *self.shape))


@torch.no_grad()
def encoded(data: Dataset, encoder: nn.Module, device: torch.device) -> Dataset:
    """The same labels, with what `encoder` sends for each sample."""

    def signals(split: Split) -> Iterator[np.ndarray]:
        for x in split.chunks():
            try:
                sent = encoder(x.to(device, torch.float32))
            except (RuntimeError, TypeError) as error:
                raise InputError(f"the encoder cannot take {list(x.shape)}: {error}") from None
            if not isinstance(sent, Tensor) or sent.shape[:1] != x.shape[:1]:
                raise InputError("the encoder must return one tensor, with a row for each sample")
            signal = paired(sent).float()
            yield (signal if signal.ndim == 4 else signal.flatten(1)[..., None, None]).cpu().numpy()

    train, test = (
        Split(collect(signals(split), "the encoder's output").x, split.y)
        for split in (data.train, data.test)
    )
    layout = replace(data.layout, symbols=True)
    return replace(data, train=train, test=test, shift=0, flip=False, domain=None, layout=layout)
