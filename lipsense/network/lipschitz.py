"""How far a layer can stretch a change of its input."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

SPARE = 1 + 2.0**-30  # covers the float64 sums that compute a constant


def largest(tensor: Tensor | None) -> float:
    """The largest magnitude, or 0 for no tensor."""
    return 0.0 if tensor is None else torch.stack(tensor.aminmax()).abs().max().item()


@dataclass(frozen=True)
class LipschitzBound:
    """Proven Lipschitz constants between norms, for a layer with `outputs` values a sample.

    Each output is a sum of terms whose magnitudes add up to at most linf * max|x| + `offset`.
    Where terms can cancel, `terms` is the gain of the layer with all its weights made positive.
    """

    linf: float
    l2: float
    l2_to_linf: float
    outputs: int
    offset: float = 0.0
    terms: "LipschitzBound | None" = None

    @classmethod
    def uniform(cls, slope: float, outputs: int, offset: float = 0.0) -> "LipschitzBound":
        """For a layer whose outputs each depend on one input of their own."""
        return cls(slope, slope, slope, outputs, offset)

    def stretch(self, linf: Tensor, l2: Tensor) -> tuple[Tensor, Tensor]:
        """Both norms of the output's change, from both norms of the input's."""
        linf = torch.minimum(linf * self.linf, l2 * self.l2_to_linf) * SPARE
        whole = linf * (math.sqrt(self.outputs) * SPARE)
        return linf, torch.minimum(l2 * self.l2 * SPARE, whole)
