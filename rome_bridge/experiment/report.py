"""The table and the plots of `certify_jamming.py`."""

import itertools

import numpy as np

from lipsense.experiment.results import Report, Results
from lipsense.reporting.panels import draw, points
from lipsense.reporting.tables import Row, Table, grouped, left_out, summary
from rome_bridge.experiment.evaluation import SEARCHED

_LINE = ("backend", "encoder", "receiver", "scrambled", "snr_db", "psr_db", "samples")
_CONTROLS = "codeword", "undefended"
ACCURACY = "PSR (dB)", "accuracy (%)"


def _milliseconds(row: Row) -> float:
    return 1000 * row["certify_seconds"] / row["samples"]


def _several_snrs(rows: list[Row]) -> bool:
    return len({row["snr_db"] for row in rows}) > 1


def table(rows: list[Row]) -> Table:
    """One line for each receiver, SNR, PSR and set of samples, with the certifiers side by side."""
    lines = []
    for group in grouped(sorted(rows, key=lambda row: -row["samples"]), _LINE):
        by_certifier = grouped(group, ["certifier"])
        row, seeds = group[0], by_certifier[0]
        line = {key: row[key] for key in _LINE[:3]}
        if any(each["scrambled"] for each in rows):
            line["scrambled"] = "yes" if row["scrambled"] else "no"
        if _several_snrs(rows):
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
            line[f"{name} ms"] = summary(map(_milliseconds, same), 1, 3)
        lines.append(line)
    return Table(lines, words=3)


def _largest(rows: list[Row]) -> list[Row]:
    most = max(row["samples"] for row in rows)
    return [row for row in rows if row["samples"] == most]


def _certified(results: Results, rows: list[Row], panel: str, series: str) -> list[Row]:
    """The exact curve of the mean over seeds. Within a seed, a sample takes its best certifier.

    Certifiers that were not searched get dots at the PSRs tried: steps would understate them.
    """
    powers = [row["psr_db"] for row in results.rows]
    rows, limits = [row for row in rows if row["psr_db"] == min(powers)], []
    for seed in grouped(rows, ["seed"]):
        found = np.stack([results.samples(row, "max_psr_db") for row in seed])
        limits.append(np.where(found["clean"] == 1, found["max_psr_db"], -np.inf).max(0))
    ordered, span = np.sort(np.concatenate(limits)), (min(powers) - 1, max(powers) + 1)
    searched = any(row["certifier"] in SEARCHED for row in rows)
    if rows[0]["scrambled"]:
        span = span[0], max(powers)  # rays are walked no further
    xs = np.union1d(ordered.clip(*span), span) if searched else np.unique(powers)
    ys = (100 * (1 - np.searchsorted(ordered, xs) / len(ordered))).tolist()
    style = {"steps" if searched else "dots": True}
    return [row | style for row in points(panel, ACCURACY, series, xs.tolist(), ys)]


def _panel(row: Row) -> str:
    return f"{row['backend']}, {row['encoder']} encoder" + ", scrambled" * row["scrambled"]


def _by_snr(rows: list[Row]) -> list[Row]:
    """Each whole receiver's clean accuracy, and its best certifier's at each PSR."""
    whole = [row for row in rows if row["receiver"] in ("ensemble", *_CONTROLS)]
    found = []
    for group in map(_largest, grouped(whole, _LINE[:4])):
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
    several = _several_snrs(results.rows)
    for group in grouped(results.rows, _LINE[:5]):
        backend, encoder, receiver, scrambled = (group[0][key] for key in _LINE[:4])
        panel = _panel(group[0]) + f"\nSNR {group[0]['snr_db']:g} dB" * several
        if receiver not in _CONTROLS and not scrambled:
            single += _certified(results, _largest(group), panel, receiver)
        if receiver not in ("ensemble", *_CONTROLS):
            continue
        for row, jammer in itertools.product(_largest(group), ("apg", "pgd")):
            at = [row["psr_db"]], [100 * row["jammers"][jammer]]
            whole += [points(panel, ACCURACY, f"under {jammer.upper()}", *at)[0] | {"dots": True}]
        for same in map(_largest, grouped(group, ["certifier"])):
            name, place = same[0]["certifier"], f"{backend}\n{encoder}" + "\nscrambled" * scrambled
            label = f"certified by {name}, {same[0]['samples']} samples"
            whole += _certified(results, same, panel, label)
            spent = list(map(_milliseconds, same))
            times += points("", ("", "ms a sample"), name, [place] * len(same), spent)
    title = results.run["data"]
    files = draw(whole, title, "accuracy_by_psr") | draw(times, title, "certification_time")
    if several:
        files |= draw(_by_snr(results.rows), title, "accuracy_by_snr")
    return files | (draw(single, f"Certified: {title}", "experts_by_psr") if single else {})


def report_for(several_snrs: bool) -> Report:
    """Per-sample files are named by their SNR only in a run that has several."""
    keys = [key for key in _LINE if several_snrs or key != "snr_db"]
    return Report((*keys, "certifier"), table, plots)
