"""Entry points. They parse options before importing torch, and turn errors into one line."""

import argparse
import contextlib
import importlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from lipsense.errors import InputError, UnsoundCertificateError
from lipsense.experiment.settings import budget, count, parse_settings
from lipsense.studies.settings import parse_study


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Exit with 2 on bad input, 3 on a broken certificate and 130 on Ctrl-C."""
    sys.path.append("")  # lets --backend name a module in the working directory
    try:
        yield
    except (InputError, OSError, UnsoundCertificateError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(3 if isinstance(error, UnsoundCertificateError) else 2)
    except KeyboardInterrupt:
        sys.exit(130)


def experiment(norm: str, description: str | None, argv: Sequence[str] | None = None) -> None:
    """Train, certify and attack in `norm` as the options say, and print the table."""
    settings = parse_settings(norm, description, argv)
    with plain_errors():
        from lipsense.experiment import runner

        print(runner.Experiment(settings).run().summary())


def _add_reason(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rules", type=Path, help="a rule file in Alchemy or pracmln syntax")
    add("-e", "--evidence", type=Path, metavar="DB", help="a .db file of known atoms")
    add(
        "--closed-world",
        nargs="+",
        default=[],
        metavar="PREDICATE",
        help="their atoms are false unless the evidence lists them (default: they are unknown)",
    )
    add("-q", "--query", nargs="+", metavar="NAME", help="predicates or atoms (default: all open)")
    add(
        "--sensors",
        type=Path,
        metavar="CSV",
        help="one line a sample; a column ATOM holds logits, and ATOM.lower with ATOM.upper "
        "their interval; a column id names the samples",
    )
    add(
        "--eps",
        type=budget,
        default=0.0,
        metavar="E",
        help="let every logit move by this much more",
    )
    add("--method", choices=["exact", "lagrangian"], help="default: the tightest affordable")
    add("--branches", type=int, default=0, metavar="N", help="tighten Lagrangian bounds")
    add("--most-probable", action="store_true", help="the likeliest world, and its radius")
    add(
        "--learn",
        nargs="+",
        metavar="PREDICATE",
        help="print the rules with the weights that best predict these from the other evidence",
    )
    add("--csv", action="store_true", help="print CSV with every digit, in place of Markdown")


def study(name: str, description: str | None, argv: Sequence[str] | None = None) -> None:
    """Run `lipsense.studies.<name>`, and print its table."""
    settings = parse_study(name, description, argv)
    with plain_errors():
        print(importlib.import_module(f"lipsense.studies.{name}").run(settings).summary())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="lipsense")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_reason(commands.add_parser("reason", help="answer queries from a rule file, with bounds"))
    add = commands.add_parser(
        "bench", help="time the kernels and certifiers beside their peers"
    ).add_argument
    add("--suite", nargs="+", choices=["kernels", "certifiers", "reasoning"], default=["kernels"])
    add(
        "--shape",
        nargs=3,
        type=count,
        default=[256, 1024, 1024],
        metavar=("BATCH", "IN", "OUT"),
        help="the kernels' sizes (default: 256 1024 1024)",
    )
    add("--device", metavar="DEV", help="cpu, cuda, ... (default: cuda if there is one)")
    options = parser.parse_args(argv)
    with plain_errors():
        if options.command == "reason":
            from lipsense.queries import answer

            print(answer(options), end="")
        else:
            from lipsense import bench

            bench.report(options.suite, options.shape, options.device)
