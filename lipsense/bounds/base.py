"""The one call shape of every certifier."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from lipsense.network.precision import OWN, Precision
from lipsense.specification import ROUNDOFF, LogitBounds
from lipsense.threat import Threat


class Certifier(ABC):
    """Bounds a frozen network's logits over a threat, as they are computed in `precision`.

    `set_up` refuses a network that it cannot bound.
    """

    confidence: float | None = None  # None for a proof
    affine = False  # whether each lower bound falls in a straight line with the budget
    batch_size = 500
    search_steps = 48  # bounds that the search for a sample's radius may spend

    def __init__(
        self, network: nn.Sequential, example: Tensor, threat: Threat, precision: Precision = OWN
    ) -> None:
        self.network, self.threat, self.precision, units = network, threat, precision, threat.units
        self.largest_unit = 1.0 if units is None else units.max().item() * (1 + ROUNDOFF)
        self.set_up(example)

    @abstractmethod
    def set_up(self, example: Tensor) -> None:
        """The work that serves every sample shaped like `example`."""

    def prepare(self, x: Tensor, logits: Tensor) -> Tensor:
        """What `bounds` needs to know of each sample, whatever the budget. Within `Regions` only
        an `affine` certifier is asked."""
        return x

    @abstractmethod
    def bounds(self, prepared: Tensor, eps: Tensor) -> LogitBounds:
        """The logits within eps[b], a float64 [batch], of each prepared sample."""
