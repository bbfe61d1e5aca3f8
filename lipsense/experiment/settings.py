"""An experiment's settings, and the command-line options that set them."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    """One model is trained for each backend, eps and seed. Empty choices take their defaults."""

    norm: str
    dataset: str | None = None
    data_dir: Path = Path("data")
    backend: Sequence[str] = ()
    certifier: Sequence[str] = ()
    reasoning: Sequence[str] = ()
    rules: Path | None = None
    eps: Sequence[float] = ()
    preset: str = "quick"
    epochs: float | None = None
    seconds: float | None = None
    checkpoint: Path | None = None
    limit: int | None = None
    seed: Sequence[int] = (0,)
    validation: bool = False
    device: str | None = None
    out: Path | None = None


def budget(text: str) -> float:
    """0.1 or 8/255."""
    try:
        top, _, bottom = text.partition("/")
        value = float(top) / float(bottom) if "/" in text else float(top)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a budget such as 0.1 or 8/255")
    return value


def show_budget(eps: float) -> str:
    """The shortest exact spelling, which is n/255 for budgets given that way."""
    steps = Fraction(eps * 255).limit_denominator(1)
    spellings = [repr(float(eps)).removesuffix(".0"), f"{steps}/255"]
    return min((text for text in spellings if budget(text) == eps), key=len)


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def count(text: str) -> int:
    positive(text)
    return int(text)


def parse_settings(norm: str, description: str | None, argv: Sequence[str] | None) -> Settings:
    parser = argparse.ArgumentParser(description=description, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add(
        "--dataset",
        metavar="NAME_OR_PATH",
        help="mnist-5k (default, offline), mnist, "
        "fashion-mnist, cifar10, or a folder with train/ and test/ class folders; a checkpoint defaults to its own",
    )
    add("--data-dir", type=Path, metavar="DIR", help="torchvision's root (default: data)")
    add(
        "--backend",
        nargs="+",
        metavar="NAME",
        help="linf-dist, sortnet, sortnet-head, groupsort, cnn-ibp, "
        "cnn-crown-ibp, cnn-cap, cnn-smoothing, or package.module:factory",
    )
    add(
        "--certifier",
        nargs="+",
        metavar="NAME",
        type=str.lower,
        help="radius, interval, ibp, "
        "crown-ibp, cap, crown, alpha-crown or smoothing (default: the backend's own)",
    )
    add(
        "--reasoning",
        nargs="+",
        choices=["none", "lagrangian", "exact"],
        help="the rows to report (default: all that are affordable)",
    )
    add("--rules", type=Path, metavar="FILE", help="a rule file in Alchemy syntax")
    add(
        "--eps",
        nargs="+",
        type=budget,
        metavar="E",
        help="budgets such as 0.1 or 8/255, for "
        "pixels in [0, 1] (default: 0.1, or the checkpoint's)",
    )
    add("--preset", choices=["quick", "standard", "paper"], help="model size and training length")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--epochs", type=positive, metavar="N", help="train for this many epochs")
    length("--seconds", type=positive, metavar="S", help="train each model for this long")
    add("--checkpoint", type=Path, metavar="FILE", help="certify this model, and skip training")
    add("--limit", type=count, metavar="N", help="use a fixed random subset of N test images")
    add("--seed", nargs="+", type=int, metavar="N", help="several give a mean and a spread")
    add("--validation", action="store_true", help="test on a sixth of the training set, to tune")
    add("--device", metavar="DEV", help="cpu, cuda, cuda:1, ... (default: cuda if there is one)")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="where results go (default: a new folder in runs/); the same command resumes there",
    )
    return Settings(norm, **vars(parser.parse_args(argv)))
