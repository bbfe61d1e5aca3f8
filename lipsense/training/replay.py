"""Replays a training step as a CUDA graph. Launching its kernels one by one takes longer than
running them, unless the network is very large."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Update = Callable[[Tensor, float], Tensor]  # one step on these rows at this progress; its loss
_MOST_STAGES, _FEWEST_STAGES = (
    240,
    60,
)  # a schedule's breaks at halves to sixths fall between stages
_STAGE_STEPS = 400  # with fewer, recording would take a large share of the time


class Replayed:
    """An update that never reads a value back, and draws random numbers only on its GPU.

    A graph fixes every Python number, such as the learning rate. So training is cut into equal
    stages, each of which runs at the progress of its middle. In a stage, the first batch of each
    size runs as usual, which compiles its kernels, and the second is recorded.
    """

    def __init__(self, update: Update, device: torch.device, steps: float) -> None:
        self.update, self.device, self.stream = update, device, torch.cuda.Stream(device)
        many = steps >= _MOST_STAGES * _STAGE_STEPS
        self.stages, self.stage = _MOST_STAGES if many else _FEWEST_STAGES, -1
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None] = {}
        self.newest: torch.cuda.CUDAGraph | None = None  # the next graph reuses its memory

    def __call__(self, rows: Tensor, progress: float) -> Tensor:
        if (stage := math.floor(progress * self.stages)) != self.stage:
            self.stage, self.graphs = stage, {}
        caller = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(caller)
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            loss = self._run(rows.to(self.device, non_blocking=True), (stage + 0.5) / self.stages)
        caller.wait_stream(self.stream)
        return loss

    def _run(self, rows: Tensor, progress: float) -> Tensor:
        if len(rows) not in self.graphs:
            self.graphs[len(rows)] = None
            return self.update(rows, progress)
        graph, given, loss = self.graphs[len(rows)] or self._record(rows, progress)
        given.copy_(rows)
        graph.replay()
        return loss.clone()

    def _record(self, rows: Tensor, progress: float) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        graph, given = torch.cuda.CUDAGraph(), rows.clone()
        pool = self.newest.pool() if self.newest else None
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            loss = self.update(given, progress)
        finally:
            graph.capture_end()
        self.newest, self.graphs[len(rows)] = graph, (graph, given, loss)
        return graph, given, loss
