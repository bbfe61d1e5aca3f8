"""Certified robustness from Lipschitz sensors and Markov-logic reasoning."""

from typing import TYPE_CHECKING

from lipsense.lazy import exports

if TYPE_CHECKING:
    from lipsense.attack import pgd as pgd
    from lipsense.bounds.lipschitz import layer_constants as layer_constants
    from lipsense.certification import BatchCertifier as BatchCertifier
    from lipsense.certification import Certificate as Certificate
    from lipsense.certification import certify as certify
    from lipsense.errors import InputError as InputError
    from lipsense.experiment.runner import train as train
    from lipsense.exporting import export as export
    from lipsense.model import Classifier as Classifier
    from lipsense.network.conversion import convert as convert
    from lipsense.reasoning.decision import Reasoner as Reasoner
    from lipsense.reasoning.interface import Interface as Interface
    from lipsense.reasoning.knowledge_base import KnowledgeBase as KnowledgeBase
    from lipsense.reasoning.learning import learn_weights as learn_weights
    from lipsense.storage import load as load
    from lipsense.storage import save as save
    from lipsense.strings import StringReader as StringReader

__all__, __getattr__, __dir__ = exports(
    __name__,
    ("layers", "rules"),
    attack=["pgd"],
    certification=["BatchCertifier", "Certificate", "certify"],
    errors=["InputError"],
    exporting=["export"],
    model=["Classifier"],
    storage=["load", "save"],
    strings=["StringReader"],
    **{
        "bounds.lipschitz": ["layer_constants"],
        "network.conversion": ["convert"],
        "experiment.runner": ["train"],
        "reasoning.decision": ["Reasoner"],
        "reasoning.interface": ["Interface"],
        "reasoning.learning": ["learn_weights"],
        "reasoning.knowledge_base": ["KnowledgeBase"],
    },
)
