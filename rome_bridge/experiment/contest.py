"""The contest: whole receivers by certifier, in accuracy, training time and certification time."""

from lipsense.experiment.results import Results
from lipsense.reporting.panels import draw, points
from lipsense.reporting.tables import Row, Table, grouped, left_out, summary
from rome_bridge.experiment.curves import (
    WHOLE,
    certified_curve,
    milliseconds,
    on_most_samples,
    several,
)

_LINK = "backend", "encoder", "scrambled", "snr_db"


def _entries(rows: list[Row]) -> list[list[list[Row]]]:
    """[link][certifier]: a whole receiver's rows, on the most samples that the certifier had."""
    links = grouped((row for row in rows if row["receiver"] in WHOLE), _LINK)
    return [list(map(on_most_samples, grouped(link, ["certifier"]))) for link in links]


def _line(rows: list[Row], every: list[Row], name: str, measure: str) -> dict[str, str]:
    row, by_power = rows[0], grouped(rows, ["psr_db"])
    line = {"experts": row["backend"], "encoder": row["encoder"], "certifier": name}
    if several(every, "scrambled"):
        line["scrambled"] = "yes" if row["scrambled"] else "no"
    if several(every, "snr_db"):
        line["SNR dB"] = f"{row['snr_db']:g}"
    line |= {"samples": str(row["samples"])} | left_out(row)
    line["clean %"] = summary((seed["clean"] for seed in by_power[0]), 100, 1)
    for seeds in by_power:
        line[f"{seeds[0]['psr_db']:g} dB"] = summary((seed[measure] for seed in seeds), 100, 1)
    return line


def table(rows: list[Row]) -> Table:
    """Certified accuracy at each PSR. No certifier can pass the attacks on its own samples."""
    lines = []
    for link in _entries(rows):
        for same in link:
            name, confidence = same[0]["certifier"], same[0]["confidence"]
            name += f" ({100 * confidence:g}%)" if confidence else ""
            seeds = grouped(same, ["psr_db"])[0]
            times = {
                "train s": summary((seed["expert_seconds"] for seed in seeds), 1, 0),
                "certify ms": summary(map(milliseconds, same), 1, 3).partition(" ")[0],
            }
            lines.append(_line(same, rows, name, "certified") | times)
        by_size = {same[0]["samples"]: same for same in link}
        for size in sorted(by_size, reverse=True):
            lines.append(_line(by_size[size], rows, "(attacked)", "attacked"))
    return Table(lines, words=3)


def _best(link: list[list[Row]], every: list[Row]) -> list[Row]:
    """The certifier with the most certified on the samples that all had; among equals, the one
    that also had the most samples."""
    fewest = min(same[0]["samples"] for same in link)

    def merit(same: list[Row]) -> tuple[float, int]:
        keys = {key: same[0][key] for key in (*_LINK, "receiver", "certifier")}
        shared = (row for row in every if (keys | {"samples": fewest}).items() <= row.items())
        return round(sum(row["certified"] for row in shared), 9), same[0]["samples"]

    return max(link, key=merit)


def files(results: Results) -> dict[str, bytes]:
    """The table, and a plot of each receiver under the certifier that suits it best."""
    rows, curves, times = results.rows, [], []
    most = max(row["samples"] for row in rows)
    for link in _entries(rows):
        best = _best(link, rows)
        row = best[0]
        place = row["backend"] + f", {row['encoder']}" * (row["encoder"] != "frozen")
        place += ", scrambled" * row["scrambled"]
        place += f", SNR {row['snr_db']:g} dB" * several(rows, "snr_db")
        series = f"{place}: {row['certifier']}"
        series += f", {row['samples']} samples" * (row["samples"] < most)
        curves += certified_curve(results, best, "certified", series)
        spent = [row["expert_seconds"] for row in best if row["expert_seconds"] is not None]
        times += points("training the experts", ("", "seconds"), series, [""] * len(spent), spent)
        spent = list(map(milliseconds, best))
        times += points("certifying", ("", "ms a sample"), series, [""] * len(spent), spent)
    whole = [row for link in _entries(rows) for same in link for row in same]
    plot = draw(curves + times, results.run["data"], "contest")
    return table(rows).files("contest", whole) | plot
