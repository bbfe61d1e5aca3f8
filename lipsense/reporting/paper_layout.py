"""A table in the sensing-reasoning paper's layout: a row for each backend, with its costs."""

import statistics
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from lipsense.reporting.overview import wilson_interval
from lipsense.reporting.tables import Row, RunResults, Table, grouped, show_budget

_MEASURES = {"clean": "clean", "PGD": "attacked", "certified": "certified"}
# Certified accuracy in the literature, by data set, norm and budget. docs/results-backends.md names
# the sources.
_METHODS = "cnn-ibp", "cnn-cap", "cnn-crown-ibp", "cnn-smoothing", "linf-dist", "orthogonal"
_PUBLISHED = {
    ("mnist", "linf", "0.1"): (97.8, 96.3, 97.8, None, 98.0, None),
    ("cifar10", "linf", "2/255"): (50.0, 53.9, 54.0, 68.2, 54.1, None),
    ("cifar10", "linf", "8/255"): (32.0, 21.8, 33.1, None, 40.1, None),
    ("cifar10", "l2", "36/255"): (None, 52.0, None, None, None, 69.8),
}


def _on_subset(results: RunResults, row: Row, index: np.ndarray) -> Row:
    """The row's accuracies on these test samples alone."""
    samples = results.samples(row)
    samples = samples[np.isin(samples["index"], index)]
    shares = {field: float(samples[field].mean()) for field in _MEASURES.values()}
    share = len(samples) / row["samples"]
    return (
        row | shares | {"samples": len(samples), "certify_seconds": row["certify_seconds"] * share}
    )


def _line(rows: Sequence[Row], data: str) -> dict[str, str]:
    name, by_budget = rows[0]["backend"], {show_budget(row["eps"]): row for row in rows}
    milliseconds = statistics.mean(1000 * row["certify_seconds"] / row["samples"] for row in rows)
    line = {
        "backend": name,
        "images": str(rows[0]["samples"]),
        "epochs": f"{statistics.mean(row['epochs'] for row in rows):.0f}",
        "ms": f"{milliseconds:.2f}" if milliseconds < 10 else f"{milliseconds:.0f}",
    }
    for heading, field in _MEASURES.items():
        line |= {f"{heading} {eps}": f"{100 * row[field]:.1f}" for eps, row in by_budget.items()}
    for eps in by_budget:
        if published := _PUBLISHED.get((PurePath(data).stem, rows[0]["norm"], eps)):
            figure = dict(zip(_METHODS, published, strict=True)).get(name)
            line[f"published {eps}"] = str(figure or "-")
    return line


def _widest_interval(rows: Sequence[Row]) -> str:
    shares = [row[field] for row in rows for field in _MEASURES.values()]
    samples = rows[0]["samples"]
    reach = max(abs(end - share) for share in shares for end in wilson_interval(share, samples))
    return f"±{100 * reach:.1f} on {samples:,} images"


def paper_table(number: int, runs: Sequence[RunResults]) -> Table:
    """The runs share their data, norm and training time, and each has one row a budget.

    A backend that was tested on more samples than another gets a second line, on the other's.
    """
    run, fewest = runs[0].run, min(runs, key=lambda results: results.rows[0]["samples"])
    index = fewest.samples(fewest.rows[0])["index"]
    rows = [_on_subset(results, row, index) for results in runs for row in results.rows]
    rows += [row for results in runs for row in results.rows if row["samples"] > len(index)]
    intervals = ", and ".join(map(_widest_interval, grouped(rows, ["samples"])))
    hardware = " or ".join(dict.fromkeys(results.run["hardware"] for results in runs))
    notes = (
        f"Table {number}. {run['data']}: accuracy in % at each {rows[0]['norm']} radius. Each "
        f"model trained for {run['settings']['seconds']:g} s ({hardware}); ms is the time to "
        f"certify an image. The 95% confidence intervals are within {intervals}."
    )
    for budgets in dict.fromkeys(tuple(results.run["settings"]["eps"]) for results in runs):
        if len(budgets) > 1:
            names = list(map(show_budget, sorted(budgets)))
            notes += f" One model, trained at {names[-1]}, serves {' and '.join(names)}."
    for confidence in {row["confidence"] for row in rows} - {None}:
        notes += (
            " Smoothing has no rules, and takes 1,000 draws. Its certificate holds with "
            f"probability {100 * confidence:.12g}%, and abstaining counts as wrong."
        )
    lines = [_line(own, run["data"]) for own in grouped(rows, ["backend", "samples"])]
    if any(heading.startswith("published") for heading in lines[0]):
        notes += " Published is the certified accuracy of a larger network, trained on a GPU."
    radii = tuple(dict.fromkeys(show_budget(row["eps"]) for row in rows))
    return Table(lines, words=1, notes=notes, radii=radii)
