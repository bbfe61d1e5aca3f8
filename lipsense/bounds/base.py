"""The one call shape of every certifier."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from lipsense.specification import LogitBounds
from lipsense.threat import Domain


class Certifier(ABC):
    """Bounds a frozen network's logits. The constructor refuses a network that it cannot bound."""

    confidence: float | None = None  # None for a proof
    affine = False  # whether each lower bound falls in a straight line with the budget
    batch_size = 500
    search_steps = 24  # bounds that the search for a sample's radius may spend

    def __init__(self, network: nn.Sequential, example: Tensor, norm: str, domain: Domain) -> None:
        self.network, self.norm, self.domain = network, norm, domain

    def prepare(self, x: Tensor, logits: Tensor) -> Tensor:
        """What `bounds` needs to know of each sample, whatever the budget."""
        return x

    @abstractmethod
    def bounds(self, prepared: Tensor, eps: Tensor) -> LogitBounds:
        """The logits within eps[b], a float64 [batch], of each prepared sample."""
