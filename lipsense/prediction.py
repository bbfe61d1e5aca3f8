"""`lipsense predict`: each sample's class, its certified radius and the rules that decided it."""

import decimal
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lipsense.certification import ABSTAIN, certify
from lipsense.data import Split, read_inputs
from lipsense.data.table import read_budgets
from lipsense.devices import choose_device
from lipsense.errors import InputError
from lipsense.experiment import checkpoints
from lipsense.experiment.inputs import (
    check_deviations,
    default_budget,
    expectations,
    own_units,
)
from lipsense.experiment.settings import Settings, show_budget
from lipsense.experiment.tables import UNITS, Row, Table, rows_as_csv
from lipsense.model import Classifier
from lipsense.reasoning.explanation import deciding_rules

_MOST_RULES = 3
_DOWN = decimal.Context(4, decimal.ROUND_FLOOR)  # a printed radius is never larger than the proof


@torch.no_grad()
def _explained(model: Classifier, x: Tensor, prediction: Tensor) -> tuple[Tensor, list[str]]:
    """Each sample's closest rival, and the rules against it."""
    logits, winners = model.logits(x), prediction.clamp_min(0)
    rivals = model.decide(logits).scatter(1, winners[:, None], -torch.inf).argmax(1)
    if not model.reasoner:
        return rivals, [""] * len(x)
    texts = model.reasoner.kb.text.split("\n")
    return rivals, [
        "; ".join(
            f"line {n} ({odds:+.1f}): {texts[n - 1].strip()}" for n, odds in found[:_MOST_RULES]
        )
        for found in deciding_rules(model.reasoner, logits, winners, rivals)
    ]


def _rows(model: Classifier, part: Split, unit: str | None, **threat: Any) -> Iterator[Row]:
    found = certify(model, part.x, **threat)
    rivals, rules = _explained(model, part.x, found.prediction)
    sure = "" if found.confidence is None else f", confidence {found.confidence:g}"
    budget = f"{found.norm} {show_budget(found.eps)}{UNITS[unit]}{sure}"
    columns = (t.tolist() for t in (found.prediction, found.radius, found.certified, rivals))
    for name, y, radius, certified, rival, why in zip(part.names, *columns, rules, strict=True):  # type: ignore[arg-type]
        answer, runner_up = (model.classes[c] if model.classes else str(c) for c in (y, rival))
        yield {
            "sample": name,
            "class": "(abstains)" if y == ABSTAIN else answer,
            "radius": radius,
            "certified": int(certified),
            "budget": budget,
            "runner-up": runner_up,
            "rules": "" if y == ABSTAIN else why,
        }


def _units(settings: Settings, model: Classifier, features: int) -> tuple[Any, str | None]:
    layout = model.settings.get("layout", {})
    if settings.budgets == "std":
        check_deviations(model)
    if settings.budgets in (None, "std"):
        return own_units(model.settings)
    if settings.budgets == "raw":
        return None, None
    return read_budgets(Path(str(settings.budgets)), layout.get("features"), features), "budgets"


def predictions(settings: Settings, inputs: Sequence[str]) -> Iterator[list[Row]]:
    """Every file is read before any is answered."""
    device, model = choose_device(settings.device), checkpoints.stored_model(settings)
    settings = replace(
        settings, norm=settings.norm or (model and model.settings.get("norm")) or "linf"
    )
    reading = expectations(settings, model)
    splits = [read_inputs(source, **reading, enlarges=settings.norm != "l2") for source in inputs]
    model = model or checkpoints.own_model(settings, splits[0][:32].x, settings.domain, None)  # type: ignore[arg-type]
    model = checkpoints.with_settings(model, settings).to(device)
    for source, split in zip(inputs, splits, strict=True):
        try:
            for x in split.chunks():
                model.check_inputs(x)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
    units, unit = _units(settings, model, splits[0].shape[0])
    (eps,) = settings.eps or [default_budget(settings, model.settings)]
    threat = {"norm": settings.norm, "eps": eps, "units": units}
    threat["certifier"] = next(iter(settings.certifier), None)
    for split in splits:
        for span in split.spans():
            yield list(_rows(model, split[span].to(device), unit, **threat))


def report(settings: Settings, inputs: Sequence[str], as_csv: bool) -> Iterator[str]:
    """CSV comes as it is made."""
    batches = predictions(settings, inputs)
    if as_csv:
        for index, rows in enumerate(batches):
            yield rows_as_csv(rows).partition("\n")[2] if index else rows_as_csv(rows)
        return
    lines = [
        row
        | {
            "radius": f"{_DOWN.create_decimal(row['radius']):g}",
            "certified": "yes" if row["certified"] else "no",
        }
        for rows in batches
        for row in rows
    ]
    if not any(line["rules"] for line in lines):
        lines = [{name: cell for name, cell in line.items() if name != "rules"} for line in lines]
    yield Table(lines, words=len(lines[0])).markdown()
