"""Certified robustness from Lipschitz sensors and Markov-logic reasoning."""

from typing import TYPE_CHECKING

from lipsense.lazy import exports

if TYPE_CHECKING:
    from lipsense.attack import pgd as pgd
    from lipsense.bounds.lipschitz import layer_constants as layer_constants
    from lipsense.certification import Certificate as Certificate
    from lipsense.certification import certify as certify
    from lipsense.errors import InputError as InputError
    from lipsense.model import Classifier as Classifier
    from lipsense.reasoning.knowledge_base import KnowledgeBase as KnowledgeBase
    from lipsense.storage import load as load
    from lipsense.storage import save as save

__all__, __getattr__, __dir__ = exports(
    __name__,
    ("layers",),
    attack=["pgd"],
    certification=["Certificate", "certify"],
    errors=["InputError"],
    model=["Classifier"],
    storage=["load", "save"],
    **{"bounds.lipschitz": ["layer_constants"], "reasoning.knowledge_base": ["KnowledgeBase"]},
)
