"""Modules as people write them: converted, certified, attacked and stored."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torchvision import models, transforms
from torchvision.transforms import v2

import lipsense
from lipsense import Classifier, InputError, layers
from networks import SHAPE, batch_norm, survives_attack


class Net(nn.Module):
    """`body(self, x)`, then a dense layer."""

    def __init__(self, body):
        super().__init__()
        self.body, self.conv, self.norm = body, nn.Conv2d(2, 2, 3, padding=1), batch_norm(2)
        self.matrix, self.kernel = nn.Parameter(torch.randn(6, 4)), torch.randn(4, 1, 3)
        self.register_buffer("image", torch.rand(SHAPE) + 0.5)
        self.compose = transforms.Compose([transforms.Normalize([0.4, 0.6], [0.2, 0.3])])
        self.head = nn.Linear(body(self, torch.rand(2, *SHAPE))[0].numel(), 3)

    def forward(self, x):
        return self.head(self.body(self, x).flatten(1))


def _dense_block(net, x):
    features = [x]
    for _ in range(16):
        features.append(net.conv(torch.cat(features, 1)[:, -2:]).relu())
    return torch.cat(features, 1)


def _batch_norm(net, x):
    norm = net.norm
    return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=0.1)


BODIES = {
    "cat": lambda net, x: torch.cat([x, net.conv(x).relu(), x], dim=-1),
    "dense block": _dense_block,
    "difference": lambda net, x: net.conv(x).relu() - x.tanh(),
    "twice": lambda net, x: x + x,
    "permute": lambda net, x: torch.permute(x.permute(0, 3, 1, 2), (0, 2, 1, -1)).transpose(1, -1),
    "constants": lambda net, x: (net.image - x) / net.image * net.image[0] + net.matrix[:, 0],
    "product": lambda net, x: (x @ net.matrix).relu().matmul(net.matrix.T),
    "linear": lambda net, x: F.linear(x, net.matrix.t(), bias=net.matrix[0]),
    "conv2d": lambda net, x: F.conv2d(x, net.conv.weight * 2, None, 2, padding=[1]),
    "conv1d": lambda net, x: F.conv1d(x.flatten(2), net.kernel, padding="same", groups=2),
    "pool1d": lambda net, x: F.avg_pool1d(F.max_pool1d(x.flatten(2), 3, 2, 1), 2),
    "adaptive": lambda net, x: F.adaptive_avg_pool1d(F.adaptive_max_pool1d(x.flatten(2), 7), 2),
    "batch norm": _batch_norm,
    "pad": lambda net, x: F.pad(F.pad(x, (1, -2, 0, 1), value=0.3), [2, 1, 1, 0], "reflect"),
    "shortcut": lambda net, x: F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 1, 1)),
    "index": lambda net, x: x[:, -1, None, ..., 1 : x.size(3) // 2],
    "mean": lambda net, x: x.mean(2).mean(dim=-1, keepdim=True),
    "interpolate": lambda net, x: F.interpolate(F.interpolate(x, scale_factor=2), size=[12, 36]),
    "shuffle": lambda net, x: F.pixel_shuffle(F.pixel_unshuffle(x, 3), 3),
    "smooth": lambda net, x: F.softplus(F.elu(F.gelu(net.conv(x), approximate="tanh"), 0.5), 2),
    "kinked": lambda net, x: F.prelu(abs(x - 0.5) - 0.2, net.norm.weight).abs(),
    "l2 pool": lambda net, x: F.lp_pool2d(x, 2, 3, stride=2),
    "loose modules": lambda net, x: nn.ReLU()(net.compose(x.to(net.image.device))),
}


@pytest.mark.parametrize("name", BODIES)
def test_an_operation_is_converted_and_survives_attack(name, tmp_path):
    net, x = Net(BODIES[name]).eval(), torch.rand(6, *SHAPE)
    model = Classifier(lipsense.convert(net, x), input_shape=SHAPE)
    lipsense.save(model, tmp_path / "m")
    assert_close(lipsense.load(tmp_path / "m")(x).float(), net(x), atol=1e-4, rtol=1e-4)
    assert survives_attack(net, x)


def _normalised(wrap):
    conv, signal, dense = nn.Conv2d(2, 3, 3), nn.Conv1d(3, 2, 3), nn.Linear(28, 3)
    return [wrap(conv), nn.ReLU(), nn.Flatten(2), wrap(signal), nn.Flatten(), wrap(dense)]


def _head():
    return nn.Flatten(), nn.Linear(72, 3)


STACKS = {
    "Normalize": lambda: [transforms.Normalize([0.4, 0.6], [0.2, 0.3]), *_head()],
    "Normalize v2": lambda: [v2.Normalize([0.4], [0.2]), *_head()],
    "spectral_norm": lambda: _normalised(parametrizations.spectral_norm),
    "weight_norm": lambda: _normalised(parametrizations.weight_norm),
    "spectral_norm hook": lambda: _normalised(nn.utils.spectral_norm),
    "weight_norm hook": lambda: _normalised(nn.utils.weight_norm),
    "signal": lambda: [
        nn.Flatten(2),
        nn.ReflectionPad1d(2),
        nn.Conv1d(2, 4, 5),
        nn.BatchNorm1d(4),
        nn.PReLU(4),
        nn.MaxPool1d(2),
        *_head(),
    ],
    "upsampling": lambda: [nn.AvgPool2d(3), nn.Upsample(scale_factor=2), nn.ZeroPad2d(1), *_head()],
    "smooth": lambda: [nn.SiLU(), nn.GELU(), nn.ELU(), nn.Softplus(), *_head()],
    "DataParallel": lambda: [nn.DataParallel(nn.Sequential(*_head())).cpu()],
}


class Wrapper(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features = features

    def forward(self, x):
        return self.features(x)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize("name", STACKS)
def test_a_stack_is_taken_bare_wrapped_and_traced(name):
    net, x = nn.Sequential(*STACKS[name]()), torch.rand(6, *SHAPE)
    net(x).sum().backward()
    torch.optim.SGD(net.parameters(), 0.01).step()  # a hook's last weight is now stale
    before = {key: value.clone() for key, value in net.state_dict().items()}
    scores = Classifier(net)(x), Classifier(lipsense.convert(Wrapper(net), x))(x)
    assert_close(net.state_dict(), before, atol=0, rtol=0)
    for found in scores:
        assert_close(found.float(), net.eval()(x), atol=1e-4, rtol=1e-4)
    assert survives_attack(net, x)


def test_the_attack_catches_a_radius_that_is_too_large(monkeypatch):
    net, x = nn.Sequential(*_head()), torch.rand(6, *SHAPE)
    assert survives_attack(net, x)
    certify = lipsense.certify

    def inflated(*arguments, **options):
        found = certify(*arguments, **options)
        return SimpleNamespace(radius=found.radius * 1.01, prediction=found.prediction)

    monkeypatch.setattr(lipsense, "certify", inflated)
    assert not survives_attack(net, x)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (layers.Pad((0, 5000)), "padding is past the limit"),
        (layers.Pad((4096,) * 6), "values a sample"),
        (nn.Upsample(6000), "size is past the limit"),
        (nn.AdaptiveMaxPool2d(2000), "output_size is past the limit"),
    ],
)
def test_a_file_cannot_ask_for_huge_activations(layer, cause, tmp_path):
    lipsense.save(Classifier(nn.Sequential(layer, nn.Flatten()), input_shape=SHAPE), tmp_path / "m")
    with pytest.raises(InputError, match=cause):
        lipsense.load(tmp_path / "m")


def test_data_parallel_around_a_module_with_its_own_forward():
    net = nn.DataParallel(Wrapper(nn.DataParallel(Net(BODIES["cat"])))).cpu().eval()
    assert survives_attack(net, torch.rand(6, *SHAPE))


def test_torchvisions_densenet():
    net, x = models.DenseNet(2, (12, 2), 4, 1, num_classes=3).eval(), torch.rand(2, 3, 16, 16)
    assert_close(Classifier(lipsense.convert(net, x))(x).float(), net(x))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda net, x: x @ x, "matmul joins paths"),
        (lambda net, x: net.matrix.T @ x, "matmul has no known bound"),
        (lambda net, x: x.transpose(0, 1).transpose(0, 1), "0 first"),
        (lambda net, x: torch.cat([x, x])[::2], "whole batch"),
        (lambda net, x: x[:, [1, 0]], "numbers and slices"),
        (lambda net, x: torch.cat([x, torch.zeros(x.size())], 1), "only join"),
        (lambda net, x: F.pad(x, (0, 0, 0, 0, 0, 0, 1, -1)), "pad the batch"),
        (lambda net, x: F.pad(x, (1, -1, 0, 0), "replicate"), "negative padding"),
        (lambda net, x: F.interpolate(x, scale_factor=1.1), "whole factors"),
        (lambda net, x: F.interpolate(x, size=8), "whole factors"),
        (lambda net, x: F.interpolate(x, size=12, mode="bicubic"), "only nearest"),
        (lambda net, x: F.batch_norm(x, None, None, training=True), "batch's statistics"),
        (lambda net, x: nn.Dropout(1e-9)(x), "random numbers"),
        (lambda net, x: x.to(torch.int32).float(), "operation to"),
        (lambda net, x: F.softplus(x, threshold=2), "threshold"),
        (lambda net, x: F.lp_pool2d(x, 3, 2), "power 3"),
        (lambda net, x: net.image / x, "dividing"),
    ],
)
def test_an_operation_with_no_bound_is_refused(body, cause):
    with pytest.raises(InputError, match=cause):
        lipsense.certify(Net(body), torch.rand(2, *SHAPE))


def test_a_refusal_says_where_the_layer_is():
    features, x = nn.Sequential(nn.ReLU(), nn.Sequential(nn.Mish())), torch.rand(2, 3)
    with pytest.raises(InputError, match=r"layer features\.1\.0: .*Mish"):
        lipsense.certify(Wrapper(features), x)
    with pytest.raises(InputError, match=r"layer 0\.branch\.1\.0: .*Mish"):
        Classifier(nn.Sequential(layers.Residual(features)))
    with pytest.raises(InputError, match=r"layer 1: in Wrapper, the operation exp "):
        lipsense.certify(nn.Sequential(nn.ReLU(), Wrapper(torch.exp)), x)


def test_normalize_is_refused_where_its_channels_are_not_ours():
    net = nn.Sequential(transforms.Normalize([0.0, 1.0], [1.0, 2.0]), nn.Flatten())
    with pytest.raises(InputError, match="cannot take"):
        lipsense.certify(net, torch.rand(3, 2, 2, 1, 1))
