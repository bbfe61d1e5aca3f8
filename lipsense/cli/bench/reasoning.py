"""Marginals beside pgmpy's variable elimination, and bounds on large networks."""

import functools
from typing import Any

import torch

from lipsense import rules
from lipsense.cli.bench.timing import Tables, median_seconds, peer
from lipsense.reasoning.knowledge_base import KnowledgeBase

_seconds = functools.partial(median_seconds, device=torch.device("cpu"))


def _chain(length: int) -> KnowledgeBase:
    links = [f"1.5 A{i} <=> A{i + 1}" for i in range(length - 1)]
    return KnowledgeBase.parse("\n".join([f"A{i}" for i in range(length)] + links))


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


def tables(device: torch.device) -> Tables:
    """Reasoning always runs on the CPU."""
    yield "Microseconds for one sample's marginals", marginals()
    yield "Bounds on large networks", bounds()
