"""`lipsense bench --suite receiver`: an ensemble of the quick preset's size, untrained."""

import functools

import torch

from lipsense.cli.bench.timing import Tables, median_seconds, peak_megabytes
from lipsense.model import Classifier
from rome_bridge.certification import certify
from rome_bridge.channel import Channel, normalise_power
from rome_bridge.models.ensemble import Ensemble
from rome_bridge.presets import PRESETS
from rome_bridge.threat import threat_named
from rome_bridge.training.system import EXPERTS, sensor_backend

_SHAPE = 8, 8, 8
_MOST = {"radius": 4096, "ibp": 256, "crown": 16}


@torch.no_grad()
def tables(device: torch.device) -> Tables:
    def sensor(outputs: int) -> Classifier:
        setting = _SHAPE, threat_named("energy"), PRESETS["quick"]
        return Classifier(sensor_backend("groupsort", outputs, -10, *setting).network)

    receiver = Ensemble([sensor(10) for _ in range(EXPERTS)], sensor(EXPERTS)).to(device)
    rows = []
    for batch in 1, 16, 256, 4096:
        reception = Channel()(normalise_power(torch.randn(batch, *_SHAPE, device=device)))
        jobs = {"forward": functools.partial(receiver, reception.received)} | {
            name: functools.partial(certify, receiver, reception, -15, certifier=name, search=False)
            for name, most in _MOST.items()
            if batch <= most
        }
        times = {name: 1000 * median_seconds(job, device) for name, job in jobs.items()}
        rows.append(
            {"batch": batch, **times, "radius peak MB": peak_megabytes(jobs["radius"], device)}
        )
    yield "Milliseconds for a receiver of four experts and a detector, on 256 symbols", rows
