"""Budgets that differ from feature to feature."""

import pytest
import torch
from torch import nn

from lipsense import InputError, certify, layers, pgd
from lipsense.bounds import lipschitz
from networks import NETWORKS, SHAPE, is_sound, make

NORMS = ["linf", "l2"]


def uneven():
    return (3 * torch.rand(SHAPE, dtype=torch.float64) - 1).relu()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("certifier", ["radius", "interval"])
@pytest.mark.parametrize("name", NETWORKS)
def test_our_bounds_hold(name, certifier, norm):
    assert is_sound(make(name), certifier, norm, 0.05, units=uneven())


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", ["groupsort l2", "relu"])
def test_crown_holds(lirpa, name, norm):
    assert is_sound(make(name), "crown", norm, 0.05, units=uneven())


def test_the_soundness_test_catches_ignored_units(monkeypatch):
    monkeypatch.setattr(lipschitz, "stretched_unit", lambda *_: 1.0)
    assert not is_sound(make("distance"), "radius", "linf", 0.02, units=uneven() + 2)


@pytest.mark.parametrize("certifier", ["radius", "interval"])
def test_the_radius_of_a_half_space_and_the_attack_meet(certifier):
    """The margin is 3, and one unit of each feature takes 1 + 1 + 0 from it."""
    head = nn.Linear(3, 1, bias=False)
    head.weight.data = torch.tensor([[1.0, 1.0, 0.0]])
    network = nn.Sequential(layers.Affine([2.0**-10, 8.0, 1.0]), head)
    x, units = torch.tensor([[2048.0, 0.125, 7.0]]), [1024, 0.125, 0]
    found = certify(network, x, units=units, certifier=certifier)
    assert 1.499 < found.radius.item() < 1.5
    assert not pgd(network, x, found.prediction, eps=1.49, units=units)[1].any()
    points, fooled = pgd(network, x, found.prediction, eps=1.51, units=units)
    assert fooled.all()
    assert ((points - x).abs() <= 1.51 * torch.tensor(units)).all()


@pytest.mark.parametrize("units", [[1, 1], [1, -1, 1], [0, 0, 0], [1, float("nan"), 1]])
def test_bad_units(units):
    with pytest.raises(InputError, match="units"):
        certify(nn.Linear(3, 2), torch.rand(1, 3), units=units)
