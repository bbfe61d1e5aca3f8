"""Reads the ROME authors' published curves, to draw them beside ours."""

from pathlib import Path

from lipsense.errors import InputError
from lipsense.io.spreadsheet import Sheet
from lipsense.reporting.panels import points
from lipsense.reporting.tables import Row
from rome_bridge.experiment.curves import ACCURACY

COUNTERPARTS = {  # for each column of the authors' file, our matching figure and series
    "no_defence_under_apg": ("16", "no defence"),
    "rome_under_apg": ("16", "ROME, general case"),
    "no_defence_under_gaussian": ("9", "Gaussian"),
}


def read_reference(path: Path) -> list[Row]:
    """Accuracies as fractions, by `psr_db`. A line whose PSR is `clean` is skipped."""
    sheet = Sheet.read(path)
    columns = {heading.lower(): heading for heading in sheet.headings}
    if "psr_db" not in columns or not set(COUNTERPARTS) & set(columns):
        raise InputError(f"{path} needs the column psr_db, and one of {', '.join(COUNTERPARTS)}")
    curves = [name for name in COUNTERPARTS if name in columns]
    table = sheet.rows([columns[name] for name in ("psr_db", *curves)])
    table = table.where([psr.lower() != "clean" for psr in table.text(columns["psr_db"])])
    powers = table.numbers([columns["psr_db"]])[:, 0].tolist()
    rows: list[Row] = []
    for name in (name for name in COUNTERPARTS if name in columns):
        percents = (100 * table.numbers([columns[name]], 0, 1))[:, 0].tolist()
        rows += points(name.replace("_", " "), ACCURACY, "published", powers, percents)
    return rows
