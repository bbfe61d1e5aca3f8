"""The l-infinity distance from the smallest shapes to the largest."""

import math

import torch

from lipsense.cli.bench import kernels
from lipsense.cli.bench.timing import Tables

SHAPES = [  # batch, in, out
    (1, 10, 10),
    (1, 784, 10),
    (1, 1024, 1024),
    (1, 5120, 5120),
    (7, 333, 77),
    (8, 2049, 2049),
    (32, 100, 100),
    (64, 5120, 5120),
    (129, 3071, 1001),
    (4096, 10, 10),
    (4096, 5120, 10),
    (4096, 1024, 1024),
]
_ON_A_GPU = [(512, 5120, 5120), (8192, 5120, 5120)]


def tables(device: torch.device) -> Tables:
    case = kernels.distance_case("", math.inf, False)
    shapes = SHAPES + _ON_A_GPU * (device.type == "cuda")
    rows = [
        kernels.measure(case, s, device) | {"operator": "{} x {} x {}".format(*s)} for s in shapes
    ]
    yield "l-inf forward, in billions of pairs a second, by batch x in x out", rows
