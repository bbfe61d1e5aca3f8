"""Tables with a column of labels, and the budgets of their features."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from lipsense.data import categories
from lipsense.data.attributes import from_cells
from lipsense.data.reading import Part, Reading, Source
from lipsense.data.samples import Split
from lipsense.data.spool import collect
from lipsense.errors import InputError, listing
from lipsense.io import cells
from lipsense.io.metadata import DataLayout, features_of
from lipsense.io.spreadsheet import ROW_NAMES, Sheet

_LABELS = ("label", "target", "class")
_NAMES = ("id", "index", *(f"unnamed: 0{n}" for n in ("", ".1", ".2", ".3")), ROW_NAMES)


def _has_fractions(sheet: Sheet, heading: str) -> bool:
    numbers = [cells.plain_number(cell) for cell in sheet.preview(heading)]
    return any("." in number for number in numbers if number)


def _label(sheet: Sheet, reading: Reading) -> str:
    """A column `y` is the label only if it does not look like a coordinate."""
    if reading.label:
        return sheet.heading(reading.label)
    found = [heading for heading in sheet.headings if heading.lower() in _LABELS]
    others = [h.lower() for h in sheet.headings if h.lower() not in _NAMES]
    coordinates = "x" in others and len(others) > 2
    found += [
        heading
        for heading in sheet.headings
        if heading.lower() == "y" and not coordinates and not _has_fractions(sheet, heading)
    ]
    if len(found) != 1:
        raise InputError(
            f"name the column of {sheet.path} that holds the classes with --label; "
            f"it has {listing(sheet.headings)}"
        )
    return found[0]


def _is_measurement(sheet: Sheet, heading: str) -> bool:
    """Whether a column is a feature. One called `id` or `index` may name the samples instead."""
    if heading.lower() not in _NAMES:
        return True
    numbers = [cells.plain_number(cell) for cell in sheet.preview(heading)]
    if heading.lower() not in ("id", "index") or not all(numbers):
        return False
    if _has_fractions(sheet, heading):
        return True
    counts = [[str(start + n) for n in range(len(numbers))] for start in (0, 1)]
    if heading.lower() == "index" and numbers not in counts:
        raise InputError(
            f"{sheet.path}: the column {heading!r} may be a measurement or name the samples; "
            f"rename it to keep it as a feature, or give --ignore {heading}"
        )
    return False


def _check_labels(
    sheet: Sheet,
    heading: str,
    labels: list[str],
    lines: list[int],
    decimal: str | None,
    known: Sequence[str],
) -> None:
    """Refuses a missing label, and a number whose point or comma may group thousands, unless
    it is among a model's `known` classes."""
    distinct = list(dict.fromkeys(labels))
    words = [text for text in distinct if not cells.is_number(text)]
    decimal = cells.decimal_mark(distinct) or decimal
    for text in (text for text in distinct if text not in known):
        if not text:
            cause = "is empty"
        elif cells.is_missing(text, among_numbers=len(words) == 1 and len(distinct) > 2):
            cause = f"is {text!r}, a missing label; fill it in, or rename a class of that name"
        elif cells.may_group_thousands(text) and (not decimal or decimal not in text):
            cause = f"is {text!r}: {cells.ambiguity(decimal)}"
        else:
            continue
        raise InputError(f"{sheet.path}, line {lines[labels.index(text)]}: {heading} {cause}")


def _categories(
    sheet: Sheet, reading: Reading, headings: list[str]
) -> tuple[list[str], dict[str, Sequence[str]]]:
    """The columns to read, and the names in those that are categorical."""
    if not reading.learns_columns:
        return headings, {sheet.heading(h): n for h, n in (reading.layout.categories or {}).items()}
    stated = list(map(sheet.heading, reading.categories))
    if others := [heading for heading in stated if heading not in headings]:
        raise InputError(f"--categories names {others[0]!r}, which is no feature of {sheet.path}")
    found, unusable = categories.find(sheet, headings, stated)
    return [heading for heading in headings if heading not in unusable], dict(found)


def _with_flags(layout: DataLayout, samples: Split) -> DataLayout:
    """A column that holds 0 and 1, and nothing else, is categorical too."""
    seen = torch.zeros(3, *samples.shape, dtype=torch.bool)
    for x in samples.chunks():
        seen |= torch.stack([x == 0, x == 1, (x != 0) & (x != 1) & ~x.isnan()]).any(1)
    is_flag, named = (seen[0] & seen[1] & ~seen[2]).tolist(), layout.categories or {}
    spans = layout.spans.items()
    found = {h: named.get(h, []) for h, span in spans if h in named or is_flag[span.start]}
    return replace(layout, categories=found or None)


def read_table(path: Path, reading: Reading) -> Source:
    """Every column is a feature, but for the labels, those ignored and those that name the rows."""
    expected = [*_LABELS, "y", *_NAMES, reading.label or "", *(reading.features or ())]
    sheet = Sheet.read(path, [*expected, *reading.attributes])
    sheet = sheet.tolerant() if reading.tolerant else sheet
    label = _label(sheet, reading) if reading.labelled else None
    attributes: dict[str, list[str]] = {sheet.heading(name): [] for name in reading.attributes}
    left_out = {label, *attributes, *map(sheet.heading, reading.ignore)}
    if not label:  # a file that is only read for its features may still hold its labels
        left_out |= {heading for heading in sheet.headings if heading.lower() in _LABELS}
    if reading.features:
        features = list(map(sheet.heading, reading.features))
    else:
        features = [h for h in sheet.headings if h not in left_out and _is_measurement(sheet, h)]
    features, named = _categories(sheet, reading, features)
    if not features:
        raise InputError(f"{path} has no column of features")
    if twice := [heading for heading in attributes if heading in (label, *features)]:
        raise InputError(f"{path}: {twice[0]!r} is the label or a feature, so it is no attribute")
    naming = [h for h in sheet.headings if h.lower() in _NAMES and h not in (label, *features)]
    labels: list[str] = []
    names: list[str] = []
    lines: list[int] = []
    decimal, has_gaps = None, False
    gaps = reading.learns_columns or bool(reading.layout.ranges)
    advice = "; --ignore leaves a column out" if not reading.layout.features else ""
    advice += ", and --categories reads it as names" if reading.learns_columns else ""
    if reading.tolerant:  # a short line is the cause of any other fault in it
        sheet.check_lengths(features)

    def batches() -> Iterator[np.ndarray]:
        nonlocal decimal, has_gaps
        for rows in sheet.chunks([heading for heading in features if not named.get(heading)]):
            decimal, numbers = rows.decimal, rows.lines
            lines.extend(numbers)
            labels.extend(rows.text(label) if label else [""] * len(rows.cells))
            names.extend(rows.text(naming[-1]) if naming else [f"line {n}" for n in numbers])
            for heading, texts in attributes.items():
                texts.extend(rows.text(heading))
            yield (values := categories.encode(rows, features, named, gaps, advice))
            has_gaps |= bool(np.isnan(values).any())

    samples = collect(batches(), path, gaps=True)
    if has_gaps and not reading.tolerant:
        sheet.check_lengths(features)
    for texts in names, labels:
        try:
            cells.refuse_totals(texts, f"{path}, line {lines[-1]}")
        except InputError as error:
            if sheet.errors is None:
                raise
            sheet.errors[lines[-1]] = str(error)
    if label:
        _check_labels(sheet, label, labels, lines, decimal, reading.classes or ())
    samples.names = np.array(names, object)
    used = {label, reading.label, *features, *attributes, *naming}
    unused = [h for h in sheet.headings if h not in used and h.lower() not in _LABELS]
    features = [name for h in features for name in features_of(h, named.get(h))]
    if len(set(features)) < len(features):
        raise InputError(
            f"{path}: a column and a category are both {max(features, key=features.count)!r}"
        )
    layout = DataLayout(
        features=features,
        label=label,
        unused=unused or None,
        categories=named or None,
        ranges=reading.layout.ranges,
    )
    layout = _with_flags(layout, samples) if reading.learns_columns else layout
    errors = {row: cause for row, n in enumerate(lines) if (cause := (sheet.errors or {}).get(n))}
    source = Source([Part(samples, labels)], layout=layout, errors=errors)
    if attributes:
        source.attributes, samples.attributes = from_cells(attributes, path)
    return source


def _budget_columns(sheet: Sheet) -> tuple[str, str] | None:
    """The headings of the names and of the budgets, if the file has a line for each feature."""
    headings = sheet.headings
    named = {heading.lower(): heading for heading in headings}
    if {"feature", "budget"} <= named.keys():
        return named["feature"], named["budget"]
    if len(headings) != 2:
        return None
    first, second = (all(map(cells.is_number, sheet.preview(heading))) for heading in headings)
    if len(sheet.top) == 1 and first == second:
        return None
    return (headings[1], headings[0]) if first and not second else (headings[0], headings[1])


def read_budgets(path: Path, layout: DataLayout, count: int) -> list[float]:
    """A budget for each of `count` features. A categorical column needs none, and is then fixed."""
    if not (named := layout.categories):
        return _budgets(path, layout.features, count)
    spans, units = layout.spans, np.zeros(count)
    for heading, value in zip(spans, _budgets(path, list(spans), len(spans), named), strict=True):
        if value and named.get(heading):
            raise InputError(
                f"{path}: {heading!r} holds names, so its budget must be 0; "
                "--category-changes lets it change"
            )
        units[spans[heading]] = value
    return units.tolist()


def _budgets(
    path: Path, features: Sequence[str] | None, count: int, optional: Collection[str] = ()
) -> list[float]:
    """One line under the features' headings, or a line `feature, budget` for each."""
    sheet = Sheet.read(path, features or ())
    one_line = len(sheet.top) == 1
    if (count - len(optional) <= 1 or not one_line) and (columns := _budget_columns(sheet)):
        rows = sheet.rows(columns[1:])
        written, values = rows.text(columns[0]), rows.numbers(columns[1:], 0)[:, 0]
        spell = str if set(features or written) <= set(written) else cells.folded
        places = {spell(name): place for place, name in enumerate(written)}
        absent = [name for name in features or () if spell(name) not in places]
        if missing := [name for name in absent if name not in optional]:
            raise InputError(f"{path} has no budget for {missing[0]!r}; 0 holds a feature fixed")
        if len(places) < len(written) or len(written) > count - len(absent):
            raise InputError(f"{path} must name each of the {count} features once")
        values = np.append(values, 0)[[places.get(spell(name), -1) for name in features or written]]
    elif one_line:
        headings = [heading for heading in sheet.headings if heading != ROW_NAMES]
        listed = set(map(cells.folded, headings))
        given = [
            name not in optional or cells.folded(name) in listed for name in features or headings
        ]
        wanted = list(map(sheet.heading, itertools.compress(features or headings, given)))
        values = np.zeros(len(given))
        values[given] = sheet.rows(wanted).numbers(wanted, 0).ravel()
    else:
        raise InputError(f"{path} needs one line of budgets, or two columns: feature and budget")
    if len(values) != count:
        raise InputError(f"{path} has {len(values)} budgets for {count} features")
    return values.tolist()
