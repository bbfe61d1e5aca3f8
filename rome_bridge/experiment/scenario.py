"""Turns options into the data, channel and threat that both jamming experiments work with."""

import math
from dataclasses import replace
from pathlib import Path

from lipsense.data import Split
from lipsense.data.arrays import SymbolReading
from lipsense.devices import choose_device
from lipsense.errors import InputError
from lipsense.experiment.inputs import agreed_order, choose_data, reading_for
from lipsense.io.plugins import user_module
from lipsense.reasoning.decision import Reasoner
from rome_bridge.channel import Channel
from rome_bridge.experiment.settings import LinkOptions
from rome_bridge.models.link import LinkMetadata
from rome_bridge.models.recorded import encoded
from rome_bridge.presets import PRESETS
from rome_bridge.threat import Threat, threat_named
from rome_bridge.training.stages import Stages
from rome_bridge.training.system import System


def channels_for(options: LinkOptions, metadata: LinkMetadata) -> list[Channel]:
    """One for each SNR. `metadata` supplies what the options leave out."""
    name = options.channel or metadata.channel or "awgn"
    snrs = options.snr or [13.0 if metadata.snr_db is None else metadata.snr_db]
    subcarriers = options.subcarriers or metadata.subcarriers
    mse = metadata.estimate_mse if options.estimate_mse is None else options.estimate_mse
    return [Channel(name, snr_db, subcarriers, mse) for snr_db in dict.fromkeys(snrs)]


def threat_for(options: LinkOptions, metadata: LinkMetadata) -> Threat:
    return threat_named(options.threat or metadata.threat or "energy")


def describe(channels: list[Channel], threat: Threat) -> str:
    first, snrs = channels[0], ", ".join(f"{each.snr_db:g}" for each in channels)
    text = f"{first.name} at {snrs} dB"
    if first.subcarriers > 1:
        text += f", {first.subcarriers} subcarriers"
    if first.estimate_mse:
        text += f", estimate MSE {first.estimate_mse:g}"
    return f"{text}, {threat.name}-limited jammer"


class Scenario:
    """`metadata` is a checkpoint's, and supplies the defaults.

    Models are trained on `channel`, and tested on each of `channels`, which differ in their SNR.
    """

    def __init__(self, options: LinkOptions, metadata: LinkMetadata) -> None:
        self.options, self.device = options, choose_device(options.device)
        self.channels, self.threat = channels_for(options, metadata), threat_for(options, metadata)
        self.channel = self.channels[0]
        features = agreed_order("features", options.features, metadata.layout.features)
        reading = reading_for(options, None)
        reading = replace(reading, features=features, own=bool(options.own_encoder))
        reading = reading if options.own_encoder else SymbolReading(**vars(reading))
        self.data = choose_data(options, metadata, reading)[1]
        if options.own_encoder:
            own = user_module(options.own_encoder, options.weights, "encoder").to(self.device)
            self.data = encoded(self.data, own, self.device)
        elif options.weights:
            raise InputError("--weights goes with --own-encoder")
        single = (Split(split.x.float(), split.y) for split in (self.data.train, self.data.test))
        self.data = replace(self.data, train=next(single), test=next(single))
        self.preset = PRESETS[metadata.preset or options.preset]
        if options.epochs:
            samples = math.ceil(options.epochs * len(self.data.train))
            self.preset = replace(
                self.preset, baseline=replace(self.preset.baseline, samples=samples)
            )
        self.preset = replace(self.preset, sensor_seconds=options.seconds)
        self.index = self.data.test.spread_sample(options.limit)
        self.test = self.data.test[self.index].to(self.device)
        self.subset = self.test.spread_sample(options.subset or self.preset.subset)

    @property
    def title(self) -> str:
        return f"{self.data.name}, {describe(self.channels, self.threat)}"

    def system(self, out: Path, seed: int, rules: Reasoner | None = None) -> System:
        stages = Stages(self.options.stages or out / "stages", self.device)
        return System(self.data, self.preset, self.channel, self.threat, seed, stages, rules)
