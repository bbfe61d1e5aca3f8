"""Secret random unitary matrices, which both ends of a link apply to a message's symbols."""

import secrets
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rome_bridge.channel import as_signal, as_symbols


@dataclass(frozen=True)
class Scrambler:
    """An independent Haar-distributed unitary for each row of one batch. Make one for each batch.

    A unitary is k Householder reflections of shrinking length, after k random phases (Stewart,
    1980), so it costs k^2 operations and is never stored. Rows are numbered from the batch's start.
    """

    key: int = field(default_factory=lambda: secrets.randbits(128), repr=False)

    def scramble(self, signal: Tensor) -> Tensor:
        """U s, for signals or complex symbols [batch, ...]."""
        return self._apply([signal], inverse=False)[0]

    def descramble(self, signal: Tensor) -> Tensor:
        """The inverse of `scramble`."""
        return self._apply([signal], inverse=True)[0]

    def descramble_all(self, signals: list[Tensor]) -> list[Tensor]:
        """`descramble` for several batches of one shape, sooner than one at a time."""
        return self._apply(signals, inverse=True)

    def _directions(self, step: int, rows: int, length: int, like: Tensor) -> Tensor:
        """Complex [rows, length]: uniformly random unit vectors, the same for one key and step."""
        normal = np.random.default_rng([self.key, step]).standard_normal((rows, length, 2))
        drawn = torch.view_as_complex(torch.from_numpy(normal).to(like.device))
        return drawn / torch.linalg.vector_norm(drawn, dim=1, keepdim=True)

    def _apply(self, signals: list[Tensor], inverse: bool) -> list[Tensor]:
        symbols = torch.stack([as_symbols(as_signal(each).double()) for each in signals], 1)
        rows, _, count = symbols.shape
        if not rows:
            return signals
        phases = self._directions(count, rows, count, symbols).sgn()[:, None]
        symbols = symbols if inverse else symbols * phases
        for step in range(count) if inverse else reversed(range(count)):
            mirror = self._directions(step, rows, count - step, symbols)
            mirror[:, 0] += mirror[:, 0].sgn()  # it takes the first axis to the drawn direction
            mirror /= torch.linalg.vector_norm(mirror, dim=1, keepdim=True)
            tail = symbols[..., step:]
            tail -= 2 * (tail @ mirror.conj()[..., None]) * mirror[:, None]
        symbols = symbols * phases.conj() if inverse else symbols
        pairs = zip(symbols.unbind(1), signals, strict=True)
        return [
            (each if like.is_complex() else as_signal(each)).reshape(like.shape).to(like)
            for each, like in pairs
        ]
