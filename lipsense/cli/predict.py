"""`lipsense predict`: each sample's class, its certified radius and the rules that decided it."""

import decimal
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from lipsense.certification import ModelCertifier
from lipsense.data import Split
from lipsense.data.loading import read_unlabelled
from lipsense.data.table import read_budgets
from lipsense.devices import choose_device
from lipsense.errors import InputError, listing
from lipsense.experiment import checkpoints
from lipsense.experiment.evaluation import file_certificate
from lipsense.experiment.inputs import (
    check_deviations,
    metadata_of,
    reading_for,
    with_budget,
)
from lipsense.experiment.settings import Settings
from lipsense.io.metadata import DataLayout, Metadata
from lipsense.model import ABSTAIN, Classifier
from lipsense.reasoning.explanation import deciding_rules
from lipsense.reporting.tables import UNITS, Row, Table, rows_as_csv, show_budget
from lipsense.threat import Threat

_MOST_RULES = 3
_ANSWER = ("class", "radius", "certified", "budget", "runner-up", "rules", "possible", "statement")
_BLANK = dict.fromkeys(("sample", *_ANSWER, "attributes", "missing", "error"), "")
# Markdown leaves these out where they are empty.
_OPTIONAL = ("rules", "statement", "attributes", "missing", "error")
_DOWN = decimal.Context(4, decimal.ROUND_FLOOR)  # a printed radius is never larger than the proof


def _explained(
    model: Classifier, x: Tensor, prediction: Tensor
) -> tuple[list[int], list[str], list[str]]:
    """Each sample's closest rival, the rules against it, and the attributes that are detected.

    Neither rests on a sensor that is not known to mean its name.
    """
    logits, winners = model.logits(x).nan_to_num(), prediction.clamp_min(0)
    rivals = model.decide(logits).scatter(1, winners[:, None], -torch.inf).argmax(1)
    if not model.reasoner:
        return rivals.tolist(), [""] * len(x), [""] * len(x)
    kb, meant = model.reasoner.kb, model.attribute_sensors()
    texts, doubted = kb.text.split("\n"), [atom for atom, known in meant.items() if not known]

    def cited(line: int, odds: float) -> str:
        weight = f"{odds:+.1f}" if math.isfinite(odds) else "decisive"
        return f"line {line} ({weight}): {texts[line - 1].strip()}"

    rules = deciding_rules(model.reasoner, logits, winners, rivals, doubted)
    detected = (itertools.compress(kb.sensors, row) for row in (logits > 0).tolist())
    return (
        rivals.tolist(),
        ["; ".join(itertools.starmap(cited, found[:_MOST_RULES])) for found in rules],
        ["; ".join(filter(meant.get, atoms)) for atoms in detected],
    )


@torch.no_grad()
def _rows(
    model: Classifier, part: Split, threat: Threat, eps: float, unit: str | None, name: str | None
) -> Iterator[Row]:
    batch = ModelCertifier(model, part.x, threat, certifier=name).prepare(part.x)
    found = batch.certificate(part.padded(eps, threat.norm), search=True)
    possible = batch.possible(part.covering(eps, threat.norm).to(part.x.device), found)
    hierarchy = model.hierarchy(possible.shape[1])
    found = file_certificate(found, part, eps)
    rivals, rules, attributes = _explained(model, part.x, found.prediction)
    names, statements = hierarchy.classes, hierarchy.finest(possible)
    sure = "" if found.confidence is None else f", confidence {found.confidence:g}"
    budget = f"{found.norm} {show_budget(found.eps)}{UNITS[unit]}{sure}"
    missing, spans = [""] * len(part), model.metadata.layout.spans
    if schema := threat.schema:
        gaps = part.x[:, [span.start for span in spans.values()]].isnan().tolist()
        missing = ["; ".join(itertools.compress(spans, row)) for row in gaps]
        if schema.categorical:
            changes = f"{schema.changes} may change" if schema.changes else "fixed"
            budget += f", categories: {changes}"
    columns = (t.tolist() for t in (found.prediction, found.radius, found.certified, possible))
    lines = zip(part.names, *columns, strict=True)  # type: ignore[arg-type]
    for row, (sample, y, radius, certified, remaining) in enumerate(lines):
        yield _BLANK | {
            "sample": sample,
            "class": "(abstains)" if y == ABSTAIN else names[y],
            "radius": radius,
            "certified": int(certified),
            "budget": budget + (", missing cells in their training range" if missing[row] else ""),
            "runner-up": names[rivals[row]],
            "rules": "" if y == ABSTAIN else rules[row],
            "possible": "; ".join(itertools.compress(names, remaining)),
            "statement": statements[row] or "",
            "attributes": "" if y == ABSTAIN else attributes[row],
            "missing": missing[row],
        }


def _refused_rows(model: Classifier, split: Split, rows: Tensor) -> Iterator[tuple[int, str]]:
    """Those of a table's rows that the model refuses, each with the cause, found by halving."""
    try:
        model.check_inputs(model.filled(split[rows].x))
    except InputError as error:
        if len(rows) == 1:
            yield int(rows), str(error)
        for half in rows.chunk(2) if len(rows) > 1 else ():
            yield from _refused_rows(model, split, half)


def _usable(span: slice, count: int, errors: dict[int, str]) -> Tensor:
    return torch.tensor([row for row in range(count)[span] if row not in errors], dtype=torch.long)


def _units(
    settings: Settings, metadata: Metadata, layout: DataLayout, shape: tuple[int, ...]
) -> tuple[Sequence[float] | None, str | None]:
    if settings.budgets == "std":
        check_deviations(metadata)
    if settings.budgets in (None, "std"):
        return metadata.units, metadata.unit
    if settings.budgets == "raw":
        return None, None
    if len(shape) != 1:
        raise InputError(f"--budgets needs vectors, not samples of {list(shape)}")
    return read_budgets(Path(str(settings.budgets)), layout, shape[0]), "budgets"


def _column_order(layouts: dict[str, DataLayout], is_stated: bool) -> Sequence[str] | None:
    """The one order of the tables' features. Where the model states it, they were read in it."""
    tables = [(source, layout.features) for source, layout in layouts.items() if layout.features]
    for (one, first), (other, second) in itertools.pairwise(tables):
        if first != second and not is_stated:
            raise InputError(
                f"{one} has the columns {listing(first)}, and {other} has {listing(second)}; "
                "give the model's order with --features"
            )
    return tables[0][1] if tables else None


def predictions(settings: Settings, inputs: Sequence[str]) -> Iterator[list[Row]]:
    """Every file is read and checked before any is answered. A table's bad row gets its error in
    place of an answer."""
    device, given = choose_device(settings.device), checkpoints.read_checkpoint(settings)
    assert given is not None
    settings = with_budget(settings, metadata := metadata_of(given))
    (eps,), reading = settings.eps, reading_for(settings, given)
    reading = replace(reading, tolerant=True)
    sources = {source: read_unlabelled(source, reading) for source in inputs}
    layouts = {source: found.layout for source, (_, found) in sources.items()}
    features = _column_order(layouts, bool(reading.features))
    models: dict[object, Classifier] = {}  # the user's module is traced for each shape and domain

    def model_for(split: Split, layout: DataLayout) -> Classifier:
        pixels = bool(layout.pixels)
        key = None if isinstance(given, Classifier) else (split.shape, pixels)
        if key not in models:
            domain = settings.domain or ((0, 1) if pixels else None)
            known = domain, reading.classes, replace(layout, features=features)
            model = checkpoints.prepare(given, settings, split[:32].x, *known)  # type: ignore[arg-type]
            models[key] = model.to(device)
        return models[key]

    jobs = []
    for source in inputs:
        splits, found = sources[source]
        for split in splits:
            errors = dict(found.errors)
            if not len(usable := _usable(slice(None), len(split), errors)):
                raise InputError(errors[0])
            try:
                model = model_for(split.subset(usable[:32]), found.layout)
                for span in split.spans():
                    if not found.layout.features:
                        model.check_inputs(model.filled(split[span].x))
                        continue
                    for row, cause in _refused_rows(
                        model, split, _usable(span, len(split), errors)
                    ):
                        errors[row] = f"{source}, {split.names[row]}: {cause}"  # type: ignore[index]
            except InputError as error:
                raise InputError(f"{source}: {error}") from None
            if len(errors) == len(split):
                raise InputError(errors[0])
            jobs.append((model, split, errors))
    layout = metadata.layout
    if not layout.features:
        layout = DataLayout(features=reading.features or features)
    units, unit = _units(settings, metadata, layout, jobs[0][1].shape)
    certifier = next(iter(settings.certifier), None)
    for model, split, errors in jobs:
        threat = model.threat(settings.norm, split[:1].x.to(device), units or "raw")
        for span in split.spans():
            part = split[_usable(span, len(split), errors)].to(device)
            answers = _rows(model, part, threat, eps, unit, certifier)
            yield [
                _BLANK | {"sample": split.names[row], "certified": 0, "error": errors[row]}  # type: ignore[index]
                if row in errors
                else next(answers)
                for row in range(len(split))[span]
            ]


def report(batches: Iterator[list[Row]], as_csv: bool) -> Iterator[str]:
    """The output, piece by piece. After the last piece, it raises if any row was bad."""
    errors: list[str] = []

    def noted(rows: list[Row]) -> list[Row]:
        errors.extend(row["error"] for row in rows if row.get("error"))
        return rows

    yield from _pieces(map(noted, batches), as_csv)
    if errors:
        count = (
            f"{len(errors)} rows have no answer; the first is" if errors[1:] else "no answer for"
        )
        raise InputError(f"{count} {errors[0]}")


def _pieces(batches: Iterator[list[Row]], as_csv: bool) -> Iterator[str]:
    """CSV is streamed, and Markdown comes whole."""
    if as_csv:
        for index, rows in enumerate(batches):
            yield rows_as_csv(rows).partition("\n")[2] if index else rows_as_csv(rows)
        return
    lines = [
        row
        | {
            "radius": "" if row.get("error") else f"{_DOWN.create_decimal(row['radius']):g}",
            "certified": "yes" if row["certified"] else "no",
        }
        for rows in batches
        for row in rows
    ]
    idle = {name for name in _OPTIONAL if not any(line.get(name) for line in lines)}
    if all(
        line["certified"] == "yes" or line.get("error") for line in lines
    ):  # these would repeat the class
        idle |= {"possible", "statement"}
    lines = [{name: cell for name, cell in line.items() if name not in idle} for line in lines]
    yield Table(lines, words=len(lines[0])).markdown()
