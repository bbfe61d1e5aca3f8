"""The studies' settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lipsense.experiment.settings import Settings


@dataclass(frozen=True, kw_only=True)
class CodeSettings(Settings):
    length: Sequence[int] = (8, 12, 16)
    strings: int = 1000


@dataclass(frozen=True, kw_only=True)
class AttackedSettings(Settings):
    code: str = "rules"
    poison: float = 0.7


@dataclass(frozen=True, kw_only=True)
class WordSettings(Settings):
    preset: str = "standard"
    lexicon: Path | None = None
    fold: int = 0
    lexicon_digest: str | None = None  # the run fills it in, so that an edited list never resumes


@dataclass(frozen=True, kw_only=True)
class SumSettings(Settings):
    length: Sequence[int] = (2, 5)
    places: int = 1


@dataclass(frozen=True, kw_only=True)
class TrackSettings(Settings):
    frames: Sequence[int] = (1, 10)
    faults: Sequence[int] = (0, 1, 2, 3, 4)
    evidence: float = 1.0


@dataclass(frozen=True, kw_only=True)
class TableSettings:
    """`seconds` is an MNIST model's training time. A CIFAR-10 model gets twice as long."""

    mnist: str = "mnist"
    cifar: str = "cifar10"
    data_dir: Path = Path("data")
    tables: Sequence[int] = (1, 2, 3, 4)
    figure: bool = True
    backend: Sequence[str] = ()
    seconds: float = 180
    limit: int | None = None
    jobs: int = 1
    device: str | None = None
    out: Path = Path("runs/backend-tables")
