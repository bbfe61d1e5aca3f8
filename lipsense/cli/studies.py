"""The command-line options of the studies."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from lipsense.cli.options import add_options, count, positive, whole
from lipsense.cli.parser import Parser
from lipsense.experiment.settings import Settings
from lipsense.experiment.studies.settings import (
    AttackedSettings,
    CodeSettings,
    SumSettings,
    TrackSettings,
    WordSettings,
)

_HELPS = {  # of the studies of several inputs
    "words": {
        "dataset": "an .npz file of letters x, labels y (a = 0), word_length and word_fold",
        "eps": "budgets for each letter (default: 0.5 1, or the model's)",
        "preset": "the model's size (default: standard)",
        "epochs": "train for this many epochs (default: 26)",
        "validation": "test on the next fold, and leave out the test fold",
    },
    "sums": {"eps": "budgets for each digit (default: 0.1, or the model's)"},
    "tracks": {
        "dataset": "an .npz file of x_train, y_train, each frame's track_train, and a test set",
        "eps": "budgets for each frame (default: 2/255, or 36/255 in l2, or the model's)",
        "validation": "test on another fifth of the tracks, and leave out the test tracks",
    },
}


def share(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not from 0 to 1")
    return value


def _add_own_options(name: str, parser: Parser) -> type[Settings]:
    """Adds the options that only this study has, and returns the type of its settings."""
    add = parser.add_argument
    match name:
        case "codes":
            lengths = range(2, 19)
            add(
                "--length",
                nargs="+",
                type=int,
                choices=lengths,
                metavar="N",
                help="default: 8 12 16",
            )
            add("--strings", type=count, metavar="N", help="of each length (default: 1000)")
            return CodeSettings
        case "attacked":
            add(
                "--code",
                choices=["rules", "hadamard"],
                help="the attributes: the rules' own (default), or a code of the largest distance",
            )
            add("--poison", type=share, help="the share of labels that is flipped (default: 0.7)")
            return AttackedSettings
        case "words":
            add(
                "--lexicon", type=Path, metavar="WORDS.txt", help="a text file with one word a line"
            )
            add("--fold", type=whole, metavar="N", help="the fold to test on (default: 0)")
            return WordSettings
        case "sums":
            text = "how many numbers are added, from 2 to 20 (default: 2 5)"
            add("--length", nargs="+", type=int, choices=range(2, 21), metavar="DIGITS", help=text)
            text = "the digits of each number, up to 17 (default: 1)"
            add("--places", type=int, choices=range(1, 18), metavar="N", help=text)
            return SumSettings
        case "tracks":
            add("--frames", nargs="+", type=count, metavar="N", help="of a track (default: 1 10)")
            text = "frames that are replaced outright, if under half of them (default: 0 1 2 3 4)"
            add("--faults", nargs="+", type=whole, metavar="K", help=text)
            text = "the most that one frame can count, in median leads of a frame (default: 1)"
            add("--evidence", type=positive, metavar="SHARE", help=text)
            return TrackSettings
    return Settings


def parse_study(name: str, description: str | None, argv: Sequence[str] | None) -> Settings:
    dropped = ["budgets", "weights", "reasoning", "seconds", "regions", "decision", "learn_weights"]
    dropped += ["attack", "sigma", "draws", "train_eps", "eps_only"]
    norm = "l2" if name in ("attacked", "words") else "linf"
    helps = {"norm": f"default: {norm}"} | _HELPS.get(name, {})
    if name in ("attacked", "controls"):
        dropped += ["certifier", "checkpoint"]
    if name == "attacked":
        dropped = [option for option in dropped if option not in ("seconds", "eps_only")]
    if name in _HELPS:
        dropped += ["rules", "classes", "flip", "label", "ignore", "features"]
    if name in ("words", "tracks"):
        dropped += ["data_dir", "size", "mode", "domain"]
    parser = add_options(Parser(description), Settings, dropped, **helps)
    kind = _add_own_options(name, parser)
    parser.set_defaults(norm=norm, budgets="raw")
    return kind(**parser.read(argv))
