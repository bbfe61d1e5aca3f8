"""An experiment's settings, and the command-line options that set them."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any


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


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """One model is trained for each backend, eps and seed."""

    norm: str
    eps: Sequence[float] = ()
    reasoning: Sequence[str] = ()
    seconds: float | None = None
    regions: tuple[int, ...] | None = None
    decision: str | None = None
    learn_weights: bool = False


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


def grid(text: str) -> tuple[int, ...]:
    return tuple(map(count, text.lower().split("x")))


_OPTIONS: dict[str, dict[str, Any]] = {
    "--dataset": {
        "metavar": "NAME_OR_PATH",
        "help": "mnist-5k (default, offline), mnist, fashion-mnist, cifar10, or a folder with "
        "train/ and test/ class folders; a checkpoint defaults to its own",
    },
    "--data-dir": {"type": Path, "metavar": "DIR", "help": "torchvision's root (default: data)"},
    "--backend": {
        "nargs": "+",
        "metavar": "NAME",
        "help": "linf-dist, sortnet, sortnet-head, groupsort, cnn-ibp, cnn-crown-ibp, cnn-cap, "
        "cnn-smoothing, or package.module:factory",
    },
    "--certifier": {
        "nargs": "+",
        "metavar": "NAME",
        "type": str.lower,
        "help": "radius, interval, ibp, crown-ibp, cap, crown, alpha-crown or smoothing "
        "(default: the backend's own)",
    },
    "--rules": {"type": Path, "metavar": "FILE", "help": "a rule file in Alchemy syntax"},
    "--preset": {"choices": ["quick", "standard", "paper"], "help": "model size, training length"},
    "--epochs": {"type": positive, "metavar": "N", "help": "train for this many epochs"},
    "--checkpoint": {"type": Path, "metavar": "FILE", "help": "certify this model; skip training"},
    "--limit": {"type": count, "metavar": "N", "help": "use a fixed subset of N test images"},
    "--seed": {"nargs": "+", "type": int, "metavar": "N", "help": "several give a mean and spread"},
    "--validation": {"action": "store_true", "help": "test on a sixth of the training set"},
    "--device": {"metavar": "DEV", "help": "cpu, cuda, cuda:1, ... (default: cuda if present)"},
    "--out": {
        "type": Path,
        "metavar": "DIR",
        "help": "where results go (default: a new folder in runs/); the same command resumes there",
    },
}


def shared_parser(description: str | None, **helps: str | None) -> argparse.ArgumentParser:
    """A parser for `Options`. `helps` rewords an option's help, or with None drops the option."""
    parser = argparse.ArgumentParser(description=description, argument_default=argparse.SUPPRESS)
    for flag, keywords in _OPTIONS.items():
        if text := helps.get(flag.removeprefix("--"), keywords["help"]):
            keywords = keywords | {"help": text}
            parser.add_argument(flag, **keywords)
    return parser


def add_budgets(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--eps",
        nargs="+",
        type=budget,
        metavar="E",
        help="budgets such as 0.1 or 8/255, for pixels in [0, 1] "
        "(default: 0.1, or the checkpoint's)",
    )


def parse_settings(norm: str, description: str | None, argv: Sequence[str] | None) -> Settings:
    add_budgets(parser := shared_parser(description))
    add = parser.add_argument
    add(
        "--reasoning",
        nargs="+",
        choices=["none", "lagrangian", "exact"],
        help="the rows to report (default: all that are affordable)",
    )
    add("--seconds", type=positive, metavar="S", help="train each model for this long")
    add("--regions", type=grid, metavar="RxC", help="a separate network for each cell of this grid")
    add(
        "--decision",
        choices=["marginal", "world"],
        help="predict the class with the largest marginal (default), or of the likeliest world",
    )
    add("--learn-weights", action="store_true", help="train the soft rules' weights too")
    settings = Settings(norm=norm, **vars(parser.parse_args(argv)))
    if settings.epochs and settings.seconds:
        parser.error("give --epochs or --seconds, not both")
    return settings
