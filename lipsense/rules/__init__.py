"""The rule files that ship with lipsense, and the choice of rules for a data set."""

from collections.abc import Sequence
from pathlib import Path

from lipsense.reasoning.decision import Reasoner
from lipsense.reasoning.knowledge_base import KnowledgeBase


def reasoner_for(classes: Sequence[str], shipped: str | None, path: Path | None = None) -> Reasoner:
    """The user's rule file, else the shipped one, else the single rule "exactly one class"."""
    if path is None and shipped is None:  # numbers, because class names may hold any text
        numbers = ", ".join(map(str, range(len(classes))))
        kb = KnowledgeBase.parse(f"label = {{{numbers}}}\nClass(label!)\n")
        return Reasoner(kb, kb.atoms)
    kb = KnowledgeBase.read(path or Path(__file__).with_name(f"{shipped}.mln"))
    return Reasoner.for_classes(kb, classes)
