"""A training step never waits for its device. Meta tensors have no values, so reading one fails."""

import functools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lipsense import backends
from lipsense.data import Dataset, Split
from lipsense.rules import reasoner_for
from lipsense.training import loop, trainer
from lipsense.training.objective import Objective

META = torch.device("meta")
LIRPA = "cnn-ibp", "cnn-crown-ibp", "cnn-cap"


class NoBlockingUploads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta:
            assert kwargs.get("non_blocking"), "a blocking upload"
        if func is torch.ops.aten.index.Tensor and result.is_meta:
            assert all(i is None or i.is_meta for i in args[1]), "a blocking upload of indices"
        return result


def moved(value):
    if isinstance(value, tuple):
        return tuple(map(moved, value))
    return value.to(META) if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 32, 32)], ids=["small", "photograph"])
@pytest.mark.parametrize("name", backends.BACKENDS)
def test_a_step_reads_nothing_back(request, name, shape):
    if name in LIRPA:
        request.getfixturevalue("lirpa")
    split = Split(torch.rand(12, *shape), torch.arange(12) % 3, names=np.arange(12).astype(str))
    data = Dataset("noise", split, split, ["0", "1", "2"], shift=1, flip=True)
    norm = "l2" if name in ("orthogonal", "cnn-smoothing") else "linf"
    reasoner = reasoner_for(data.classes, None)
    backend = backends.create(name, trainer.task_for(data, reasoner, norm, 0.01, "quick")).to(META)
    objective, split = Objective(reasoner, torch.device("cpu")), split.to(META)
    vars(objective).update({key: moved(value) for key, value in vars(objective).items()})
    optimisers = loop._optimisers([(backend, 1.0)], backend.recipe)
    del optimisers["optimiser"]  # torch's fused AdamW has no meta kernel

    with NoBlockingUploads():
        batch = split[torch.arange(8)].to(META)
        goal_at = functools.partial(objective, batch.y)
        backend.loss(data.augment(batch.x), goal_at, 0.9).backward()
        for optimiser in optimisers.values():
            optimiser.step()
    assert any(parameter.grad is not None for parameter in backend.parameters())


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.cpu(),
        lambda x: x[torch.arange(2)],
        lambda x: torch.ones(3).to(META),
    ],
)
def test_each_kind_of_wait_is_noticed(wait):
    with pytest.raises((RuntimeError, AssertionError)), NoBlockingUploads():
        wait(torch.ones(3, device=META))
