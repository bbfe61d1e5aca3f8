"""The command-line options that set an experiment's settings."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from lipsense.cli.parser import Parser
from lipsense.experiment.settings import Options

_MAX_BUDGET = 1e30


def budget(text: str) -> float:
    """Parses a number or a fraction, such as 0.1 or 8/255."""
    try:
        top, _, bottom = text.partition("/")
        value = float(top) / float(bottom) if "/" in text else float(top)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a budget such as 0.1 or 8/255")
    if value > _MAX_BUDGET:
        raise argparse.ArgumentTypeError(f"{text} is past the largest budget, {_MAX_BUDGET:g}")
    return value


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def count(text: str) -> int:
    positive(text)
    return int(text)


def whole(text: str) -> int:
    if not 0 <= (value := int(text)) < 1 << 63:
        raise argparse.ArgumentTypeError(f"{text} is negative or too large")
    return value


def finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a finite number")
    return value


def sides(text: str) -> tuple[int, ...]:
    if len(found := grid(text)) > 2:
        raise argparse.ArgumentTypeError(f"{text} is not a size such as 32 or 32x48")
    return found


def grid(text: str) -> tuple[int, ...]:
    return tuple(map(count, text.lower().split("x")))


_OPTIONS: dict[str, dict[str, Any]] = {
    "--dataset": {
        "metavar": "NAME_OR_PATH",
        "help": "class folders of images, a .csv, .xlsx or .parquet table, an .npz file, a "
        "folder of IDX files, package.module:dataset, mnist, fashion-mnist, cifar10, or mnist-5k "
        "(default, offline); a trained model defaults to its own",
    },
    "--label": {
        "metavar": "COLUMN",
        "help": "a table's classes (default: label, target, class or y)",
    },
    "--ignore": {"nargs": "+", "metavar": "COLUMN", "help": "columns that are no features"},
    "--features": {
        "nargs": "+",
        "metavar": "COLUMN",
        "help": "a table's features, in the model's order (default: the model's, or the file's)",
    },
    "--categories": {
        "nargs": "+",
        "metavar": "COLUMN",
        "help": "columns of numbers that stand for names (columns of text are found without it)",
    },
    "--category-changes": {
        "type": whole,
        "metavar": "K",
        "help": "let any K of a table's categories and 0/1 columns change too (default: 0, or as "
        "the model was trained)",
    },
    "--attributes": {
        "nargs": "+",
        "metavar": "COLUMN",
        "help": "a table's columns of attribute labels, which sensors learn to detect; for "
        "images, a table of such columns beside each file's path",
    },
    "--classes": {
        "nargs": "+",
        "metavar": "NAME",
        "help": "the classes in the order of your own model's outputs (default: the model's, or "
        "the data's in sorted order)",
    },
    "--size": {
        "type": sides,
        "metavar": "HxW",
        "help": "resize images (default: to train, their commonest size, up to 64 a side; for "
        "your own model, never)",
    },
    "--mode": {
        "type": str.upper,
        "choices": ["L", "RGB"],
        "help": "convert images to grey or colour (default: to train, grey if all are; for your "
        "own model, never)",
    },
    "--budgets": {
        "metavar": "CSV|std|raw",
        "help": "what eps counts for each feature: a file of budgets, standard deviations, or the "
        "data's own units (default: a stored model's; std to train on a table; otherwise raw)",
    },
    "--domain": {
        "nargs": 2,
        "type": finite,
        "metavar": ("LOW", "HIGH"),
        "help": "no input can leave this range (default: 0 1 for 8-bit images, else none)",
    },
    "--shift": {"type": whole, "metavar": "N", "help": "train on images moved by up to N pixels"},
    "--flip": {"action": "store_true", "help": "train on mirrored images too"},
    "--data-dir": {"type": Path, "metavar": "DIR", "help": "torchvision's root (default: data)"},
    "--backend": {
        "nargs": "+",
        "metavar": "NAME",
        "help": "linf-dist, sortnet, sortnet-head, groupsort, orthogonal, interval-net, "
        "cnn-ibp, cnn-crown-ibp, cnn-cap, cnn-smoothing, or package.module:factory",
    },
    "--certifier": {
        "nargs": "+",
        "metavar": "NAME",
        "type": str.lower,
        "help": "radius, interval, ibp, crown-ibp, cap, crown, alpha-crown or smoothing; "
        "interval+crown tries the second where the first fails (default: the model's own)",
    },
    "--rules": {"type": Path, "metavar": "FILE", "help": "a rule file in Alchemy syntax"},
    "--preset": {"choices": ["quick", "standard", "paper"], "help": "model size, training length"},
    "--epochs": {"type": positive, "metavar": "N", "help": "train for this many epochs"},
    "--checkpoint": {
        "type": Path,
        "metavar": "FILE",
        "help": "a trained model, or your own as package.module:factory",
    },
    "--weights": {"type": Path, "metavar": "FILE", "help": "the state dict of your own model"},
    "--limit": {"type": count, "metavar": "N", "help": "use a fixed subset of N test samples"},
    "--seed": {
        "nargs": "+",
        "type": whole,
        "metavar": "N",
        "help": "several give a mean and spread",
    },
    "--validation": {"action": "store_true", "help": "test on a sixth of the training set"},
    "--norm": {"choices": ["linf", "l2"], "help": "default: linf, or the model's"},
    "--eps": {
        "nargs": "+",
        "type": budget,
        "metavar": "E",
        "help": "budgets such as 0.1 or 8/255, for pixels in [0, 1] (default: 0.1; the model's; or "
        "1 with a file of budgets)",
    },
    "--train-eps": {
        "type": budget,
        "metavar": "E",
        "help": "train one model at this budget, and certify it at every --eps",
    },
    "--eps-only": {
        "action": "store_true",
        "help": "certify at --eps alone, without the search for radii and possible classes, which "
        "takes about 15 times as long",
    },
    "--reasoning": {
        "nargs": "+",
        "choices": ["none", "lagrangian", "exact"],
        "help": "the rows to report (default: with rules, all that are affordable)",
    },
    "--attack": {
        "type": str.lower,
        "choices": ["pgd", "autoattack"],
        "help": "autoattack also attacks the images that PGD and the certifier leave open",
    },
    "--sigma": {
        "type": positive,
        "metavar": "S",
        "help": "certify the model's majority vote under Gaussian noise of this deviation",
    },
    "--draws": {"type": count, "metavar": "N", "help": "with --sigma (default: 100000 a sample)"},
    "--seconds": {"type": positive, "metavar": "S", "help": "train each model for this long"},
    "--regions": {"type": grid, "metavar": "RxC", "help": "a network for each cell of this grid"},
    "--decision": {
        "choices": ["marginal", "world"],
        "help": "predict the class with the largest marginal (default), or of the likeliest world",
    },
    "--learn-weights": {"action": "store_true", "help": "train the soft rules' weights too"},
    "--device": {"metavar": "DEV", "help": "cpu, cuda, cuda:1, ... (default: cuda if present)"},
    "--out": {
        "type": Path,
        "metavar": "DIR",
        "help": "where results go (default: a new folder in runs/); the same command resumes there",
    },
}


TRAINING = (
    *("backend", "preset", "epochs", "seconds", "train_eps"),
    *("regions", "learn_weights", "shift", "flip"),
)


def add_options(
    parser: Parser, kind: type[Options], without: Sequence[str] = (), **helps: str
) -> Parser:
    """An option for each field of `kind` that has one. `helps` rewords some."""
    names = {field.name for field in fields(kind)} - set(without)
    for flag, keywords in _OPTIONS.items():
        if (name := flag.removeprefix("--").replace("-", "_")) in names:
            keywords = keywords | {"help": helps.get(name, keywords["help"])}
            parser.add_argument(flag, **keywords)
    return parser


def add_positional(parser: Parser, name: str, metavar: str) -> None:
    """It is optional, because a settings file may give it."""
    keywords = _OPTIONS[f"--{name}"]
    parser.add_argument(name, nargs="?", metavar=metavar, help=keywords["help"])


def with_model(parser: Parser, argv: Sequence[str] | None) -> dict[str, Any]:
    """The options of a command that needs a MODEL."""
    if "checkpoint" not in (options := parser.read(argv)):
        parser.error("name a MODEL")
    return options | {"checkpoint": Path(options["checkpoint"])}
