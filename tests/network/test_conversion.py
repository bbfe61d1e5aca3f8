"""Ordinary modules in, and plain torch programs out."""

import subprocess
import sys

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import lipsense
from lipsense import Classifier, InputError, layers
from networks import SHAPE


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.conv, self.dense, self.body = nn.Conv2d(2, 2, 3, padding=1), nn.Linear(18, 3), body
        self.register_buffer("mean", torch.tensor([0.2, 0.6]).view(1, 2, 1, 1))
        self.sort = layers.MaxMin()

    def forward(self, x):
        x = F.dropout(F.max_pool2d(self.body(self, x), 2), training=self.training)
        return F.log_softmax(self.dense(x.view(x.size(0), -1)), dim=1)


def _skip(net, x):
    y = net.conv(x).relu_()
    y += x
    return y


def _aliased(net, x):
    y = kept = net.conv(x)
    y += (x - 5).relu()  # zero on every input that conversion tries
    return y + kept


@pytest.mark.parametrize(
    "body",
    [
        lambda net, x: F.relu(net.conv((x - net.mean) / 0.225)),
        lambda net, x: net.sort(1 - 2 * net.conv(x)).clamp(-1, 1),
        lambda net, x: x + torch.tanh(net.conv(x + net.conv(x))),
        _skip,
    ],
)
def test_a_converted_module_computes_the_same_and_is_certified_soundly(body):
    net, x = Net(body), torch.rand(40, *SHAPE)
    model = Classifier(lipsense.convert(net, x[:1]))
    assert net.training
    assert_close(model(x).log_softmax(1).float(), net.eval()(x))
    cert = lipsense.certify(net, x)
    assert (cert.radius > 0).all()
    for _ in range(5):
        moved = x + torch.randn_like(x).sign() * cert.radius.float().view(-1, 1, 1, 1) * 0.999
        assert torch.equal(net(moved).argmax(1), cert.prediction)


def test_torchvisions_resnet():
    net, x = torchvision.models.resnet18(num_classes=3).eval(), torch.rand(2, 3, 32, 32)
    assert_close(Classifier(lipsense.convert(net, x))(x).float(), net(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda net, x: F.mish(x), "mish"),
        (lambda net, x: x * net.conv(x), "only a . b"),
        (lambda net, x: x if x.sum() > 0 else -x, "control flow"),
        (lambda net, x: x / x.tolist()[0][0][0][0], "tolist"),
        (lambda net, x: F.dropout(x), "dropout is on"),
        (lambda net, x: x - x.mean(0), "mean|only a . b"),
        (lambda net, x: x + 1e-9 * torch.rand(6), "random numbers"),
        (lambda net, x: x if isinstance(x, torch.Tensor) else -x, "other scores"),
        (_aliased, "changed in place"),
    ],
)
def test_what_cannot_be_bounded_is_refused_by_name(body, cause):
    with pytest.raises(InputError, match=cause):
        lipsense.certify(Net(body), torch.rand(2, *SHAPE))


def test_a_single_probability_decides_at_one_half():
    net, x = nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()), 5 * torch.randn(30, 3)
    with pytest.raises(InputError, match="must be a logit"):
        lipsense.certify(net, x)
    reasoner = lipsense.Reasoner(lipsense.KnowledgeBase.parse("a\nb\na <=> !b.", ["b"]), "ab")
    with pytest.raises(InputError, match="must be a logit"):
        lipsense.certify(Classifier(net, reasoner), x)
    for wrapped in layers.Regions([[]], [net]), layers.Smoothed(net, 0.5):
        with pytest.raises(InputError, match="must be a logit"):
            lipsense.certify(wrapped, x, "l2")
    assert lipsense.certify(layers.Regions([[], []], [net, net[0]], True), x).certified.any()
    found = lipsense.certify(lipsense.convert(net, x), x)
    assert torch.equal(found.prediction.bool(), net(x)[:, 0] > 0.5)


class Binary(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.ending = ending

    def forward(self, x):
        return self.ending(x)


@pytest.mark.parametrize(
    "ending",
    [lambda z: z.sigmoid().squeeze(1), lambda z: z.view(-1).sigmoid(), lambda z: z.squeeze(1) / 2],
)
def test_a_binary_model_decides_at_zero_however_it_ends(ending):
    found = lipsense.certify(Binary(ending), torch.tensor([[-2.0], [0.25]]))
    assert found.prediction.tolist() == [0, 1]
    assert found.radius.tolist() == pytest.approx([2, 0.25], rel=1e-3)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (lambda z: z.sigmoid().clamp(0.01, 0.99), "must be a logit"),
        (lambda z: (z.tanh() + 1) / 2, "must be a logit"),
        (lambda z: F.relu6(z + 3) / 6, "must be a logit"),
        (lambda z: z - 1 / z.size(0), "rest of its batch"),
    ],
)
def test_an_ending_that_would_move_the_threshold_is_refused(ending, cause):
    with pytest.raises(InputError, match=cause):
        lipsense.certify(Binary(ending), torch.tensor([[-2.0], [0.25]]))


def test_an_exported_file_runs_without_lipsense(digits, tmp_path):
    from lipsense import cli

    model, x = lipsense.train(digits, epochs=0.2), digits.test.x[:5].clone()
    lipsense.save(model, tmp_path / "m")
    cli.main(["export", str(tmp_path / "m"), str(tmp_path / "m.pt2")])
    torch.save((x, model(x).detach()), tmp_path / "io")
    code = """if True:
        import sys, torch
        sys.modules["lipsense"] = sys.modules["lipkernels"] = None
        x, scores = torch.load("io")
        torch.testing.assert_close(torch.export.load("m.pt2").module()(x), scores)
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
