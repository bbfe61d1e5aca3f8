"""How often each attribute's sensor has the right sign."""

from collections.abc import Sequence

from lipsense.reporting import tables
from lipsense.reporting.tables import Row, Table

MEASURES = ("accuracy", "balanced", "majority")  # a row has `attribute_accuracy`, and so on
_MODEL = ("backend", "norm", "eps")


def attribute_rows(rows: Sequence[Row]) -> list[Row]:
    """One for each model and attribute. The rows of one model share its sensors."""
    return [
        {"attribute": atom}
        | {key: row[key] for key in (*_MODEL, "unit", "seed")}
        | {measure: row[f"attribute_{measure}"][atom] for measure in MEASURES}
        for row, *_ in tables.grouped(rows, (*_MODEL, "seed"))
        for atom in row.get("attribute_accuracy", ())
    ]


def attribute_table(rows: Sequence[Row]) -> Table:
    """For `attribute_rows`."""
    lines = [
        {key: str(group[0][key]) for key in ("attribute", "backend", "norm")}
        | {"eps": tables.show_budget(group[0]["eps"]) + tables.UNITS[group[0]["unit"]]}
        | {f"{name} %": tables.summary((row[name] for row in group), 100, 2) for name in MEASURES}
        for group in tables.grouped(rows, ("attribute", *_MODEL))
    ]
    return Table(lines, words=3)


def attribute_files(rows: Sequence[Row]) -> dict[str, bytes]:
    found = attribute_rows(rows)
    return attribute_table(found).files("attribute_accuracy", found) if found else {}
