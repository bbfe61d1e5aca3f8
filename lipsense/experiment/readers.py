"""Certifies and attacks a reader of several inputs on labelled samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lipsense.devices import clock
from lipsense.errors import InputError
from lipsense.experiment.evaluation import Outcome, check_outcome, survivors
from lipsense.reporting import tables
from lipsense.reporting.tables import FLAGS, Row, Table
from lipsense.structured.budgets import Budget
from lipsense.structured.reader import Reader
from lipsense.structured.structure import Inputs

_KEYS = ("query", "certifier", "budget", "norm", "eps", "faults")


@torch.no_grad()
def evaluate_reader(
    reader: Reader,
    x: Inputs,
    answers: Tensor,
    norm: str,
    eps: float,
    *,
    query: str | None = None,
    shared: bool = False,
    faults: int = 0,
    certifier: str | Mapping[str, str] | None = None,
    seed: int = 0,
) -> Outcome:
    """Whether each answer is right, survives the attack, and is certified. The attack raises if it
    breaks a certificate."""
    structure = reader.structure
    threat: dict[str, Any] = {"query": query, "shared": shared, "faults": faults}
    parts, budget = structure.split(x), Budget.of(structure, norm, eps, shared, faults)
    device, asked = parts[0].device, structure.query(query)
    if not 0 < len(parts[0]) == len(asked.observed(answers)):
        raise InputError(f"there are {len(parts[0])} samples and {len(answers)} answers")
    answers = torch.as_tensor(answers, device=device).reshape(len(parts[0]), -1)
    first = {name: part[:1] for name, part in zip(structure.inputs, parts, strict=True)}
    reader.prepare(first, norm, certifier).certificate(query, budget, False)  # loads the kernels
    start = clock(device)
    batch = reader.prepare(x, norm, certifier)
    batch.certificate(query, budget, search=False)  # what is timed leaves out the search
    seconds, found = clock(device) - start, batch.certificate(query, budget, search=True)
    clean = (found.prediction.reshape(answers.shape) == answers).all(1)

    def attack(rows: Tensor, **effort: Any) -> Tensor:
        chosen = {name: part[rows] for name, part in zip(structure.inputs, parts, strict=True)}
        return reader.attack(chosen, answers[rows], norm, eps, seed=seed, **threat | effort)[1]

    alive = survivors(attack, clean, clean & found.certified)
    right = replace(found, prediction=clean)
    outcome = check_outcome(right, torch.ones_like(clean), clean, alive, True, seconds)
    return replace(outcome, certificate=found)


@dataclass(frozen=True)
class ReaderReport:
    """A row and an outcome for each budget. `table` has `markdown()` and `latex()`."""

    rows: list[Row]
    outcomes: list[Outcome]
    table: Table


def report_reader(
    reader: Reader, x: Inputs, answers: Tensor, norm: str, eps: Sequence[float], **options: Any
) -> ReaderReport:
    """The clean, attacked and certified accuracy of a reader at each budget in `eps`.

    `options` are `query`, `shared`, `faults` and `certifier` of `Reader.certify`, and a `seed`.
    """
    budgets = [eps] if isinstance(eps, int | float) else eps
    if isinstance(budgets, Mapping) or not len(budgets):
        raise InputError("a report needs a list of budgets, each of which is for all inputs")
    outcomes = [evaluate_reader(reader, x, answers, norm, each, **options) for each in budgets]
    rows = [
        {
            "query": options.get("query") or "the whole world",
            "budget": "shared" if options.get("shared") else "each input",
            "faults": options.get("faults", 0),
            "samples": len(outcome.clean),
            **{
                n: getattr(outcome.certificate, n)
                for n in ("certifier", "norm", "eps", "confidence")
            },
            **{name: getattr(outcome, name).double().mean().item() for name in FLAGS},
            "certify_seconds": outcome.seconds,
        }
        for outcome in outcomes
    ]
    return ReaderReport(rows, outcomes, tables.accuracies(rows, _KEYS))
