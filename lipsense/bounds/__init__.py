"""Certifiers: ways to bound a network's logits over a threat."""

import pkgutil

from torch import Tensor, nn

from lipsense.bounds.base import Certifier
from lipsense.errors import InputError
from lipsense.threat import Domain

CERTIFIERS = {
    "radius": "lipsense.bounds.lipschitz:Radius",
    "interval": "lipsense.bounds.interval:Interval",
    "ibp": "lipsense.bounds.lirpa:Ibp",
    "crown-ibp": "lipsense.bounds.lirpa:CrownIbp",
    "cap": "lipsense.bounds.lirpa:Cap",
    "crown": "lipsense.bounds.lirpa:Crown",
    "alpha-crown": "lipsense.bounds.lirpa:AlphaCrown",
    "smoothing": "lipsense.bounds.smoothing:Smoothing",
}


def create(
    name: str, network: nn.Sequential, example: Tensor, norm: str, domain: Domain
) -> Certifier:
    if name not in CERTIFIERS:
        raise InputError(f"unknown certifier {name!r}; choose from {', '.join(CERTIFIERS)}")
    try:
        return pkgutil.resolve_name(CERTIFIERS[name])(network, example, norm, domain)
    except InputError as error:
        raise InputError(f"the certifier {name} does not apply: {error}") from None
