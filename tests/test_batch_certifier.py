"""A certifier that users keep between batches."""

import collections
import dataclasses
import functools
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lipsense import BatchCertifier, Classifier, InputError, certify
from networks import SHAPE, make


@pytest.mark.parametrize("wrap", [Classifier, lambda net: net.eval()], ids=["wrapped", "bare"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_it_gives_what_certify_gives_on_every_call(norm, wrap):
    model, x = wrap(make("relu")), torch.rand(9, *SHAPE)
    certifier = BatchCertifier(model, x[:1], norm)
    for part, search in (x[:4], True), (x[4:], False), (x, True):
        found, expected = (
            certifier(part, 0.01, search=search),
            certify(model, part, norm, 0.01, search=search),
        )
        assert expected.certified.any()
        assert torch.equal(found.radius, expected.radius)


def test_it_refuses_other_inputs():
    net, x = nn.Sequential(nn.Linear(3, 2)), torch.rand(2, 3)
    with pytest.raises(InputError, match="float64"):
        BatchCertifier(net, x)(x.double())


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.scale, self.offset = nn.Linear(3, 2), 1.0, torch.tensor([0.0, 0.1])
        self.steps = nn.Sequential(nn.LeakyReLU())

    def forward(self, x):
        return self.dense(self.steps(x - 0.5)) * self.scale + self.offset


def fused_step(net):
    net.dense(torch.ones(3))[0].backward()
    torch.optim.Adam(net.parameters(), lr=1, fused=True).step()


@pytest.mark.parametrize(
    "edit",
    [
        lambda net: net.load_state_dict(Tempered().state_dict()),
        fused_step,
        lambda net: net.dense.weight.data.neg_(),
        lambda net: net.offset.numpy().__setitem__(0, 3),
        lambda net: setattr(net, "scale", -1.0),
        lambda net: setattr(net.steps[0], "negative_slope", -3),
        lambda net: net.steps.append(nn.Tanh()),
    ],
)
def test_it_follows_the_model_however_that_changes(edit):
    net, x = Tempered(), torch.rand(8, 3)
    certifier = BatchCertifier(net, x)
    before = certifier(x).radius
    edit(net)
    assert not torch.equal(certifier(x).radius, before)
    assert torch.equal(certifier(x).radius, certify(net, x).radius)


SHIFT = {"deep": [0.0]}


@pytest.mark.parametrize(
    "edit",
    [
        lambda net, patch: patch.setitem(SHIFT, "deep", [1.0]),
        lambda net, patch: patch.setattr(type(net), "shared", 1.0),
        lambda net, patch: patch.setattr(net.config, "shift", 1.0),
        lambda net, patch: patch.setattr(net.plain[0], "max_val", 0.1),
        lambda net, patch: net.config.array.fill(1),
        lambda net, patch: net.config.pair[0].fill_(1),
    ],
)
def test_it_follows_whatever_forward_can_read(edit, monkeypatch):
    class Configured(nn.Module):
        shared = 0.0

        def __init__(self):
            super().__init__()
            self.dense, self.plain = nn.Linear(3, 2), [nn.Hardtanh()]
            self.config = SimpleNamespace(shift=0.0, array=np.zeros(3, "f"), pair=(torch.zeros(3),))

        def forward(self, x):
            config = self.config
            x = self.plain[0](x) - (SHIFT["deep"][0] + self.shared + config.shift)
            return self.dense(x - (torch.from_numpy(config.array) + config.pair[0]))

    net, x = Configured(), torch.rand(8, 3)
    certifier = BatchCertifier(net, x)
    before = certifier(x).radius
    edit(net, monkeypatch)
    assert not torch.equal(certifier(x).radius, before)
    assert torch.equal(certifier(x).radius, certify(net, x).radius)


@dataclasses.dataclass(slots=True)
class Slotted:
    shift: float = 0.0


class Attributed(dict):
    pass


def attributed():
    (found := Attributed()).shift = 0.0
    return found


def python_module():
    (found := ModuleType("config")).shift = 0.0
    return found


def set_shift(holder):
    holder.shift = 1.0


def set_first(holder):
    holder[0] = 1.0


@pytest.mark.parametrize(
    ("make", "read", "edit"),
    [
        *((make, lambda h: h.shift, set_shift) for make in (Slotted, attributed, python_module)),
        (lambda: collections.deque([0.0]), lambda h: h[0], set_first),
        (lambda: collections.UserDict({0: 0.0}), lambda h: h[0], set_first),
        (lambda: functools.partial(sum, [0.0]), lambda h: h(), lambda h: set_first(h.args[0])),
        (
            lambda: lambda: 0.0,
            lambda h: h(),
            lambda h: setattr(h, "__code__", (lambda: 1).__code__),
        ),
    ],
)
def test_it_follows_every_kind_of_holder_and_rebuilds_only_then(make, read, edit, monkeypatch):
    holder, x, built = make(), torch.rand(8, 3), []

    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x - read(holder))

    certifier = BatchCertifier(net := Shifted(3, 2), x)
    start = certifier._start
    monkeypatch.setattr(certifier, "_start", lambda: built.append(start()))
    before = certifier(x).radius
    assert not built
    edit(holder)
    assert not torch.equal(certifier(x).radius, before)
    assert torch.equal(certifier(x).radius, certify(net, x).radius)


def test_it_follows_the_precision_of_products():
    net, x = nn.Sequential(nn.Linear(3, 2)), torch.rand(8, 3)
    certifier, matmul = BatchCertifier(net, x), torch.backends.mkldnn.matmul
    before, usual = certifier(x).radius, matmul.fp32_precision
    matmul.fp32_precision = "bf16"
    try:
        assert (certifier(x).radius < before).all()
    finally:
        matmul.fp32_precision = usual


def test_it_refuses_a_hook_that_is_added_later():
    net, x = nn.Sequential(nn.Linear(3, 2)), torch.rand(2, 3)
    certifier = BatchCertifier(net, x)
    net[0].register_forward_hook(lambda module, given, result: -result)
    for _ in range(2):
        with pytest.raises(InputError, match="hook"):
            certifier(x)
