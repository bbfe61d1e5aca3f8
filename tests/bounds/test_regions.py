"""Separate sensors on regions, and strings of images."""

import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lipsense
from lipsense import Classifier, InputError, StringReader, layers, rules
from lipsense.bounds import regional

HALVES = [[(0, 2), (0, 4)], [(2, 4), (0, 4)]]
OVERLAPPING = [[(0, 3), (0, 4)], [(1, 4), (0, 4)]]


def regions(windows, summed, hidden=False):
    def sensor(window):
        inputs = 4 * (window[0][1] - window[0][0])
        middle = [nn.Linear(inputs, inputs), nn.ReLU()] * hidden
        return nn.Sequential(nn.Flatten(), *middle, nn.Linear(inputs, 3))

    return Classifier(layers.Regions(windows, list(map(sensor, windows)), summed))


def true_radius(model, x):
    """Of a linear model, in l2."""
    slopes = torch.autograd.functional.jacobian(lambda v: model(v)[0], x[:1]).flatten(1).double()
    top, best = model(x).max(1, keepdim=True)
    distances = (top - model(x)) / (slopes[best] - slopes).norm(dim=2)
    return distances.scatter(1, best, torch.inf).amin(1)


@pytest.mark.parametrize("summed", [False, True])
def test_disjoint_regions_share_an_l2_budget_exactly(summed):
    model, x = regions(HALVES, summed), torch.randn(40, 1, 4, 4)
    assert_close(lipsense.certify(model, x, "l2").radius, true_radius(model, x), rtol=1e-3, atol=0)


def test_overlapping_regions_do_not(monkeypatch):
    same = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    model, x = Classifier(layers.Regions([[], []], [same, same], True)), torch.randn(40, 1, 4, 4)
    assert (lipsense.certify(model, x, "l2").radius <= true_radius(model, x) * (1 + 1e-6)).all()
    monkeypatch.setattr(regional.math, "sqrt", lambda value: value**0.5 if value != 2 else 1)
    assert (lipsense.certify(model, x, "l2").radius > true_radius(model, x)).any()


@pytest.mark.parametrize("certifier", ["radius", "interval", "crown-ibp"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("summed", [False, True])
def test_no_attack_breaks_regions_that_were_saved(certifier, norm, summed, tmp_path, lirpa):
    made, x = regions(OVERLAPPING, summed, hidden=True), torch.randn(60, 1, 4, 4)
    lipsense.save(made, tmp_path / "model.safetensors")
    model, eps = lipsense.load(tmp_path / "model.safetensors"), {"linf": 0.04, "l2": 0.1}[norm]
    assert torch.equal(model(x), made(x))
    cert = lipsense.certify(model, x, norm, eps, certifier=certifier, search=False)
    fooled = lipsense.pgd(model, x, cert.prediction, norm, eps, steps=12, restarts=2)[1]
    assert cert.certified.any()
    assert not (fooled & cert.certified).any()


@pytest.mark.parametrize(
    ("wrap", "cause"),
    [
        (lambda part: nn.Sequential(part, nn.ReLU()), "whole network"),
        (lambda part: layers.Residual(nn.Sequential(part)), "inside Residual"),
        (lambda part: layers.Regions([[(0, 5), (0, 4)]], [nn.Flatten()]), "does not fit"),
        (lambda part: layers.Regions([[]], [part]), "Regions inside Regions"),
        (lambda part: layers.Regions([[]], [nn.Sequential(part)]), "Regions inside Regions"),
    ],
)
def test_misplaced_regions_are_refused(wrap, cause):
    with pytest.raises(InputError, match=cause):
        lipsense.certify(wrap(regions(HALVES, True).network[0]), torch.randn(2, 1, 4, 4))


@pytest.mark.parametrize("rule", [rules.symbols, rules.luhn])
def test_strings_match_a_search_over_all_valid_ones(rule):
    """Each image is its own ten scores, so a changed place costs a rival its gap less 2 eps."""
    reader = StringReader(Classifier(nn.Identity(), classes=list("0123456789")), rule(3), 3)
    strings = torch.tensor(list(itertools.product(range(10), repeat=3)))
    if rule is rules.luhn:
        doubled = 2 * strings[:, 1]
        strings = strings[(strings[:, 0] + doubled // 10 + doubled % 10 + strings[:, 2]) % 10 == 0]
    x = 2 * torch.randn(50, 3, 10).double()
    scores = x[:, torch.arange(3), strings].sum(2)
    top, best = scores.max(1, keepdim=True)
    changes = (strings[best] != strings).sum(2)
    radius = ((top - scores) / (2 * changes)).scatter(1, best, torch.inf).amin(1)
    cert = reader.certify(x, "linf", 0.1)
    assert torch.equal(cert.prediction, strings[best[:, 0]])
    assert torch.equal(cert.prediction, reader(x))
    assert torch.equal(cert.certified, radius > 0.1)
    assert (cert.radius < radius).all()
    assert_close(cert.radius, radius, rtol=2e-3, atol=1e-3)


def test_a_string_needs_exactly_one_symbol_a_place():
    model = Classifier(nn.Identity(), classes=["0", "1"])
    with pytest.raises(InputError, match="must declare"):
        StringReader(model, rules.symbols(2, range(2)).replace("!", ""), 2)
