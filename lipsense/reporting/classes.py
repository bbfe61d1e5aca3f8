"""Accuracy class by class, which an overall figure hides when the classes are unbalanced."""

import statistics

from lipsense.reporting import tables
from lipsense.reporting.tables import FLAGS, RunResults

BALANCED = "(mean of classes)"


def class_rows(results: RunResults) -> list[tables.Row]:
    found = []
    for row in results.rows:
        samples = results.samples(row)
        shared = {key: row.get(key) for key in (*tables.KEYS, "unit", "seed", "confidence")}
        each = [
            {
                "class": name,
                **shared,
                "samples": len(own),
                **{f: own[f].mean().item() for f in FLAGS},
            }
            for label, name in enumerate(results.run["classes"])
            if len(own := samples[samples["label"] == label])
        ]
        means = {flag: statistics.mean(line[flag] for line in each) for flag in FLAGS}
        found += [*each, {"class": BALANCED, **shared, "samples": len(samples), **means}]
    return found


def class_tables(results: RunResults) -> dict[str, bytes]:
    rows = class_rows(results)
    return tables.accuracies(rows, ("class", *tables.KEYS)).files("classes", rows)
