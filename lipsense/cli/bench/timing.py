"""Measures time and peak memory for every benchmark."""

import contextlib
import importlib
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from lipsense.devices import clock

Job = Callable[[], object]
Rows = list[dict[str, Any]]
Tables = Iterator[tuple[str, Rows]]
_SECONDS = 0.5  # for one median; up to four times this is spent on reaching three runs
_SHORTEST = 1e-3  # quicker jobs are timed in runs, or the clock itself would count


def median_seconds(job: Job, device: torch.device) -> float:
    """After a warm-up, the median over half a second of runs, or of a few long ones."""

    def timed(repeats: int) -> float:
        start = clock(device)
        for _ in range(repeats):
            job()
        return (clock(device) - start) / repeats

    job()
    times = [timed(1)]
    repeats = max(1, round(_SHORTEST / times[0]))
    while sum(times) * repeats < _SECONDS * (4 if len(times) < 3 else 1):
        times.append(timed(repeats))
    return statistics.median(times)


def status_megabytes(field: str) -> float:
    """Linux only."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def peak_megabytes(job: Job, device: torch.device) -> float | None:
    """The most memory that the job adds, or None where that cannot be measured."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    with contextlib.suppress(OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).malloc_trim(0)  # or the job would reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")
        resident = status_megabytes("VmRSS")
        job()
        return round(status_megabytes("VmHWM") - resident, 1)
    return None


def peer(module: str) -> Any:
    """Import a library to compare with, or return None if it is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError:
        print(f"{module} is not installed, so its times are left out", file=sys.stderr)
        return None
