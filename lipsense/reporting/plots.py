"""The plot of certified accuracy against radius."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lipsense.reporting.comparison import UNBOUNDED, Comparison, Result, labels
from lipsense.reporting.panels import as_files
from lipsense.reporting.styles import line_style
from lipsense.reporting.tables import KEYS, UNIT_NAMES, Row, RunResults, grouped, show_budget

_SYMBOLS = {"linf": r"$\ell_\infty$", "l2": r"$\ell_2$"}
_LEGEND_CHARACTERS = 14  # that fit in an inch


@dataclass(frozen=True)
class _Curve:
    """`radii` are 0 for wrong answers, or None if unknown. `dots` are accuracies by budget."""

    label: str
    radii: np.ndarray | None
    dots: dict[float, float]


@dataclass(frozen=True)
class _Panel:
    data: str
    norm: str
    unit: str | None
    curves: list[_Curve]

    def grid(self) -> np.ndarray:
        """Radii up to every budget, and past all but the largest 1% of each curve's own."""
        known = (c.radii[c.radii < UNBOUNDED] for c in self.curves if c.radii is not None)
        ends = [np.quantile(radii, 0.99) for radii in known if len(radii)]
        reach = max(0, *ends, *(eps for curve in self.curves for eps in curve.dots))
        return np.linspace(0, 1.05 * reach or 1, 600)[1:]


def _draw(panels: Sequence[_Panel]) -> dict[str, bytes]:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(curve.label for panel in panels for curve in panel.curves))
    columns = min(2, len(panels))
    lines, width = -(-len(panels) // columns), 6.4 if columns == 1 else 9.6
    across = max(1, min(4, int(width * _LEGEND_CHARACTERS) // (max(map(len, names)) + 6)))
    height = 3.7 * lines + 0.22 * -(-len(names) // across)
    figure = Figure(figsize=(width, height), layout="constrained")
    for place, panel in enumerate(panels, 1):
        axes, grid = figure.add_subplot(lines, columns, place), panel.grid()
        for curve in panel.curves:
            style, xs = line_style(names.index(curve.label)), sorted(curve.dots)
            ys = [100 * curve.dots[eps] for eps in xs]
            axes.plot(xs, ys, style["marker"], color=style["color"], markersize=4.5, clip_on=False)
            if curve.radii is None:
                style["linestyle"], accuracy = "", grid * np.nan
            else:
                accuracy = 100 * (
                    1 - np.searchsorted(np.sort(curve.radii), grid) / curve.radii.size
                )
            # Matplotlib hides a label that starts with an underscore.
            label = f" {curve.label}" if curve.label.startswith("_") else curve.label
            axes.plot(grid, accuracy, label=label, markevery=[], markersize=4.5, **style)
        axes.set(
            xlabel=f"{_SYMBOLS[panel.norm]} radius{UNIT_NAMES[panel.unit]}",
            ylabel="certified accuracy (%)",
            xlim=(0, grid[-1]),
            ylim=(0, 101),
        )
        axes.set_title(panel.data, parse_math=False)
        axes.grid(alpha=0.3)
    return as_files(figure, "certified_accuracy", across)


def comparison_plots(comparisons: Sequence[Comparison]) -> dict[str, bytes]:
    """A panel for each comparison. Of several models, each shows only its tightest reasoning."""
    panels = []
    for each in comparisons:
        curves, tightest = [], dict[object, Result]()
        for result in each.results:
            tightest.setdefault((result.name, result.trained_at, result.certifier), result)
        shown = list(tightest.values()) if len(tightest) > 1 else each.results
        for result, label in zip(shown, labels(shown), strict=True):
            dots = {r["eps"]: float(np.mean(result.certified(r["eps"]))) for r in result.rows}
            radii = np.concatenate(result.radii()) if result.has_radii else None
            curves.append(_Curve(label, radii, dots))
        panels.append(_Panel(each.title, each.norm, each.unit, curves))
    return _draw(panels)


def _label(row: Row, varying: Sequence[str]) -> str:
    words = {
        "reasoning": row["reasoning"] or "no reasoning",
        "eps": f"ε = {show_budget(row['eps'])}",
    }
    return ", ".join((row | words)[key] for key in varying)


def radius_plots(results: RunResults, keys: Sequence[str] = KEYS) -> dict[str, bytes]:
    """For a study: a curve for each group of rows that agree on `keys`."""
    rows, curves = results.rows, []
    if "model" in rows[0] and len(grouped(rows, ["model"])) == 1:  # its radii do not depend on ε
        keys = [key for key in keys if key != "eps"]
    varying = [key for key in keys if len({row[key] for row in rows}) > 1] or ["backend"]
    for group in grouped(rows, keys):
        samples = np.concatenate([results.samples(row) for row in group])
        radii = samples["radius"] * samples["clean"]
        dots = {r["eps"]: float(np.mean((radii >= r["eps"]) & (radii > 0))) for r in group}
        curves.append(_Curve(_label(group[0], varying), radii, dots))
    return _draw([_Panel(results.run["data"], rows[0]["norm"], rows[0].get("unit"), curves)])
