"""Receivers and receptions whose answer the bounds do not describe."""

import math

import pytest
import torch
from torch import nn

from lipsense import Classifier, InputError, KnowledgeBase, Reasoner
from lipsense.model import as_classifier
from rome_bridge import Channel, Ensemble, Reception, certify, certify_scrambled

SENT = torch.tensor([[1.0, 0]])
HEARD = Channel("awgn", math.inf)(SENT)
JAMMED = HEARD.jammed(-0.7 * SENT)  # at under -3 dB


def linear(slope, *bias):
    """Only the first output depends on the signal."""
    layer = nn.Linear(2, len(bias))
    layer.weight.data.zero_()[0, 0], layer.bias.data = slope, torch.tensor(bias) * 1.0
    return layer


@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.Sigmoid()])
def test_a_vote_on_probabilities_is_refused_and_one_such_network_is_certified(ending):
    """The constant expert is sure by its logits, and easily outvoted by its probabilities."""
    steady = as_classifier(nn.Sequential(linear(0, 10, 0), ending), SENT)
    receiver = Ensemble([steady, linear(10, -10, 0)], reserve=[0.6, 0.4])
    assert receiver(SENT).argmax() != receiver(JAMMED).argmax()
    for refused in receiver, Ensemble([steady]), Ensemble([linear(1, 0, 0)] * 2, steady):
        with pytest.raises(InputError, match="must give logits"):
            certify(refused, HEARD, -3)
    assert certify(nn.Sequential(linear(1, 0, 0), ending), HEARD, -3).certified.all()
    advised = Ensemble([Classifier(steady.network), linear(10, -10, 0)], reserve=[0.6, 0.4])
    assert certify(advised, HEARD, -3).certified.all()
    assert advised(JAMMED).argmax() == 0


@pytest.mark.parametrize("prove", [certify, certify_scrambled])
def test_rules_that_read_a_value_of_the_signal_are_refused(prove):
    text = "c = {A, B}\nClass(c!)\nLevel\nLevel <=> Class(A)."
    kb = KnowledgeBase.parse(text, ["Level", "Class(A)", "Class(B)"])
    table = {"layout": {"features": ["Level", "Phase"]}}
    expert = Classifier(linear(0, 5, 5, 0), Reasoner.for_classes(kb, "AB"), settings=table)
    assert expert(SENT).argmax() != expert(JAMMED).argmax()
    with pytest.raises(InputError, match="cannot name columns"):
        prove(expert, HEARD, -3)


def test_an_unknown_sent_signal_is_not_taken_for_one_of_unit_power():
    unknown, receiver = SENT * math.nan, linear(1, 0, 0)
    with pytest.raises(InputError, match="sent_power"):
        certify(receiver, Reception(unknown, 10 * SENT, 1, 0), 10)
    cert = certify(receiver, Reception(unknown, 10 * SENT, 1, 0, sent_power=100), 10)
    assert cert.max_psr_db.item() == -0.01
