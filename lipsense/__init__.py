"""Certified robustness from Lipschitz sensors and Markov-logic reasoning."""

import importlib
from typing import TYPE_CHECKING, Any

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

# Names resolve on first use, so that `--help` does not wait for torch.
_HOMES = {
    "Certificate": "certification",
    "Classifier": "model",
    "InputError": "errors",
    "KnowledgeBase": "reasoning.knowledge_base",
    "certify": "certification",
    "layer_constants": "bounds.lipschitz",
    "load": "storage",
    "pgd": "attack",
    "save": "storage",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "layers":
        return importlib.import_module("lipsense.layers")
    if name not in _HOMES:
        raise AttributeError(f"module 'lipsense' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lipsense.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
