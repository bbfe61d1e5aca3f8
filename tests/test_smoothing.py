"""`smooth` against a plain implementation of Cohen et al., and against exact radii."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import lipsense
from commands import refused
from lipsense import InputError, certify, cli, layers, smooth

SIGMA, DRAWS = 0.5, 2000


class Nearest(nn.Module):
    """Probabilities of three centres, through operations that have no bounds."""

    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.tensor([[1.0, 0.0], [-0.5, 0.9], [-0.5, -0.9]]))

    def forward(self, x):
        return (-(x.view(len(x), 1, -1) - self.centres).square().sum(2)).softmax(1)


def known():
    """The same classes from known layers. Every logit is positive, so their signs say nothing."""
    layer = nn.Linear(2, 3)
    layer.weight.data = 2 * Nearest().centres.data
    layer.bias.data = 50 - Nearest().centres.data.square().sum(1)
    return nn.Sequential(layer, nn.Softmax(1))


def plain_certify(net, x, draws):
    """The class, and its radius from the Clopper-Pearson bound; or -1 and 0."""

    def counts(n):
        return net(x + SIGMA * torch.randn(n, 2)).argmax(1).bincount(minlength=3)

    top = int(counts(100).argmax())
    hits = int(counts(draws)[top])
    least = stats.beta.ppf(0.001, hits, draws - hits + 1)
    return (top, SIGMA * stats.norm.ppf(least)) if least > 0.5 else (-1, 0.0)


@pytest.mark.parametrize("make", [Nearest, known])
def test_it_agrees_with_a_plain_implementation(make):
    net, x = make(), torch.randn(100, 2)
    found = certify(smooth(net, x, SIGMA, draws=DRAWS), x, "l2", 0.25)
    classes, radii = map(np.array, zip(*(plain_certify(net, s, DRAWS) for s in x), strict=True))
    ours, gaps = found.prediction.numpy(), found.radius.numpy() - radii
    assert ((ours == classes) | (np.minimum(ours, classes) < 0)).all()
    assert (ours == classes).mean() > 0.9
    assert abs(gaps.mean()) < 3 * gaps.std() / 10 < 0.015
    assert found.confidence == 0.999
    assert found.certified.float().mean() > 0.4


def test_a_unanimous_vote_gives_the_closed_form():
    x = torch.tensor([[30.0, 0.0]])
    found = certify(smooth(known(), x, SIGMA, draws=DRAWS), x, "l2").radius.item()
    exact = SIGMA * stats.norm.ppf(0.001 ** (1 / DRAWS))
    assert exact * (1 - 2e-4) < found <= exact


def overstated():
    """The share of radii past the true one, which for a half-space is the distance to its edge."""
    torch.manual_seed(0)
    layer = nn.Linear(1, 2, bias=False)
    layer.weight.data = torch.tensor([[-1.0], [1.0]])
    x = 0.2 + 0.4 * torch.rand(500, 1)
    found = certify(smooth(layer, x, SIGMA, draws=400, confidence=0.9), x, "l2")
    return (found.radius > x[:, 0]).float().mean()


def test_certificates_fail_as_rarely_as_they_state(monkeypatch):
    assert 0.05 < overstated() < 0.1 + 3 * (0.09 / 500) ** 0.5
    monkeypatch.setattr(layers.MajorityVote, "certificate_risk", lambda *_: 0.3)
    assert overstated() > 0.2


def test_only_known_layers_are_saved(tmp_path):
    x = torch.randn(3, 2)
    lipsense.save(model := smooth(known(), x, SIGMA, draws=200), tmp_path / "m")
    again = lipsense.load(tmp_path / "m")
    assert torch.equal(certify(again, x, "l2").radius, certify(model, x, "l2").radius)
    with pytest.raises(InputError, match="only known layers"):
        lipsense.save(smooth(Nearest(), x, SIGMA), tmp_path / "other")


def test_it_votes_in_eval_mode_and_leaves_the_module_alone():
    net, x = nn.Sequential(nn.Dropout(), Nearest()), torch.tensor([[3.0, 0.0]])
    assert certify(smooth(net, x, SIGMA, draws=200).train(), x, "l2").radius > 0.8
    assert net.training


@pytest.mark.parametrize(
    ("net", "options", "cause"),
    [
        (nn.BatchNorm1d(2, track_running_stats=False), {}, "rest of its batch"),
        (nn.Linear(2, 1), {}, "at least two classes"),
        (nn.Linear(3, 2), {}, "cannot take"),
        (nn.LSTM(2, 2), {}, "one tensor"),
        (layers.Smoothed(nn.Linear(2, 2), 1.0), {}, "smoothed already"),
        (nn.Linear(2, 2), {"draws": 10**8}, "draws"),
        (nn.Linear(2, 2), {"draws": 5}, "needs 10"),
    ],
)
def test_refusals(net, options, cause):
    x = torch.randn(2, 2)
    with pytest.raises(InputError, match=cause):
        certify(smooth(net, x, SIGMA, **options), x, "l2")


class Pooled(nn.Module):
    """Sure of itself, and it averages the noise away over its batch."""

    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return (self.gain * x.mean(0).expand_as(x)).softmax(1)


@pytest.mark.parametrize("gain", [3, 100])
def test_a_saturated_softmax_does_not_hide_that_the_batch_is_mixed(gain):
    with pytest.raises(InputError, match="rest of its batch"):
        smooth(Pooled(gain), torch.tensor([[9.0, 0.0]]), SIGMA)


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # for speed
    monkeypatch.setattr(lipsense, "nearest", Nearest(), raising=False)
    x = torch.randn(12, 2)
    np.savez("d.npz", x=x, y=(y := Nearest()(x).argmax(1)))
    command = ["certify", "lipsense:nearest", "d.npz", "--draws", "300", "--out", "out"]
    command += ["--eps", "0.1", "0.3"]
    assert "goes with --sigma" in refused(capsys, cli.main, command)
    cli.main([*command, "--sigma", str(SIGMA)])
    assert "sigma 0.5" in capsys.readouterr().out
    found = certify(smooth(Nearest(), x, SIGMA, draws=300), x, "l2")
    for row in json.loads(Path("out/results.json").read_text())["rows"]:
        assert (row["norm"], row["confidence"], row["model"]) == ("l2", 0.999, None)
        proven = (found.prediction == y) & (found.radius >= row["eps"])
        assert row["certified"] == int(proven.sum()) / 12 > 0.4
