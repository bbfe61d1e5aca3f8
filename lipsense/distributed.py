"""Helpers for runs under `torchrun`. With one process they add nothing.

Only rank 0 touches the output folder, so the machines need not share a file system.
"""

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from tqdm import tqdm

_joined, _sharing = ContextVar("joined", default=False), ContextVar("sharing", default=False)


@contextlib.contextmanager
def _set(flag: ContextVar[bool], value: bool) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Join the process group that the environment describes, if there is one."""
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if starts := several and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    with _set(_joined, several or (dist.is_available() and dist.is_initialized())):
        yield
    if starts:
        # A gloo thread that still holds a tensor when Python ends aborts the process.
        dist.barrier()
        gc.collect()  # a finished DistributedDataParallel would keep the threads alive
        dist.destroy_process_group()


def size() -> int:
    return dist.get_world_size() if _joined.get() else 1


def rank() -> int:
    return dist.get_rank() if _joined.get() else 0


def progress_bar(*steps: Any, **options: Any) -> tqdm:
    """A progress bar that only rank 0 draws, and only on a terminal."""
    return tqdm(*steps, disable=bool(rank()) or None, **options)


def say(note: str) -> None:
    if not rank():
        print(note, file=sys.stderr)


def gather[Value](job: Callable[[], Value]) -> list[Value]:
    """Every process's result. If one fails, all raise its error, and none is left waiting."""
    if size() == 1:
        return [job()]
    try:
        mine: tuple[Any, Exception | None] = job(), None
    except Exception as error:
        mine = None, error
    everyone: list[Any] = [None] * size()
    dist.all_gather_object(everyone, mine)
    if failure := mine[1] or next((error for _, error in everyone if error), None):
        raise failure
    return [value for value, _ in everyone]


def lead[Value](job: Callable[[], Value]) -> Value:
    """Runs the job on rank 0, and returns its result on every process."""
    return gather(lambda: None if rank() else job())[0]  # type: ignore[return-value]


def sharing_batches() -> contextlib.AbstractContextManager[None]:
    """Within this, each process holds an equal part of every batch."""
    return _set(_sharing, size() > 1)


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor) -> Tensor:
        dist.all_reduce(total := part.clone(memory_format=torch.contiguous_format))
        return total / dist.get_world_size()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Mean.apply(grad)


def mean(part: Tensor) -> Tensor:
    """Averages a value over the processes that share a batch. It is differentiable."""
    return _Mean.apply(part) if _sharing.get() else part
