"""Choosing, describing and timing the hardware."""

import functools
import os
import time
from collections.abc import Callable

import torch

from lipkernels.dispatch import require_cupy
from lipsense import distributed
from lipsense.errors import InputError


def _default_device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    try:
        require_cupy()
    except ImportError as error:
        distributed.say(f"note: running on the CPU, because {error}")
        return "cpu"
    return "cuda"


def choose_device(name: str | None) -> torch.device:
    """The named device, or CUDA where it is usable. Under torchrun each process has its own GPU."""
    try:
        device = torch.device(name or _default_device())
        if device.type == "cuda" and device.index is None and "LOCAL_RANK" in os.environ:
            torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        torch.zeros(1, dtype=torch.float64, device=device).item()
        if device.type == "cuda":
            require_cupy()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from None
    return device


def device_of(module: torch.nn.Module) -> torch.device:
    return next((t.device for t in module.state_dict().values()), torch.device("cpu"))


@functools.cache
def training_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it."""
    from llvmlite.binding import get_host_cpu_features

    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and get_host_cpu_features().get("avx512bf16", False)
    return torch.bfloat16 if native else torch.float32


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    import platform

    from llvmlite.binding import get_host_cpu_name

    return f"{platform.machine()} {get_host_cpu_name()}, {torch.get_num_threads()} threads"


def work_clock(device: torch.device) -> Callable[[], float]:
    """A clock for time budgets. One thread on a CPU counts its own time, whatever else runs."""
    is_alone = device.type == "cpu" and torch.get_num_threads() == 1 and distributed.size() == 1
    return time.process_time if is_alone else time.perf_counter


def clock(device: torch.device, read: Callable[[], float] = time.perf_counter) -> float:
    """Seconds, once the device has finished its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return read()
