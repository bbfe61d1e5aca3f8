"""The jamming scripts, and `lipsense`'s commands for links. They parse before importing torch."""

from collections.abc import Sequence
from pathlib import Path

from lipsense.cli import plain_errors
from lipsense.cli.parser import Parser
from rome_bridge.experiment.settings import (
    JammingSettings,
    parse_certify,
    parse_figures,
    parse_jamming,
    parse_predict,
)


def _run(settings: JammingSettings) -> None:
    with plain_errors():
        from rome_bridge.experiment.runner import Jamming

        print(Jamming(settings).run().summary())


def jamming(description: str | None, argv: Sequence[str] | None = None) -> None:
    _run(parse_jamming(description, argv))


def figures(description: str | None, argv: Sequence[str] | None = None) -> None:
    settings = parse_figures(description, argv)
    with plain_errors():
        from rome_bridge.experiment.paper_figures import draw_all

        print(f"Saved in {draw_all(settings)}")


def _certify(parser: Parser, argv: Sequence[str] | None) -> None:
    """certify and jam a link on labelled samples, and write the table"""
    _run(parse_certify(parser, argv))


def _predict(parser: Parser, argv: Sequence[str] | None) -> None:
    """send samples over a simulated channel, and give each one's class and certified PSR"""
    settings = parse_predict(parser, argv)
    with plain_errors():
        from lipsense.cli.predict import report
        from rome_bridge.experiment.predict import predictions

        for text in report(predictions(settings), settings.csv):
            print(text, end="")


def _export(parser: Parser, argv: Sequence[str] | None) -> None:
    """write a link's receiver or encoder as a torch.export program, to run without lipsense"""
    parser.add_argument("model", type=Path, metavar="MODEL", help="a saved link")
    parser.add_argument("target", type=Path, metavar="OUT", help="a new .pt2 file")
    parser.add_argument("--part", choices=["receiver", "encoder"], help="default: receiver")
    options = parser.read(argv)
    with plain_errors():
        from rome_bridge.models.export import export_file

        export_file(**options)


COMMANDS = {
    "certify": _certify,
    "predict": _predict,
    "export": _export,
}  # a `lipsense.models` entry
