"""Certified accuracy against the PSR, from each sample's largest proven power."""

import numpy as np

from lipsense.experiment.results import Results
from lipsense.reporting.panels import points
from lipsense.reporting.tables import Row, grouped

ACCURACY = "PSR (dB)", "accuracy (%)"
WHOLE = "ensemble", "codeword", "undefended"  # the receivers that are no part of another


def milliseconds(row: Row) -> float:
    return 1000 * row["certify_seconds"] / row["samples"]


def several(rows: list[Row], key: str) -> bool:
    return len({row[key] for row in rows}) > 1


def on_most_samples(rows: list[Row]) -> list[Row]:
    most = max(row["samples"] for row in rows)
    return [row for row in rows if row["samples"] == most]


def certified_curve(results: Results, rows: list[Row], panel: str, series: str) -> list[Row]:
    """The exact curve of the mean over seeds. Within a seed, a sample takes its best certifier.

    Certifiers that were not searched get dots at the PSRs tried: steps would understate them.
    """
    powers = [row["psr_db"] for row in results.rows]
    rows, limits = [row for row in rows if row["psr_db"] == min(powers)], []
    for seed in grouped(rows, ["seed"]):
        found = np.stack([results.samples(row, "max_psr_db") for row in seed])
        limits.append(np.where(found["clean"] == 1, found["max_psr_db"], -np.inf).max(0))
    ordered, span = np.sort(np.concatenate(limits)), (min(powers) - 1, max(powers) + 1)
    searched = any(row["searched"] for row in rows)
    if rows[0]["scrambled"]:
        span = span[0], max(powers)  # rays are walked no further
    xs = np.union1d(ordered.clip(*span), span) if searched else np.unique(powers)
    ys = (100 * (1 - np.searchsorted(ordered, xs) / len(ordered))).tolist()
    style = {"steps" if searched else "dots": True}
    return [row | style for row in points(panel, ACCURACY, series, xs.tolist(), ys)]
