"""CSV tables with a column of labels, and the budgets of their features."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lipsense.data.reading import Part, Reading, Source
from lipsense.data.spool import collect
from lipsense.errors import InputError, listing
from lipsense.spreadsheet import ROW_NAMES, Sheet

_LABELS = ("label", "target", "class", "y")
_NAMES = ("id", "index", "unnamed: 0", ROW_NAMES)
_BATCH_CELLS = 1 << 16


def _label(sheet: Sheet, reading: Reading) -> str:
    if reading.label:
        return sheet.heading(reading.label)
    found = [heading for heading in sheet.headings if heading.lower() in _LABELS]
    if len(found) != 1:
        raise InputError(
            f"name the column of {sheet.path} that holds the classes with --label; "
            f"it has {listing(sheet.headings)}"
        )
    return found[0]


def read_table(path: Path, reading: Reading) -> Source:
    """Every other column is a feature, but for those ignored and those that name the rows."""
    sheet = Sheet.read(path)
    label = _label(sheet, reading) if reading.labelled else None
    naming = [h for h in sheet.headings if h.lower() in _NAMES and h != label]
    left_out = {label, *naming, *map(sheet.heading, reading.ignore)}
    if reading.features:
        features = list(map(sheet.heading, reading.features))
    else:
        features = [heading for heading in sheet.headings if heading not in left_out]
    if not features:
        raise InputError(f"{path} has no column of features")
    labels, names = [], []

    def batches() -> Iterator[np.ndarray]:
        lines = sheet.lines()
        while batch := list(itertools.islice(lines, max(1, _BATCH_CELLS // len(features)))):
            for number, line in batch:
                if label and not line[label]:
                    raise InputError(f"{path}, line {number}: {label} is empty")
                labels.append(line[label] if label else "")
                names.append(line[naming[-1]] if naming else f"line {number}")
            yield sheet.numbers(batch, features, advice="; --ignore leaves a column out")

    samples = collect(batches(), path)
    samples.names = np.array(names, object)
    return Source([Part(samples, labels)], layout={"features": features, "label": label})


def read_budgets(path: Path, features: Sequence[str] | None, count: int) -> list[float]:
    """One line under the features' headings, or a line `feature, budget` for each."""
    sheet = Sheet.read(path)
    lines = list(itertools.islice(sheet.lines(), count + 1))
    if len(lines) == 1:
        headings = [h for h in sheet.headings if h != ROW_NAMES]
        wanted = list(map(sheet.heading, features)) if features else headings
        values = sheet.numbers(lines, wanted, 0)[0]
    elif len(sheet.headings) == 2:
        key, value = sheet.headings
        rows = {line[key].casefold(): (number, line) for number, line in lines}
        if missing := [name for name in features or () if name.casefold() not in rows]:
            raise InputError(f"{path} has no budget for {missing[0]!r}; 0 holds a feature fixed")
        if len(rows) < len(lines) or len(lines) > count:
            raise InputError(f"{path} must name each of the {count} features once")
        chosen = [rows[name.casefold()] for name in features] if features else lines
        values = sheet.numbers(chosen, [value], 0)[:, 0]
    else:
        raise InputError(f"{path} needs one line of budgets, or two columns: feature and budget")
    if len(values) != count:
        raise InputError(f"{path} has {len(values)} budgets for {count} features")
    return values.tolist()
