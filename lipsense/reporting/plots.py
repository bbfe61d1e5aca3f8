"""The plot of certified accuracy against radius."""

import itertools
from collections.abc import Sequence

import numpy as np

from lipsense.reporting.panels import as_files
from lipsense.reporting.tables import KEYS, Row, RunResults, grouped, show_budget

_UNITS = {None: "", "std": " (standard deviations of each feature)", "budgets": " (budgets)"}
_SYMBOLS = {"linf": r"$\ell_\infty$", "l2": r"$\ell_2$"}


def _label(row: Row, varying: Sequence[str]) -> str:
    words = {
        "reasoning": f"{row['reasoning']} bounds" if row["reasoning"] else "no reasoning",
        "eps": f"ε = {show_budget(row['eps'])}",
    }
    return ", ".join((row | words)[key] for key in varying)


def radius_plots(results: RunResults, keys: Sequence[str] = KEYS) -> dict[str, bytes]:
    from matplotlib.figure import Figure

    rows = results.rows
    if "model" in rows[0] and len(grouped(rows, ["model"])) == 1:  # its radii do not depend on ε
        keys = [key for key in keys if key != "eps"]
    groups = grouped(rows, keys)
    samples = [np.concatenate([results.samples(row) for row in group]) for group in groups]
    curves = [np.sort(each["radius"] * each["clean"]) for each in samples]
    reach = max(*(np.quantile(curve, 0.99) for curve in curves), *(row["eps"] for row in rows))
    varying = [key for key in keys if len({row[key] for row in rows}) > 1] or ["backend"]
    figure = Figure(figsize=(6.4, 4 + 0.1 * len(groups)), layout="constrained")
    axes = figure.subplots()
    grid = np.linspace(0, 1.05 * reach or 1, 600)[1:]
    for group, radii, style in zip(groups, curves, itertools.cycle(["-", "--", ":"])):
        accuracy = 100 * (1 - np.searchsorted(radii, grid) / len(radii))
        (line,) = axes.plot(grid, accuracy, style, label=_label(group[0], varying))
        for eps in {row["eps"] for row in group}:
            at_eps = 100 * np.mean((radii >= eps) & (radii > 0))
            axes.plot(eps, at_eps, "o", color=line.get_color(), markersize=4)
    axes.set(
        xlabel=f"{_SYMBOLS[rows[0]['norm']]} radius{_UNITS[rows[0].get('unit')]}",
        ylabel="certified accuracy (%)",
        xlim=(0, grid[-1]),
        ylim=(0, 100),
    )
    axes.set_title(results.run["data"], parse_math=False)
    axes.grid(alpha=0.3)
    return as_files(figure, "certified_accuracy", 3 if len(varying) == 1 else 2)
