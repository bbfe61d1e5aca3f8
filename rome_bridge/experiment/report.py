"""The table and the plots of `certify_jamming.py`."""

from lipsense.experiment.panels import draw, points
from lipsense.experiment.results import Layout, Results
from lipsense.experiment.tables import Row, Table, grouped, summary

_LINE = ("backend", "encoder", "receiver", "psr_db", "samples")
ACCURACY = "PSR (dB)", "accuracy (%)"


def _milliseconds(row: Row) -> float:
    return 1000 * row["certify_seconds"] / row["samples"]


def table(rows: list[Row]) -> Table:
    """One line for each receiver, PSR and set of samples, with the certifiers side by side."""
    lines = []
    for group in grouped(sorted(rows, key=lambda row: -row["samples"]), _LINE):
        by_certifier = grouped(group, ["certifier"])
        row, seeds = group[0], by_certifier[0]
        line = {key: row[key] for key in _LINE[:3]}
        line |= {"PSR dB": f"{row['psr_db']:g}", "samples": str(row["samples"])}
        if row["confidence"]:
            line["confidence %"] = f"{100 * row['confidence']:g}"
        line["clean %"] = summary((r["clean"] for r in seeds), 100, 1)
        for jammer in "apg", "pgd":
            line[f"{jammer.upper()} %"] = summary((r["jammers"][jammer] for r in seeds), 100, 1)
        for same in by_certifier:
            name = same[0]["certifier"]
            line[f"{name} %"] = summary((r["certified"] for r in same), 100, 1)
            line[f"{name} ms"] = summary(map(_milliseconds, same), 1, 3)
        lines.append(line)
    return Table(lines, words=3)


def _system(row: Row) -> str:
    return f"{row['backend']}, {row['encoder']} encoder"


def _largest(rows: list[Row]) -> list[Row]:
    most = max(row["samples"] for row in rows)
    return [row for row in rows if row["samples"] == most]


def plots(results: Results) -> dict[str, bytes]:
    whole, single, times = [], [], []
    for group in grouped(results.rows, _LINE[:4]):
        first, everything = group[0], _largest(group)
        panel, psr_db = _system(first), [first["psr_db"]]
        for seed in grouped(everything, ["seed"]) if first["receiver"] != "codeword" else ():
            best = 100 * max(row["certified"] for row in seed)
            single += points(panel, ACCURACY, first["receiver"], psr_db, [best])
        if first["receiver"] not in ("ensemble", "codeword"):
            continue
        for row in everything:
            for jammer in "apg", "pgd":
                accuracy = [100 * row["jammers"][jammer]]
                whole += points(panel, ACCURACY, f"under {jammer.upper()}", psr_db, accuracy)
        for same in grouped(group, ["certifier"]):
            for row in _largest(same):
                name = row["certifier"]
                label = f"certified by {name}, {row['samples']} samples"
                whole += points(panel, ACCURACY, label, psr_db, [100 * row["certified"]])
                place = [f"{row['backend']}\n{row['encoder']}"]
                times += points("", ("", "ms a sample"), name, place, [_milliseconds(row)])
    title = results.run["data"]
    files = draw(whole, title, "accuracy_by_psr") | draw(times, title, "certification_time")
    return files | (draw(single, f"Certified: {title}", "experts_by_psr") if single else {})


LAYOUT = Layout((*_LINE, "certifier"), table, plots)
