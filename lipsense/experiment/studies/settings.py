"""The studies' settings."""

from collections.abc import Sequence
from dataclasses import dataclass

from lipsense.experiment.settings import Settings


@dataclass(frozen=True, kw_only=True)
class CodeSettings(Settings):
    length: Sequence[int] = (8, 12, 16)
    strings: int = 1000


@dataclass(frozen=True, kw_only=True)
class AttackedSettings(Settings):
    code: str = "rules"
    poison: float = 0.7
