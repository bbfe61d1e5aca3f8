"""The detailed table and the plots of `certify_jamming.py`."""

import itertools

from lipsense.experiment.results import Report, Results
from lipsense.reporting.panels import draw, points
from lipsense.reporting.tables import Row, Table, grouped, left_out, summary
from rome_bridge.experiment import contest
from rome_bridge.experiment.curves import (
    ACCURACY,
    WHOLE,
    certified_curve,
    milliseconds,
    on_most_samples,
    several,
)

_LINE = ("backend", "encoder", "receiver", "scrambled", "snr_db", "psr_db", "samples")


def table(rows: list[Row]) -> Table:
    """One line for each receiver, SNR, PSR and set of samples, with the certifiers side by side."""
    lines = []
    for group in grouped(sorted(rows, key=lambda row: -row["samples"]), _LINE):
        by_certifier = grouped(group, ["certifier"])
        row, seeds = group[0], by_certifier[0]
        line = {key: row[key] for key in _LINE[:3]}
        if any(each["scrambled"] for each in rows):
            line["scrambled"] = "yes" if row["scrambled"] else "no"
        if several(rows, "snr_db"):
            line["SNR dB"] = f"{row['snr_db']:g}"
        line |= {"PSR dB": f"{row['psr_db']:g}", "samples": str(row["samples"])} | left_out(row)
        if row["confidence"]:
            line["confidence %"] = f"{100 * row['confidence']:g}"
        line["clean %"] = summary((r["clean"] for r in seeds), 100, 1)
        for jammer in "apg", "pgd":
            line[f"{jammer.upper()} %"] = summary((r["jammers"][jammer] for r in seeds), 100, 1)
        for same in by_certifier:
            name = same[0]["certifier"]
            line[f"{name} %"] = summary((r["certified"] for r in same), 100, 1)
            line[f"{name} ms"] = summary(map(milliseconds, same), 1, 3)
        lines.append(line)
    return Table(lines, words=3)


def _panel(row: Row) -> str:
    return f"{row['backend']}, {row['encoder']} encoder" + ", scrambled" * row["scrambled"]


def _by_snr(rows: list[Row]) -> list[Row]:
    """Each whole receiver's clean accuracy, and its best certifier's at each PSR."""
    whole = [row for row in rows if row["receiver"] in WHOLE]
    found = []
    for group in map(on_most_samples, grouped(whole, _LINE[:4])):
        ordered = sorted(group, key=lambda row: row["snr_db"])
        for same in grouped(ordered, ["snr_db", "psr_db", "seed"]):
            row = max(same, key=lambda row: row["certified"])
            labels = {"clean": "clean", "certified": f"certified at a PSR of {row['psr_db']:g} dB"}
            for key, label in labels.items():
                at = [row["snr_db"]], [100 * row[key]]
                found += points(_panel(row), ("SNR (dB)", ACCURACY[1]), label, *at)
    return found


def plots(results: Results) -> dict[str, bytes]:
    whole, single, times = [], [], []
    by_snr = several(results.rows, "snr_db")
    for group in grouped(results.rows, _LINE[:5]):
        backend, encoder, receiver, scrambled = (group[0][key] for key in _LINE[:4])
        panel = _panel(group[0]) + f"\nSNR {group[0]['snr_db']:g} dB" * by_snr
        if receiver not in WHOLE[1:] and not scrambled:
            single += certified_curve(results, on_most_samples(group), panel, receiver)
        if receiver not in WHOLE:
            continue
        for row, jammer in itertools.product(on_most_samples(group), ("apg", "pgd")):
            at = [row["psr_db"]], [100 * row["jammers"][jammer]]
            whole += [points(panel, ACCURACY, f"under {jammer.upper()}", *at)[0] | {"dots": True}]
        for same in map(on_most_samples, grouped(group, ["certifier"])):
            name, place = same[0]["certifier"], f"{backend}\n{encoder}" + "\nscrambled" * scrambled
            label = f"certified by {name}, {same[0]['samples']} samples"
            whole += certified_curve(results, same, panel, label)
            spent = list(map(milliseconds, same))
            times += points("", ("", "ms a sample"), name, [place] * len(same), spent)
    title = results.run["data"]
    files = draw(whole, title, "accuracy_by_psr") | draw(times, title, "certification_time")
    files |= contest.files(results)
    if by_snr:
        files |= draw(_by_snr(results.rows), title, "accuracy_by_snr")
    return files | (draw(single, f"Certified: {title}", "experts_by_psr") if single else {})


def report_for(several_snrs: bool) -> Report:
    """Per-sample files are named by their SNR only in a run that has several."""
    keys = [key for key in _LINE if several_snrs or key != "snr_db"]
    return Report((*keys, "certifier"), table, plots, contest.table)
