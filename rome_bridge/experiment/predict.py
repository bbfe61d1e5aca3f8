"""`lipsense predict` on a link: each sample's class, and its largest certified PSR."""

from collections.abc import Iterator

import torch

from lipsense.data import read_inputs
from lipsense.data.arrays import SymbolReading
from lipsense.devices import choose_device
from lipsense.errors import InputError
from lipsense.reporting.tables import Row
from rome_bridge.certification import certify
from rome_bridge.experiment.scenario import channels_for, describe, threat_for
from rome_bridge.experiment.settings import PredictSettings
from rome_bridge.models.storage import load_link


def predictions(settings: PredictSettings) -> Iterator[list[Row]]:
    """Sends each sample through one draw of the channel. All files are checked before any is."""
    assert settings.checkpoint is not None
    device = choose_device(settings.device)
    link = load_link(settings.checkpoint, device)
    metadata, layout = link.metadata, link.metadata.layout
    (channel,), threat = channels_for(settings, metadata), threat_for(settings, metadata)
    reading = SymbolReading(
        shape=link.input_shape, pixels=layout.pixels, size=layout.size, mode=layout.mode
    )
    splits = []
    for source in settings.inputs:
        for split in read_inputs(source, reading)[0]:
            try:
                for x in split.chunks():
                    link.checked_inputs(x)
            except InputError as error:
                raise InputError(f"{source}: {error}") from None
            splits.append(split)
    usual = link.receiver.members[0].metadata.certifier or "radius"
    options = {"threat": threat.name, "noise": settings.noise}
    options["certifier"] = next(iter(settings.certifier), usual)
    generator = torch.Generator(device).manual_seed(settings.seed[0])
    for part in (split[span] for split in splits for span in split.spans()):
        reception = channel(link.encode(part.x.to(device)), generator)
        found = certify(link.receiver, reception, settings.psr, search=True, **options)
        sure = "" if found.confidence is None else f", confidence {found.confidence:g}"
        budget = f"PSR {settings.psr:g} dB, {describe([channel], threat)}{sure}"
        with torch.no_grad():  # a noise ball's prediction is that of the signal without noise
            answers = link.receiver(reception.received).argmax(1)
        answers = found.prediction.where(found.max_psr_db.isfinite(), answers)
        columns = answers, found.radius, found.max_psr_db, found.certified
        lines = zip(part.names, *(each.tolist() for each in columns), strict=True)  # type: ignore[arg-type]
        yield [
            {
                "sample": sample,
                "class": link.classes[y],
                "radius": radius,
                "max_psr_db": largest if settings.csv else f"{largest:g}",
                "certified": int(certified),
                "budget": budget,
            }
            for sample, y, radius, largest, certified in lines
        ]
