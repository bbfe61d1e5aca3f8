"""Modules whose trace, or whose layers' usual behaviour, is not what they really compute.

Each agrees with its trace on the samples that are certified, so comparing scores cannot tell.
"""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import Normalize

from lipsense import InputError, certify


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.dense, self.body, self.last = nn.Linear(4, 3), body, torch.zeros(4)
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, x):
        return self.dense(self.body(self, x))


def typed(net, x):
    return x.clamp(-5, 5) if torch.is_tensor(x) else x


def assigned(net, x):
    h = x * 2
    h.data = h.clamp(-5, 5).data
    return h


def guarded(net, x):
    try:
        return x.clamp(-5, 5) if x.shape[1] == 4 else x
    except ValueError:
        return x


def autocast(net, x):
    with torch.autocast("cpu", torch.bfloat16):
        return x + 1e-6 * F.linear(x, torch.eye(4))


def aliased_when_alone(net, x):
    pairs = x.view(-1, 4, 1)
    nearest = F.pad(pairs, (0, 0, 0, 0))[:, :2].contiguous()
    return torch.cat([nearest, pairs[:, :2].contiguous().clamp_(-5, 5)], 1).flatten(1) + x


def updates_a_buffer(net, x):
    net.seen.add_(1e-9 * x.mean(0))
    return x - net.seen


def remembers(net, x):
    last, net.last = net.last.clone(), 1e-9 * x.mean(0)
    return x - last


def rescales_bytes(read):
    return lambda net, x: x / 255 if torch.is_tensor(x) and read(x) > 1 else x


def rescales_if_it_can(net, x):
    try:
        return x / 255 if x.max() > 1 else x
    except Exception:
        return x


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (typed, "other operations"),
        (assigned, "other operations|clamp|getattr"),
        (guarded, "other operations"),
        (autocast, "other operations"),
        (aliased_when_alone, "changed in place"),
        (updates_a_buffer, "changes its buffers"),
        (remembers, "other operations"),
        (rescales_bytes(torch.max), "control flow"),
        (rescales_bytes(lambda x: x.detach().numpy().max()), "control flow"),
        (rescales_bytes(lambda x: x.tolist()[0][0]), "control flow"),
        (rescales_if_it_can, "control flow"),
        (lambda net, x: -x if torch.is_grad_enabled() else x, "gradient mode"),
        (lambda net, x: x + 1e-6 * x.size(0), "batch's size"),
        (lambda net, x: x + (x.shape[0] > 100) * 1.0, "batch's size"),
        (lambda net, x: x + len(x) // 100, "batch's size"),
        (lambda net, x: x + x.numel() // 1000, "batch's size"),
    ],
)
def test_a_module_that_differs_from_its_trace_is_refused(body, cause):
    with pytest.raises(InputError, match=cause):
        certify(Net(body), torch.rand(5, 4))


@pytest.mark.parametrize(
    "body",
    [
        lambda net, x: x.view(len(x), -1),
        lambda net, x: x.reshape(*[x.shape[0], 2, 2]).flatten(1) / x.shape[1],
        lambda net, x: x[:, None].squeeze() * x.size(-1),
        lambda net, x: net.functional.relu(x),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ordinary_uses_of_shapes_and_libraries_are_certified(body, dtype):
    net, x = Net(body).to(dtype), torch.randn(9, 4)
    net.functional = F
    cert = certify(net, x)
    assert cert.certified.any()
    assert (net(x.to(dtype)).argmax(1) == cert.prediction)[cert.certified].all()


def test_what_cannot_be_copied_or_traced_gets_a_message():
    net, outside = Net(lambda net, x: x), nn.Parameter(torch.ones(4))
    net.lock = threading.Lock()
    with pytest.raises(InputError, match="cannot copy Net"):
        certify(net, torch.rand(2, 4))
    with pytest.raises(InputError, match="cannot convert Net"):
        certify(Net(lambda net, x: x * outside), torch.rand(2, 4))


def test_a_layer_that_eval_leaves_on_is_refused():
    class MonteCarlo(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].train()

    with pytest.raises(InputError, match="leaves 1 in train mode"):
        certify(MonteCarlo(nn.Linear(4, 3), nn.Dropout()), torch.rand(2, 4))


@pytest.mark.skipif(not torch.backends.nnpack.is_available(), reason="torch has no NNPACK")
def test_winograd_convolutions_on_the_cpu_are_refused(monkeypatch):
    net, x = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten()), torch.rand(2, 1, 3, 3)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with pytest.raises(InputError, match="NNPACK"):
        certify(net, x)
    with torch.backends.nnpack.flags(False):
        assert certify(net, x).certified.all()


@pytest.mark.parametrize("certifier", ["interval", "radius", "crown"])
def test_a_constant_that_leaves_the_dtype_is_refused(certifier):
    net = nn.Sequential(Normalize([0.0], [65535.0]), nn.Flatten(), nn.Linear(4, 2)).half()
    with pytest.raises(InputError, match=r"scaling by a factor|other scores"):
        certify(net, torch.full((1, 1, 2, 2), 6e4), certifier=certifier)


@pytest.mark.parametrize("certifier", ["interval", "radius"])
def test_a_window_whose_sum_overflows_is_not_certified(certifier):
    net = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(1, 2, bias=False))
    net[2].weight.data = torch.tensor([[0.25], [0.5]])
    x = torch.full((1, 1, 4, 4), 3e37)
    assert net(x).isinf().all()
    assert not certify(net, x, certifier=certifier).certified.any()
    assert certify(net, x / 1e4, certifier=certifier).certified.all()


@pytest.mark.parametrize("wrap", [lambda z: (z, z), lambda z: {"logits": z}, lambda z: None])
def test_a_result_that_is_no_tensor_gets_a_message(wrap):
    class Wrapping(nn.Linear):
        def forward(self, x):
            return wrap(super().forward(x))

    with pytest.raises(InputError, match="one tensor"):
        certify(Wrapping(4, 3), torch.rand(2, 4))


def test_a_convolution_that_was_edited_is_refused():
    negated = nn.Conv2d(1, 2, 1)
    negated._conv_forward = lambda x, weight, bias: -F.conv2d(x, weight, bias)
    with pytest.raises(InputError, match="may change what it computes"):
        certify(nn.Sequential(negated, nn.Flatten()), torch.rand(2, 1, 1, 1))
    for kind, shape in (nn.Conv1d, [4]), (nn.Conv2d, [4, 4]):
        layer = kind(1, 2, 3, padding=1, padding_mode="reflect")
        layer.padding = (0,) * len(shape)
        with pytest.raises(InputError, match="padding was changed"):
            certify(nn.Sequential(layer, nn.Flatten()), torch.rand(2, 1, *shape))
