"""Training steps, through the real loop."""

import functools
from dataclasses import replace
from typing import ClassVar

import torch
from torch import nn

from lipsense import backends, layers
from lipsense.backends.linf_dist import LinfDist
from lipsense.cli.bench.timing import Rows, Tables, peak_megabytes, peer
from lipsense.data import load_dataset
from lipsense.errors import InputError
from lipsense.rules import reasoner_for
from lipsense.training import trainer

_SECONDS = 3.0


class _Wide(LinfDist):
    presets: ClassVar = {"standard": ([1024] * 3, *LinfDist.presets["standard"][1:])}


class _Bench:
    def __init__(self, device: torch.device) -> None:
        self.device, self.data = device, load_dataset("mnist-5k")
        self.reasoner = reasoner_for(self.data.classes, self.data.rules)

    def task(self, norm: str, preset: str) -> backends.Task:
        return trainer.task_for(self.data, self.reasoner, norm, 0.1, preset)

    def rate(self, backend: backends.Backend, seconds: float) -> tuple[float, float]:
        """Samples a second over a whole schedule without its final statistics, and the seconds."""
        head = nn.Linear(self.data.train.x[0].numel(), backend.task.sensors, device=self.device)
        backend.finish = lambda x: nn.Sequential(nn.Flatten(), head)  # type: ignore[method-assign]
        model = trainer.train(backend.to(self.device), self.data, self.reasoner, seconds=seconds)
        epochs, taken = model.metadata.epochs, model.metadata.train_seconds
        assert epochs is not None and taken
        return epochs * len(self.data.train) / taken, taken

    def row(self, backend: backends.Backend) -> dict[str, float | None]:
        self.rate(backend, _SECONDS / 15)  # compiles
        peak = peak_megabytes(functools.partial(self.rate, backend, _SECONDS / 15), self.device)
        return {"samples a second": round(self.rate(backend, _SECONDS)[0]), "peak MB": peak}

    def backends(self) -> Rows:
        rows: Rows = []
        for name in backends.BACKENDS:
            task = self.task("l2" if name == "cnn-smoothing" else "linf", "quick")
            try:
                rows.append({"backend": name, **self.row(backends.create(name, task))})
            except InputError:  # auto_LiRPA is not installed
                rows.append({"backend": name})
        return rows

    def overhead(self, backend: LinfDist) -> Rows:
        row = self.row(backend)
        with torch.profiler.profile() as profile:
            _, seconds = self.rate(backend, 2 * _SECONDS)
        ours = [e for e in profile.key_averages() if "lipkernels" in e.key]
        field = "self_device_time_total" if self.device.type == "cuda" else "self_cpu_time_total"
        inside = sum(getattr(event, field) for event in ours) / 1e6 / seconds
        return [row | {"% outside the kernels": 100 * (1 - inside)}]

    def orthogonal(self) -> Rows:
        torchlip, rows = peer("deel.torchlip"), []
        for preset in "quick", "standard":
            ours, theirs = (backends.create("groupsort", self.task("l2", preset)) for _ in range(2))
            row = {"preset": preset, **self.row(ours)}
            for index, layer in enumerate(theirs.network if torchlip else ()):
                if isinstance(layer, layers.OrthogonalLinear | layers.GroupSort):
                    theirs.network[index] = _as_torchlip(torchlip, layer)
            if torchlip:
                theirs.recipe = replace(theirs.recipe, learning_rate=1e-3)  # ours makes it diverge
                found = self.row(theirs)
                row |= {"deel-torchlip": found["samples a second"], "its peak MB": found["peak MB"]}
                row["speed-up"] = row["samples a second"] / row["deel-torchlip"]  # type: ignore[operator]
            rows.append(row)
        return rows


def _as_torchlip(torchlip: nn.Module, layer: nn.Module) -> nn.Module:
    if isinstance(layer, layers.OrthogonalLinear):
        return torchlip.SpectralLinear(*layer.weight.shape[::-1])  # type: ignore[operator]
    return torchlip.GroupSort2()  # type: ignore[operator]


def tables(device: torch.device) -> Tables:
    bench = _Bench(device)
    yield "Training at the quick preset, on 28 x 28 images", bench.backends()
    wide = _Wide(bench.task("linf", "standard"))
    yield "linf-dist at 3 x 1,024, batch 256, p from 8 to 64", bench.overhead(wide)
    if device.type == "cuda":  # that one leaves half of a large GPU idle
        paper = LinfDist(bench.task("linf", "paper"))
        yield "linf-dist at the paper preset", bench.overhead(paper)
    yield "groupsort in l2, and the same network from deel-torchlip's layers", bench.orthogonal()
