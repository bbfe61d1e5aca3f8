"""The rule files that ship with lipsense, builders of others, and the choice for a data set."""

from collections.abc import Sequence
from pathlib import Path

from lipsense.reasoning.decision import Reasoner
from lipsense.reasoning.knowledge_base import KnowledgeBase
from lipsense.rules.builders import class_attributes, hierarchy, luhn, one_of, symbols, table_factor

__all__ = [
    "class_attributes",
    "hierarchy",
    "luhn",
    "one_of",
    "reasoner_for",
    "symbols",
    "table_factor",
]


def reasoner_for(classes: Sequence[str], shipped: str | None, path: Path | None = None) -> Reasoner:
    """The user's rule file, else the shipped one, else the single rule "exactly one class"."""
    if path is None and shipped is None:  # numbers, because class names may hold any text
        kb = KnowledgeBase.parse(one_of(range(len(classes))))
        return Reasoner(kb, kb.atoms)
    kb = KnowledgeBase.read(path or Path(__file__).with_name(f"{shipped}.mln"))
    return Reasoner.for_classes(kb, classes)
