"""What an attacker may do to several inputs."""

from collections.abc import Mapping
from dataclasses import dataclass

from lipsense.errors import InputError, listing
from lipsense.structured.structure import Structure
from lipsense.threat import Threat, check_budget

Eps = float | Mapping[str, float]


@dataclass(frozen=True)
class Budget:
    """Input i may change by eps * scales[i] in `norm`, and any `faults` inputs without bound.

    If `shared`, eps bounds the l2 norm of all the scaled changes together.
    """

    norm: str
    eps: float
    scales: list[float]
    shared: bool
    faults: int

    @classmethod
    def of(cls, structure: Structure, norm: str, eps: Eps, shared: bool, faults: int) -> "Budget":
        """Budgets by name become the scales of an eps of 1."""
        threat, scales = Threat(norm, faults=faults), [1.0] * len(structure.inputs)
        if faults and structure.limit is None:
            raise InputError(
                "one arbitrary input can outvote all others, so certifying against faults needs a "
                "Structure with a limit"
            )
        if isinstance(eps, Mapping):
            if set(eps) != set(structure.inputs):
                raise InputError(f"eps needs a budget for each of {listing(structure.inputs)}")
            scales = [check_budget(eps[name]) for name in structure.inputs]
            eps = 1.0
        # In l-infinity, one budget for all inputs together is that budget for each.
        return cls(threat.norm, check_budget(eps), scales, shared and norm == "l2", int(faults))
