"""`lipsense reason`: marginals, their bounds and the most probable world, from files."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.experiment.tables import Row, Table, rows_as_csv
from lipsense.reasoning.knowledge_base import MAX_LOGIT, KnowledgeBase
from lipsense.reasoning.learning import learn_from_evidence
from lipsense.reasoning.syntax import atom_name, split_atom
from lipsense.search import holds, largest_radius
from lipsense.spreadsheet import ROW_NAMES, Sheet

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
    most_probable: bool = False
    learn: Sequence[str] = ()
    csv: bool = False


@dataclass(frozen=True)
class Readings:
    """A sensor with only an interval has its middle as its logit."""

    samples: list[str]
    sensors: list[str]
    logits: Tensor
    lower: Tensor
    upper: Tensor

    @classmethod
    def read(cls, path: Path) -> "Readings":
        sheet = Sheet.read(path)
        lines = list(sheet.lines())
        samples = [str(index) for index in range(len(lines))]
        columns: dict[str, dict[str, Tensor]] = {}
        for heading in sheet.headings:
            if heading.lower() in ("id", ROW_NAMES):
                samples = [line[heading] for _, line in lines]
                continue
            text, *end = re.split(r"(?i)\s*[. ](lower|upper)$", heading)
            try:
                ends = columns.setdefault(atom_name(*split_atom(text)), {})
            except InputError as error:
                raise InputError(f"{path}: the heading {error}; quote one with a comma") from None
            if (key := "".join(end).lower()) in ends:
                raise InputError(f"{path} has the column {heading} twice")
            values = sheet.numbers(lines, [heading], -MAX_LOGIT, MAX_LOGIT)
            ends[key] = torch.from_numpy(values[:, 0])
        triples = []
        for atom, ends in columns.items():
            if ("lower" in ends) != ("upper" in ends):
                raise InputError(f"{path} needs both {atom}.lower and {atom}.upper")
            lower, upper = (ends[key if key in ends else ""] for key in ("lower", "upper"))
            logits = ends.get("", (lower + upper) / 2)
            if len(wrong := ((lower > logits) | (logits > upper)).nonzero()):
                line = lines[int(wrong[0])][0]
                raise InputError(f"{path}, line {line}: {atom} needs lower <= logit <= upper")
            triples.append(torch.stack([logits, lower, upper]))
        if not triples:
            raise InputError(f"{path} has no column of logits")
        return cls(samples, list(columns), *torch.stack(triples, 2))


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


def answer(options: Query) -> str:
    empty = torch.zeros(1, 0, dtype=torch.float64)
    seen = Readings.read(options.sensors) if options.sensors else Readings([""], [], *[empty] * 3)
    if options.eps and not seen.sensors:
        raise InputError("--eps moves the sensors' logits, so it needs --sensors")
    asks = seen.sensors or options.query or options.closed_world or options.most_probable
    if options.learn and (asks or not options.evidence):
        raise InputError("--learn takes --evidence, and no sensors, queries or closed world")
    if options.learn and options.evidence:
        return learn_from_evidence(options.rules, options.evidence, options.learn).rstrip() + "\n"
    kb = KnowledgeBase.read(
        options.rules, seen.sensors, evidence=options.evidence, closed_world=options.closed_world
    )
    asked, note = _asked(kb, options.query), {}
    lower, upper = seen.lower - options.eps, seen.upper + options.eps
    if options.most_probable:
        found = _world(kb, seen.logits, lower, upper)
        columns = {name: t.expand(-1, len(kb.atoms))[:, asked] for name, t in found.items()}
        note = {"method": "exact"} if seen.sensors else {}
    else:
        columns = {"probability": kb.marginals(seen.logits)[:, asked]}
        if bool((lower < upper).any()):
            atoms = [kb.atoms[number] for number in asked]
            bounds = kb.bounds(lower, upper, options.method, branches=options.branches, atoms=atoms)
            columns["lower"], columns["upper"] = bounds
            note = {"method": bounds.method}
    values = {name: tensor.tolist() for name, tensor in columns.items()}
    rows: list[Row] = [
        ({"sample": sample} if seen.sensors else {})
        | {"atom": kb.atoms[number]}
        | {name: table[row][place] for name, table in values.items()}
        | note
        for row, sample in enumerate(seen.samples)
        for place, number in enumerate(asked)
    ]
    if options.csv:
        return rows_as_csv(rows)
    lines = [{name: _shown(name, value) for name, value in row.items()} for row in rows]
    return Table(lines, words=1 + bool(seen.sensors)).markdown()
