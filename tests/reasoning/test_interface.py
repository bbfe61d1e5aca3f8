"""Thresholds, flags, masks and faulty sensors, against every reading that an attacker can reach."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lipsense
from lipsense import Classifier, InputError, Interface, KnowledgeBase, Reasoner, rules

SPREAD = ("", "ABC", "CDE"), (0.3, 0.7)  # each class's attributes, and the priors of the last two
LOPSIDED = ("ABC", "BD", "ABDE"), (1.3, 1.8)  # here masking changes some answers
SENSORS = [f"Has({trait})" for trait in "ABCDE"]
INTERFACES = {
    "clipped": Interface(limit=2),
    "boolean": Interface(limit=2, threshold=0.7),
    "masked": Interface(limit=2, threshold=0.4, floor=0.1, mask=True),
}


def model_with(interface, weight=None, decision="marginal", table=SPREAD):
    codes, priors = table
    text = rules.class_attributes(dict(enumerate(map(list, codes))), weight)
    kb = KnowledgeBase.parse(text + "{} Class(1)\n{} Class(2)".format(*priors), SENSORS)
    return Classifier(nn.Identity(), Reasoner(kb, kb.atoms[:3], decision, interface))


def unbreakable(model, x, eps, faults):
    """Tries every corner of the ball, with every choice of faulty sensors at ±50."""
    corners = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=5)))
    prediction, safe = model(x).argmax(1), torch.ones(len(x), dtype=torch.bool)
    for faulty in map(list, itertools.combinations(range(5), faults)):
        points = x[:, None] + eps * corners
        points[..., faulty] = 50 * corners[:, faulty].double()
        found = model(points.flatten(0, 1)).argmax(1).view(len(x), -1)
        safe &= (found == prediction[:, None]).all(1)
    return safe


@pytest.mark.parametrize("name", INTERFACES)
@pytest.mark.parametrize(
    ("weight", "decision"), [(None, "marginal"), (5, "marginal"), (5, "world")]
)
@pytest.mark.parametrize("faults", [0, 1, 2])
@pytest.mark.parametrize("table", [SPREAD, LOPSIDED], ids=["spread", "lopsided"])
def test_the_certificate_is_exact(name, weight, decision, faults, table):
    model, x = (
        model_with(INTERFACES[name], weight, decision, table),
        3 * torch.randn(300, 5).double(),
    )
    cert = lipsense.certify(model, x, "linf", 0.5, faults=faults)
    assert torch.equal(cert.certified, unbreakable(model, x, 0.5, faults))
    assert cert.certified.any() or faults
    assert unbreakable(model, x, cert.radius[:, None, None], faults)[cert.radius > 0].all()


def test_a_certificate_that_forgot_the_mask_would_be_broken():
    masked, x = model_with(INTERFACES["masked"], table=LOPSIDED), 3 * torch.randn(2000, 5).double()
    plain = masked.with_interface(Interface(limit=2, threshold=0.4))
    assert masked.flagged(x)[(masked(x) != plain(x)).any(1)].all()
    cert = lipsense.certify(plain, x, "linf", 0.5)
    assert (cert.certified & (masked(x).argmax(1) != cert.prediction)).any()


def test_the_sensor_that_contradicts_the_others_is_flagged_and_masked():
    model = model_with(INTERFACES["masked"])
    kb, x = model.reasoner.kb, torch.tensor([[1.0, 1, 1, -1, -1], [1, 1, 1, -1, 1]])
    assert model.flagged(x).tolist() == [False, True]
    assert INTERFACES["masked"].evidence(kb, x).tolist() == [[2, 2, 2, -2, -2], [2, 2, 2, -2, 0]]
    right, priors = 1 / (1 + math.exp(-2)), torch.tensor([0, 0.3, 0.7]).softmax(0)
    joint = sum(
        p * right ** (5 - d) * (1 - right) ** d for p, d in zip(priors, (3, 0, 4), strict=True)
    )
    for factor, flagged in (1.001, True), (0.999, False):
        interface = Interface(2, 0.5, float(joint) * factor)
        assert model.with_interface(interface).flagged(x[:1]).item() == flagged


def test_the_whole_reasoner_survives_saving(tmp_path):
    text = rules.class_attributes({0: [], 1: ["A"], 2: ["B"]}, 2) + "Dark\n3 Dark => Class(1)"
    kb = KnowledgeBase.parse(
        text + "\nWet\n1 Wet => Class(2)", SENSORS[:2], evidence="Dark", closed_world="Wet"
    )
    model = Classifier(nn.Identity(), Reasoner(kb, kb.atoms[:3], "world", INTERFACES["masked"]))
    lipsense.save(model, tmp_path / "model.safetensors")
    x = torch.randn(50, 2)
    assert_close(lipsense.load(tmp_path / "model.safetensors")(x), model(x), atol=0, rtol=0)


def test_faults_need_rules_and_a_limit():
    x = torch.randn(2, 5)
    with pytest.raises(InputError, match="needs an Interface"):
        lipsense.certify(model_with(None), x, faults=1)
    with pytest.raises(InputError, match="with rules"):
        lipsense.certify(nn.Sequential(), x, faults=1)
    with pytest.raises(InputError, match="threshold"):
        Interface(mask=True)
