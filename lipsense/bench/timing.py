"""The stopwatch that every benchmark uses."""

import statistics
from collections.abc import Callable

import torch

from lipsense.devices import clock


def median_seconds(job: Callable[[], object], device: torch.device) -> float:
    """After a warm-up, the median over half a second of runs, and at least three."""
    job()
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.5:
        start = clock(device)
        job()
        times.append(clock(device) - start)
    return statistics.median(times)
