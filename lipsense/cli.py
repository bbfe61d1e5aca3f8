"""Entry points. They parse options before importing torch, and turn errors into one line."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence

from lipsense.errors import InputError, UnsoundCertificateError
from lipsense.experiment.settings import count, parse_settings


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


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="lipsense")
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser(
        "bench", help="time the kernels and certifiers beside their peers"
    ).add_argument
    add("--suite", nargs="+", choices=["kernels", "certifiers"], default=["kernels"])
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
        from lipsense import bench

        bench.report(options.suite, options.shape, options.device)
