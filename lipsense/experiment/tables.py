"""Result rows as a table in Markdown, LaTeX and CSV."""

import csv
import io
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate

from lipsense.experiment.settings import show_budget

Row = dict[str, Any]
KEYS = ("backend", "certifier", "reasoning", "norm", "eps")
_MEASURES = {  # field: heading, factor, decimals
    "clean": ("clean %", 100, 2),
    "attacked": ("attacked %", 100, 2),
    "certified": ("certified %", 100, 2),
    "train_seconds": ("train s", 1, 0),
    "certify_seconds": ("certify s", 1, 2),
}


def grouped(rows: Iterable[Row]) -> list[list[Row]]:
    """Rows that differ only in their seed, in order of first appearance."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in KEYS), []).append(row)
    return list(groups.values())


def _summary(values: list[float | None], factor: float, decimals: int) -> str:
    known = [value * factor for value in values if value is not None]
    if not known:
        return "-"
    spread = f" ± {statistics.stdev(known):.{decimals}f}" if len(known) > 1 else ""
    return f"{statistics.mean(known):.{decimals}f}{spread}"


def _cells(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    lines = []
    for group in grouped(rows):
        row = group[0]
        certifier = row["certifier"] + (
            f" ({100 * row['confidence']:.12g}%)" if row["confidence"] else ""
        )
        lines.append(
            [
                " ".join(row["backend"].split()),
                certifier,
                row["reasoning"] or "none",
                row["norm"],
                show_budget(row["eps"]),
                str(row["samples"]),
                *(
                    _summary([r[name] for r in group], *style)
                    for name, (_, *style) in _MEASURES.items()
                ),
            ]
        )
    return [*KEYS, "samples", *(heading for heading, *_ in _MEASURES.values())], lines


def _render(headings: list[str], lines: list[list[str]], style: str) -> str:
    alignment = ["left"] * 4 + ["right"] * (len(headings) - 4)
    return tabulate(lines, headings, style, disable_numparse=True, colalign=alignment) + "\n"


def markdown(rows: Sequence[Row]) -> str:
    """Several seeds give a mean and a sample standard deviation."""
    headings, lines = _cells(rows)
    safe = [[re.sub(r"([\\`*_\[\]<>|&~$!])", r"\\\1", cell) for cell in line] for line in lines]
    return _render(headings, safe, "pipe")


def latex(rows: Sequence[Row]) -> str:
    return _render(*_cells(rows), "latex_booktabs").replace("±", r"$\pm$")


def as_csv(headings: Sequence[str], lines: Iterable[Sequence[Any]]) -> str:
    def inert(cell: Any) -> Any:  # a spreadsheet would run text that starts like a formula
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+@-]", cell) else cell

    text = io.StringIO()
    csv.writer(text).writerows([headings, *([inert(cell) for cell in line] for line in lines)])
    return text.getvalue()
