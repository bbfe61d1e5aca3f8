"""Certifiers: ways to bound a network's logits over a threat."""

import pkgutil
from dataclasses import replace

from torch import Tensor, nn

from lipsense.bounds.base import Certifier
from lipsense.bounds.regional import Regional
from lipsense.errors import InputError
from lipsense.layers import Regions
from lipsense.network.precision import OWN, Precision
from lipsense.threat import Threat

CERTIFIERS = {
    "radius": "lipsense.bounds.lipschitz:Radius",
    "interval": "lipsense.bounds.interval:Interval",
    "ibp": "lipsense.bounds.lirpa.certifiers:Ibp",
    "crown-ibp": "lipsense.bounds.lirpa.certifiers:CrownIbp",
    "cap": "lipsense.bounds.lirpa.certifiers:Cap",
    "crown": "lipsense.bounds.lirpa.certifiers:Crown",
    "alpha-crown": "lipsense.bounds.lirpa.certifiers:AlphaCrown",
    "smoothing": "lipsense.bounds.smoothing:Smoothing",
}


def create(
    name: str, network: nn.Sequential, example: Tensor, threat: Threat, precision: Precision = OWN
) -> Certifier:
    if name not in CERTIFIERS:
        raise InputError(f"unknown certifier {name!r}; choose from {', '.join(CERTIFIERS)}")
    if len(network) and isinstance(network[0], Regions):
        regions, parts = network[0], []
        for index, (part, x) in enumerate(
            zip(regions.networks, regions.crops(example), strict=True)
        ):
            assert isinstance(part, nn.Sequential)  # it is frozen
            units = None if threat.units is None else regions.crops(threat.units[None])[index][0]
            parts.append(create(name, part, x, replace(threat, units=units), precision))
        return Regional(parts, network, example, threat, precision)
    try:
        return pkgutil.resolve_name(CERTIFIERS[name])(network, example, threat, precision)
    except InputError as error:
        raise InputError(f"the certifier {name} does not apply: {error}") from None
