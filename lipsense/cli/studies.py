"""The command-line options of the studies."""

import argparse
from collections.abc import Sequence

from lipsense.cli.options import add_options, count
from lipsense.cli.parser import Parser
from lipsense.experiment.settings import Settings
from lipsense.experiment.studies.settings import AttackedSettings, CodeSettings


def share(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not from 0 to 1")
    return value


def parse_study(name: str, description: str | None, argv: Sequence[str] | None) -> Settings:
    dropped = ["budgets", "weights", "reasoning", "seconds", "regions", "decision", "learn_weights"]
    dropped += ["certifier", "checkpoint"] if name != "codes" else []
    norm = "l2" if name == "attacked" else "linf"
    parser = add_options(Parser(description), Settings, dropped, norm=f"default: {norm}")
    add, kind = parser.add_argument, Settings
    if name == "codes":
        kind = CodeSettings
        lengths = range(2, 19)
        add("--length", nargs="+", type=int, choices=lengths, metavar="N", help="default: 8 12 16")
        add("--strings", type=count, metavar="N", help="of each length (default: 1000)")
    if name == "attacked":
        kind = AttackedSettings
        add(
            "--code",
            choices=["rules", "hadamard"],
            help="the attributes: those of the rules (default), or a code of the largest distance",
        )
        add("--poison", type=share, help="the share of labels that is flipped (default: 0.7)")
    parser.set_defaults(norm=norm, budgets="raw")
    return kind(**parser.read(argv))
