"""ROME, a wireless receiver under semantic jamming, with certificates against every jammer."""

from typing import TYPE_CHECKING

from lipsense.lazy import exports

if TYPE_CHECKING:
    from rome_bridge.certification import Certificate as Certificate
    from rome_bridge.certification import certify as certify
    from rome_bridge.channel import Channel as Channel
    from rome_bridge.channel import Reception as Reception
    from rome_bridge.diagnostics import diagnose as diagnose
    from rome_bridge.models.ensemble import Ensemble as Ensemble
    from rome_bridge.models.link import Link as Link
    from rome_bridge.models.storage import load as load
    from rome_bridge.models.storage import save as save

__all__, __getattr__, __dir__ = exports(
    __name__,
    (),
    certification=["Certificate", "certify"],
    channel=["Channel", "Reception"],
    diagnostics=["diagnose"],
    **{
        "models.ensemble": ["Ensemble"],
        "models.link": ["Link"],
        "models.storage": ["load", "save"],
    },
)
