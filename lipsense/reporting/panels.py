"""Draws a figure of panels from rows that each describe one point."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lipsense.reporting.styles import bar_style, line_style
from lipsense.reporting.tables import Row, grouped

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = 3


def as_files(figure: "Figure", stem: str, legend_columns: int) -> dict[str, bytes]:
    """The figure as PNG and PDF files by name, with one legend under all panels."""
    from matplotlib import rc_context

    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    handles = {label: handle for pair in pairs for handle, label in pair}
    legend = figure.legend(
        handles=handles.values(),
        loc="outside lower center",
        ncols=legend_columns,
        frameon=False,
        handlelength=3,
        fontsize="small",
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    files = {suffix: io.BytesIO() for suffix in ("png", "pdf")}
    for suffix, file in files.items():
        with rc_context({"pdf.fonttype": 42}):  # publishers refuse Type 3 fonts
            figure.savefig(file, format=suffix, dpi=150)
    return {f"{stem}.{suffix}": file.getvalue() for suffix, file in files.items()}


def points(
    panel: str, axes: tuple[str, str], series: str, xs: Sequence[Any], ys: Sequence[float]
) -> list[Row]:
    """One row for each point. Numbers in `xs` give a line, and text gives bars."""
    head = {"panel": panel, "x_label": axes[0], "y_label": axes[1], "series": series}
    return [head | {"x": x, "y": float(y)} for x, y in zip(xs, ys, strict=True)]


def _draw_panel(axes: Any, rows: list[Row], names: list[str]) -> None:
    groups, places = grouped(rows, ["series"]), list(dict.fromkeys(row["x"] for row in rows))
    for index, group in enumerate(groups):
        label, seeds = group[0]["series"], grouped(group, ["x"])
        xs, ys = [s[0]["x"] for s in seeds], [np.mean([row["y"] for row in s]) for s in seeds]
        style = line_style(names.index(label))
        if isinstance(xs[0], str):
            width = 0.8 / len(groups)
            left = [places.index(x) - 0.4 + width * index for x in xs]
            axes.bar(left, ys, width, align="edge", label=label, **bar_style(names.index(label)))
            axes.set_xticks(range(len(places)), places, fontsize="small", parse_math=False)
        elif group[0].get("steps"):
            axes.step(xs, ys, where="pre", label=label, linewidth=1.3, **style | {"marker": ""})
        elif group[0].get("dots"):
            axes.plot(xs, ys, label=label, markersize=3.5, **style | {"linestyle": ""})
        else:
            axes.plot(xs, ys, label=label, markersize=3.5, linewidth=1.3, **style)
    axes.set(xlabel=rows[0]["x_label"], ylabel=rows[0]["y_label"], axisbelow=True)
    if rows[0]["y_label"].endswith("(%)"):
        axes.set_ylim(-2, 102)
    if rows[0]["y_label"].startswith(("ms", "‖")):
        axes.set_yscale("log")
    axes.set_title(rows[0]["panel"], fontsize="medium", parse_math=False)
    axes.grid(alpha=0.3)


def draw(rows: Sequence[Row], title: str, stem: str) -> dict[str, bytes]:
    """Files by name. Points that share a place, as those of several seeds do, give their mean.

    A row with `steps` holds from the x before it up to its own. Rows with `dots` are not joined.
    """
    from matplotlib.figure import Figure

    panels = grouped(rows, ["panel"])
    columns = 2 if len(panels) == 4 else min(_COLUMNS, len(panels))
    lines = -(-len(panels) // columns)
    names = list(dict.fromkeys(row["series"] for row in rows))
    figure = Figure(figsize=(max(6, 4 * columns), 3.1 * lines + 1.1), layout="constrained")
    for index, panel in enumerate(panels):
        _draw_panel(figure.add_subplot(lines, columns, index + 1), panel, names)
    figure.suptitle(title, fontsize="medium", parse_math=False)
    return as_files(figure, stem, columns + 1)
