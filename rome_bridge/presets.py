"""Sizes and training lengths. `paper` has the sizes of the ROME paper's Table II."""

from dataclasses import dataclass

from rome_bridge.models.networks import Stages


@dataclass(frozen=True)
class BaselineSizes:
    stem: int
    stages: Stages  # the last one's channels set the number of symbols
    expert_width: int
    samples: int
    learning_rate: float
    rectified: bool = True  # the paper's last ReLU, which spends much of the power on a constant


@dataclass(frozen=True)
class Preset:
    """Lengths are in training samples."""

    baseline: BaselineSizes
    co_training: int
    sensors: str  # the sensing backends' preset
    sensor_samples: int
    defence_samples: int
    agent_steps: int  # of the PGD that defences train against
    detector_blocks: int
    detector_samples: int
    generator_width: int | None  # None gives the encoder's stages and an image-sized trigger
    generator_samples: int
    learning_rate: float  # for hardening G0; new networks take five times this
    attack_steps: int
    attack_restarts: int
    subset: int  # test samples for slow certifiers
    sensor_seconds: float | None = None  # if set, it replaces `sensor_samples`


PRESETS = {
    "quick": Preset(
        BaselineSizes(16, ((24, 1, 2), (32, 1, 2), (8, 1, 1)), 24, 80_000, 8e-3, rectified=False),
        co_training=20_000,
        sensors="quick",
        sensor_samples=64_000,
        defence_samples=12_000,
        agent_steps=2,
        detector_blocks=1,
        detector_samples=8_000,
        generator_width=16,
        generator_samples=16_000,
        learning_rate=3e-3,
        attack_steps=16,
        attack_restarts=2,
        subset=20,
    ),
    "standard": Preset(
        BaselineSizes(24, ((48, 1, 2), (96, 1, 2), (24, 1, 1)), 64, 650_000, 8e-3),
        co_training=60_000,
        sensors="quick",
        sensor_samples=300_000,
        defence_samples=160_000,
        agent_steps=2,
        detector_blocks=2,
        detector_samples=50_000,
        generator_width=32,
        generator_samples=40_000,
        learning_rate=4e-3,
        attack_steps=20,
        attack_restarts=2,
        subset=50,
    ),
    "paper": Preset(
        BaselineSizes(64, ((64, 1, 1), (128, 2, 2), (256, 2, 2), (24, 1, 1)), 256, 5_000_000, 2e-3),
        co_training=1_000_000,
        sensors="standard",
        sensor_samples=5_000_000,
        defence_samples=1_000_000,
        agent_steps=7,
        detector_blocks=4,
        detector_samples=1_000_000,
        generator_width=None,
        generator_samples=1_000_000,
        learning_rate=5e-4,
        attack_steps=40,
        attack_restarts=5,
        subset=100,
    ),
}
