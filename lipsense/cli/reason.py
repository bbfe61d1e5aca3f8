"""`lipsense reason`: marginals, their bounds and the most probable world, from files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lipsense.bounds.search import holds, largest_radius
from lipsense.errors import InputError, listing
from lipsense.reasoning.databases import learn_from_databases
from lipsense.reasoning.knowledge_base import MAX_LOGIT, KnowledgeBase
from lipsense.reasoning.sensor_file import Readings
from lipsense.reporting.tables import Row, Table, rows_as_csv

_ROUNDED = {"lower": math.floor, "upper": math.ceil, "radius": math.floor}  # always outwards


@dataclass(frozen=True)
class Query:
    """The options of `lipsense reason`."""

    rules: Path
    evidence: Path | None = None
    closed_world: Sequence[str] = ()
    query: list[str] | None = None
    sensors: Path | None = None
    eps: float = 0.0
    method: str | None = None
    branches: int = 0
    steps: int | None = None
    most_probable: bool = False
    learn: Sequence[str] = ()
    csv: bool = False


def _asked(kb: KnowledgeBase, names: list[str] | None) -> list[int]:
    if names is None:
        known = kb.program.known
        return [n for n in range(len(kb.atoms)) if n not in known] or list(range(len(kb.atoms)))
    found = []
    for name in names:
        family = [number for number, atom in enumerate(kb.atoms) if atom.startswith(f"{name}(")]
        found += family or [kb.index(name)]
    return list(dict.fromkeys(found))


def _world(kb: KnowledgeBase, logits: Tensor, lower: Tensor, upper: Tensor) -> dict[str, Tensor]:
    """The radius is how much further every interval could stretch."""
    world, zero = kb.most_probable(logits), logits.new_zeros(len(logits))

    def margins(rows: Tensor, eps: Tensor) -> Tensor:
        box = lower[rows] - eps[:, None], upper[rows] + eps[:, None]
        clamped = (end.clamp(-MAX_LOGIT, MAX_LOGIT) for end in box)
        found = kb.world_margin(world[rows], *clamped)[:, None]
        return found.where((torch.cat(box, 1).abs() <= MAX_LOGIT).all(1, keepdim=True), torch.nan)

    if not kb.sensors:
        return {"true": world.int()}
    at_zero = margins(torch.arange(len(logits)), zero)
    radius = largest_radius(margins, zero, at_zero, 60)[:, None]
    return {"true": world.int(), "certified": holds(at_zero).int()[:, None], "radius": radius}


def _shown(heading: str, value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{_ROUNDED.get(heading, round)(value * 1e6) / 1e6:.6f}"


def _rows(kb: KnowledgeBase, seen: Readings, atoms: list[str], options: Query) -> list[list[Row]]:
    """For each sample, a row for each atom."""
    asked, note = list(map(kb.index, atoms)), {}
    lower = (seen.lower - options.eps).where(seen.lower.isfinite(), -MAX_LOGIT)
    upper = (seen.upper + options.eps).where(seen.upper.isfinite(), MAX_LOGIT)
    box = seen.logits.clamp(-MAX_LOGIT, MAX_LOGIT), lower, upper
    logits, lower, upper = (values.where(seen.certain == 0, 0) for values in box)
    if options.most_probable:
        found = _world(kb, logits, lower, upper)
        columns = {name: t.expand(-1, len(kb.atoms))[:, asked] for name, t in found.items()}
        note = {"method": "exact"} if seen.sensors else {}
    else:
        columns = {"probability": kb.marginals(logits)[:, asked]} if kb.tractable else {}
        if options.eps or seen.has_intervals or not kb.tractable:
            bounds = kb.bounds(
                lower,
                upper,
                options.method,
                branches=options.branches,
                steps=options.steps,
                atoms=atoms,
            )
            columns["lower"], columns["upper"] = bounds
            note = {"method": bounds.method}
    values = {name: tensor.tolist() for name, tensor in columns.items()}
    return [
        [
            ({"sample": sample} if seen.sensors else {})
            | {"atom": atom}
            | {name: table[row][place] for name, table in values.items()}
            | note
            for place, atom in enumerate(atoms)
        ]
        for row, sample in enumerate(seen.samples)
    ]


def _given(kb: KnowledgeBase, certain: Tensor, where: str) -> KnowledgeBase:
    """Adds the sensors that are certainly false (-1) or true (1) to the evidence."""
    signs = zip(kb.sensors, certain.tolist(), strict=True)
    if not (facts := ["!" * (sign < 0) + atom for atom, sign in signs if sign]):
        return kb
    evidence = "\n".join([kb.evidence, *facts])
    try:
        return kb.parse(kb.text, kb.sensors, evidence=evidence, closed_world=kb.closed_world)
    except InputError:
        raise InputError(
            f"{where}: the hard rules and the evidence rule out {listing(facts)}"
        ) from None


def _table(kb: KnowledgeBase, seen: Readings, options: Query) -> list[Row]:
    atoms = [kb.atoms[number] for number in _asked(kb, options.query)]
    answers: dict[int, list[Row]] = {}
    for group in seen.by_evidence():
        given = _given(kb, group.certain[0], f"{options.sensors}, line {group.lines[0]}")
        answers.update(zip(group.lines, _rows(given, group, atoms, options), strict=True))
    return [row for line in seen.lines for row in answers[line]]


def answer(options: Query) -> str:
    seen = Readings.read(options.sensors) if options.sensors else Readings.none()
    if options.eps and not seen.sensors:
        raise InputError("--eps moves the sensors' logits, so it needs --sensors")
    asks = seen.sensors or options.query or options.closed_world or options.most_probable
    if options.learn and (asks or not options.evidence):
        raise InputError("--learn takes --evidence, and no sensors, queries or closed world")
    if options.learn and options.evidence:
        return learn_from_databases(options.rules, options.evidence, options.learn).rstrip() + "\n"
    each = KnowledgeBase.read_all(
        options.rules, seen.sensors, evidence=options.evidence, closed_world=options.closed_world
    )
    tables = [_table(kb, seen, options) for kb in each]
    rows = tables[0]
    if several := len(tables) > 1:
        rows = [{"database": n} | row for n, table in enumerate(tables, 1) for row in table]
    if options.csv:
        return rows_as_csv(rows)
    lines = [{name: _shown(name, value) for name, value in row.items()} for row in rows]
    return Table(lines, words=1 + bool(seen.sensors) + several).markdown()
