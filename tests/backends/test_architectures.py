"""Training a user's own module, with no Backend class."""

import json
import textwrap

import numpy as np
import pytest

from commands import refused
from lipsense import cli

MODELS = """
    from torch import nn
    from torch.nn.utils.parametrizations import spectral_norm
    from lipsense import layers

    class Plain(nn.Module):
        def __init__(self, outputs=2):
            super().__init__()
            self.one, self.two = nn.Linear(4, 16), nn.Linear(16, 16)
            self.norm, self.head = nn.BatchNorm1d(16), nn.Linear(16, outputs)

        def forward(self, x):
            x = self.norm(self.one(x)).relu()
            z = self.head(x + self.two(x).tanh())
            return z.sigmoid() if self.head.out_features == 1 else z.softmax(1)

    def binary():
        return Plain(1)

    def three():
        return Plain(3)

    def orthogonal():
        return nn.Sequential(layers.OrthogonalLinear(4, 16), layers.MaxMin(), nn.Linear(16, 2))

    def spectral():
        return nn.Sequential(spectral_norm(nn.Linear(4, 16)), nn.ReLU(), nn.Linear(16, 1))

    def distances():
        stack = layers.LinfDistance(4, 16), layers.LinfDistance(16, 2)
        return nn.Sequential(*stack, layers.Affine(-1.0))

    def needy(width):
        return width
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    (tmp_path / "architectures.py").write_text(textwrap.dedent(MODELS))
    monkeypatch.syspath_prepend(tmp_path)
    y = np.arange(600) % 2
    np.savez(tmp_path / "d.npz", x=np.random.default_rng(0).normal(3 * y, 1, (4, 600)).T, y=y)

    def call(name, *options):
        places = str(tmp_path / "d.npz"), "--out", str(tmp_path / "out")
        cli.main(["train", *places, "--backend", f"architectures:{name}", *options])
        return json.loads((tmp_path / "out/results.json").read_text())["rows"]

    return call


@pytest.mark.parametrize(
    ("name", "norm", "certifier"),
    [
        ("Plain", "linf", "interval"),
        ("binary", "linf", "interval"),
        ("orthogonal", "l2", "radius"),
        ("spectral", "l2", "radius"),
        ("distances", "linf", "interval"),
    ],
)
def test_it_trains_on_certified_margins(train, name, norm, certifier):
    (row,) = train(name, "--norm", norm, "--eps", "0.2", "--epochs", "40")
    assert row["certifier"] == certifier
    assert 0.85 < row["certified"] <= row["attacked"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("three", "3 outputs, and needs 2"), ("needy", "must return a torch module")],
)
def test_a_module_that_does_not_fit(train, capsys, name, cause):
    assert cause in refused(capsys, train, name)
