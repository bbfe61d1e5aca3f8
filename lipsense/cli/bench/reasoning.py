"""Marginals beside pgmpy's variable elimination, and bounds on large networks."""

import functools
import random
from typing import Any

import torch

from lipsense import rules
from lipsense.cli.bench.timing import Tables, median_seconds, peer
from lipsense.reasoning.knowledge_base import KnowledgeBase

_seconds = functools.partial(median_seconds, device=torch.device("cpu"))


def _chain(length: int) -> KnowledgeBase:
    return _linked([(i, i + 1) for i in range(length - 1)], [1.5] * (length - 1))


def _linked(links: list[tuple[int, int]], weights: list[float]) -> KnowledgeBase:
    atoms = [f"A{i}" for i in range(1 + max(map(max, links)))]
    formulas = [f"{w} A{a} <=> A{b}" for w, (a, b) in zip(weights, links, strict=True)]
    return KnowledgeBase.parse("\n".join(atoms + formulas))


def _logits(kb: KnowledgeBase, batch: int) -> torch.Tensor:
    seeded = torch.Generator().manual_seed(0)
    return 2 * torch.randn(batch, len(kb.sensors), dtype=torch.float64, generator=seeded)


def _pgmpy_seconds(network: Any, variables: list[str]) -> float:
    from pgmpy.inference import VariableElimination

    engine = VariableElimination(network)
    return _seconds(lambda: [engine.query([name], show_progress=False) for name in variables])


def marginals() -> list[dict[str, Any]]:
    """pgmpy's time leaves out building its network, which each new sample would need."""
    networks = {
        "digits.mln": rules.reasoner_for(list("0123456789"), "digits").kb,
        "chain of 40": _chain(40),
        "Luhn, 8 digits": KnowledgeBase.parse(rules.luhn(8)),
    }
    pgmpy, rows = peer("pgmpy"), []
    for name, kb in networks.items():
        logits = _logits(kb, 1000)
        one, many = (_seconds(functools.partial(kb.marginals, logits[:n])) / n for n in (1, 1000))
        row = {"rules": name, "batch 1": 1e6 * one, "batch 1,000": 1e6 * many}
        if pgmpy:
            network, names = kb.to_pgmpy(logits[:1]), [v.name for v in kb.program.variables]
            single, every = (_pgmpy_seconds(network, asked) for asked in (names[:1], names))
            row |= {"pgmpy": 1e6 * every, "pgmpy, one variable": 1e6 * single}
            row["speed-up"] = every / many
        rows.append(row)
    return rows


def bounds() -> list[dict[str, Any]]:
    """Every logit may move by 0.5."""
    chain, rows = _chain(200), []
    z = _logits(chain, 100)
    for method in "lagrangian", "exact":
        job = functools.partial(chain.bounds, z - 0.5, z + 0.5, method)
        low, high = job()
        name, width = f"chain of 200, 100 samples, every atom, {method}", (high - low).mean().item()
        rows.append({"job": name, "seconds": _seconds(job), "mean width": width})
    code = KnowledgeBase.parse(rules.luhn(16))
    y = _logits(code, 1000)
    seconds = _seconds(lambda: code.world_margin(code.most_probable(y), y - 0.5, y + 0.5))
    return [
        *rows,
        {"job": "Luhn, 16 digits, 1,000 strings, read and certified", "seconds": seconds},
    ]


def _reached_width(kb: KnowledgeBase, lower: torch.Tensor, upper: torch.Tensor) -> float:
    """The mean range of one sample's marginals over the corners that their gradients lead to.
    The exact bounds are at least this wide."""
    ends = []
    for sign in -1, 1:
        z = ((lower + upper) / 2).repeat(len(kb.atoms), 1)
        for _ in range(6):
            own = kb.marginals(z.requires_grad_()).diagonal()
            z = upper.where(sign * torch.autograd.grad(own.sum(), z)[0] > 0, lower)
        ends.append(kb.marginals(z).diagonal())
    return (ends[1] - ends[0]).mean().item()


def loops() -> list[dict[str, Any]]:
    """Default bounds on every atom, for one sample whose logits may each move by 0.5."""
    ring = [(i, (i + 1) % 200) for i in range(200)]
    ladder = [(i, i + 2) for i in range(198)] + [(i, i + 1) for i in range(0, 200, 2)]
    grid = [(i, i + 30) for i in range(870)] + [(i, i + 1) for i in range(900) if i % 30 < 29]
    signs, rows = random.Random(0).choices([-1, 1], k=len(grid)), []
    networks: dict[str, tuple[KnowledgeBase, list[int | None]]] = {
        "ring of 200, weights 1.5": (_linked(ring, [1.5] * len(ring)), [None]),
        "ladder of 200, weights 1.5": (_linked(ladder, [1.5] * len(ladder)), [None]),
        "ladder of 200, weights ±3": (
            _linked(ladder, [3 * s for s in signs[: len(ladder)]]),
            [None],
        ),
        "30 x 30 grid, weights ±1": (_linked(grid, list(signs)), [0, 1000, 100_000]),
    }
    for name, (kb, budgets) in networks.items():
        z = _logits(kb, 1)
        for steps in budgets:
            job = functools.partial(kb.bounds, z - 0.5, z + 0.5, steps=steps)
            low, high = found = job()
            method = found.method + f", {steps} steps" * (steps is not None)
            row = {"rules": name, "method": method, "seconds": _seconds(job)}
            row["mean width"] = (high - low).mean().item()
            if kb.tractable:
                row["reached at corners"] = _reached_width(kb, z - 0.5, z + 0.5)
            rows.append(row)
    return rows


def tables(device: torch.device) -> Tables:
    """Reasoning always runs on the CPU."""
    yield "Microseconds for one sample's marginals", marginals()
    yield "Bounds on large networks", bounds()
    yield "Bounds on networks with loops", loops()
