"""Entry points of the jamming experiments. They parse options before importing torch."""

from collections.abc import Sequence

from lipsense.cli import plain_errors
from rome_bridge.experiment.settings import parse_figures, parse_jamming


def jamming(description: str | None, argv: Sequence[str] | None = None) -> None:
    settings = parse_jamming(description, argv)
    with plain_errors():
        from rome_bridge.experiment.runner import Jamming

        print(Jamming(settings).run().summary())


def figures(description: str | None, argv: Sequence[str] | None = None) -> None:
    settings = parse_figures(description, argv)
    with plain_errors():
        from rome_bridge.experiment.paper_figures import draw_all

        print(f"Saved in {draw_all(settings)}")
