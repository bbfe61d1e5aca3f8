"""Learning weights from an evidence file, which may hold several independent databases."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.io.files import read_text
from lipsense.reasoning.grounding import ground, templates_of, weight_copies
from lipsense.reasoning.knowledge_base import KnowledgeBase
from lipsense.reasoning.learning import learn_weights
from lipsense.reasoning.signature import Signature
from lipsense.reasoning.syntax import Node, Source


class _Training(KnowledgeBase):
    """One database with the `predicted` atoms hidden. Its likelihood includes the `others`'."""

    def __init__(self, rules: Source, database: Source, predicted: Sequence[str]) -> None:
        declared = [str(each.children[0].children[0]) for each in rules.of_kind("bare")]
        if missing := set(predicted) - set(declared):
            raise InputError(f"the rules have no predicate {min(missing)}")
        if closed := set(predicted) & set(rules.closed):
            raise InputError(f"{min(closed)} is declared closed-world, so it cannot be predicted")
        whole = ground(rules, database, declared, set())
        true = {whole.atoms[atom] for atom, value in whole.known.items() if value}

        def hidden(line: Node) -> Node:
            if line.data != "fact":
                return line
            sign, atom = line.children
            sign = "?" if atom.children[0] in predicted else "!" if sign == "?" else sign
            return Node("fact", [sign, atom], line.meta)

        given = dataclasses.replace(database, statements=list(map(hidden, database.statements)))
        super().__init__(rules, [], given, [name for name in declared if name not in predicted])
        self.world = torch.tensor([[atom in true for atom in self.atoms]])
        self.others: list[_Training] = []

    def log_likelihood(
        self, observed: Tensor, logits: Tensor | None = None, *, weights: Tensor | None = None
    ) -> Tensor:
        own = super().log_likelihood(observed, logits, weights=weights)
        return sum((kb.log_likelihood(kb.world, weights=weights) for kb in self.others), own)


def _written_out(rules: Source, databases: list[Source]) -> Source:
    """The rules with a formula for each constant that a '+' variable has in any database."""
    every = [line for database in databases for line in database.statements]
    signature = Signature(rules, dataclasses.replace(databases[0], statements=every), rules.closed)
    copies = weight_copies(templates_of(rules, signature))
    weights = [weight for weight, each in zip(rules.weights, copies, strict=True) for _ in each]
    return Source.parse(rules.with_weights(weights, copies), rules.name, "rules")


def learn_from_databases(path: Path, evidence: Path, predicted: Sequence[str]) -> str:
    """The rule text whose weights best predict these predicates' evidence from the rest.

    Each database is one whole world: every atom that it does not make true is false.
    """
    rules = Source.parse(read_text(path), str(path), "rules")
    databases = Source.databases(read_text(evidence), str(evidence))
    if len(databases) > 1 and any(map(rules.marked_variables, rules.statements)):
        rules = _written_out(rules, databases)
    first, *others = (_Training(rules, database, predicted) for database in databases)
    first.others = others
    return learn_weights(first, first.world).text
