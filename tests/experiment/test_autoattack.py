"""AutoAttack against linear models, whose attackable samples are known exactly."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import lipsense
from commands import refused
from lipsense import cli
from lipsense.experiment import evaluation


def linear(classes, x, domain):
    net = nn.Sequential(nn.Flatten(), nn.Linear(16, classes))
    net[1].bias.data -= net(x).mean(0).detach()
    return lipsense.Classifier(net, domain=domain)


@pytest.mark.parametrize(
    ("classes", "norm", "domain"), [(2, "linf", (0, 255)), (3, "l2", None), (5, "linf", (0, 255))]
)
def test_it_fools_what_can_be_fooled_within_the_budget(classes, norm, domain):
    pytest.importorskip("pyautoattack")
    x = 255 * torch.rand(20, 1, 4, 4)
    model = linear(classes, x, domain)
    found = lipsense.certify(model, x, norm)
    eps = found.radius.median().item()
    x, y = x[rows := found.radius < 0.8 * eps], found.prediction[rows]
    state = torch.get_rng_state()
    points, fooled = lipsense.autoattack(model, x, y, norm, eps)
    assert torch.equal(state, torch.get_rng_state())
    assert len(x) and fooled.all() and (model.predict(points) != y).all()
    model.check_inputs(points)
    moved = (points.double() - x).flatten(1).norm(torch.inf if norm == "linf" else 2, dim=1)
    assert (moved <= eps).all()


def test_a_run_counts_what_pgd_misses(tmp_path, monkeypatch, capsys):
    pytest.importorskip("pyautoattack")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # for speed
    monkeypatch.setattr(evaluation, "pgd", lambda _, x, y, *a, **k: (x, torch.zeros_like(y).bool()))
    x = torch.rand(12, 1, 4, 4)
    lipsense.save(model := linear(2, x, (0, 1)), "m")
    np.savez("d.npz", x=x, y=model.predict(x))
    command = ["certify", "m", "d.npz", "--eps", "0.05", "--attack", "autoattack", "--out", "out"]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pyautoattack", None)
        assert "lipsense[autoattack]" in refused(capsys, cli.main, command)
    assert not Path("out").exists()
    cli.main(command)
    (row,) = json.loads(Path("out/results.json").read_text())["rows"]
    assert 0 < row["certified"] == row["attacked"] < row["clean"]
    assert len(np.load(Path("out", row["counterexamples"]))["x"]) == round(
        12 - 12 * row["attacked"]
    )
    assert "AA 0.05" in capsys.readouterr().out


def test_it_refuses_vectors_and_noise():
    x, y = torch.rand(2, 1, 4, 4), torch.zeros(2).long()
    with pytest.raises(lipsense.InputError, match="needs images"):
        lipsense.autoattack(nn.Linear(16, 2), x.flatten(1), y)
    with pytest.raises(lipsense.InputError, match="smoothed"):
        lipsense.autoattack(lipsense.smooth(linear(2, x, None), x, 1.0), x, y)
