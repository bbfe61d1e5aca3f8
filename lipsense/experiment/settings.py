"""An experiment's settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

READING = ("label", "ignore", "features", "size", "mode", "budgets", "domain", "shift", "flip")
TABLE_READING = ("attributes", "categories", "category_changes")  # only in `Settings`


@dataclass(frozen=True, kw_only=True)
class Options:
    """What every experiment takes. Empty choices take their defaults."""

    dataset: str | None = None
    data_dir: Path = Path("data")
    backend: Sequence[str] = ()
    certifier: Sequence[str] = ()
    rules: Path | None = None
    preset: str = "quick"
    epochs: float | None = None
    checkpoint: Path | None = None
    limit: int | None = None
    seed: Sequence[int] = (0,)
    validation: bool = False
    device: str | None = None
    out: Path | None = None
    label: str | None = None
    ignore: Sequence[str] = ()
    features: Sequence[str] = ()
    size: tuple[int, ...] | None = None
    mode: str | None = None
    budgets: str | None = None
    domain: Sequence[float] | None = None
    shift: int | None = None
    flip: bool = False
    weights: Path | None = None

    def __post_init__(self) -> None:
        for name in {"backend", "certifier", "seed", "eps"} & vars(self).keys():  # drop repeats
            object.__setattr__(self, name, list(dict.fromkeys(getattr(self, name))))


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """One model is trained for each backend, eps and seed. With `train_eps`, all eps share one."""

    norm: str = ""
    eps: Sequence[float] = ()
    train_eps: float | None = None
    eps_only: bool = False
    reasoning: Sequence[str] = ()
    attack: str = "pgd"
    sigma: float | None = None
    draws: int | None = None
    seconds: float | None = None
    regions: tuple[int, ...] | None = None
    decision: str | None = None
    learn_weights: bool = False
    classes: Sequence[str] = ()
    attributes: Sequence[str] = ()
    categories: Sequence[str] = ()
    category_changes: int | None = None

    def trained_at(self, eps: float) -> float:
        """The training budget of the model that is certified at eps."""
        return eps if self.train_eps is None else self.train_eps
