"""The rule files that ship with lipsense, builders of others, and the choice for a data set."""

from collections.abc import Sequence
from pathlib import Path

from lipsense.reasoning.decision import Reasoner, with_sensors
from lipsense.reasoning.hierarchy import KIND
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
    if path is None:  # a shipped hierarchy follows from the class, and needs no sensors
        kb = with_sensors(kb, [atom for atom in kb.sensors if not atom.startswith(KIND)])
    return Reasoner.for_classes(kb, classes)
