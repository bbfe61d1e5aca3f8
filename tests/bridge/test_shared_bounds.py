"""Receivers that share experts get the certificates that each would get alone."""

import pytest
import torch
from torch import nn

from lipsense.model import Classifier
from rome_bridge import Channel, Ensemble, certify
from rome_bridge.certification import PreparedReceiver, ReceiverCertifier
from rome_bridge.channel import normalise_power
from rome_bridge.experiment.evaluation import Job, Trial, evaluate
from rome_bridge.threat import ENERGY


@pytest.fixture
def link():
    nets = [nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 3)) for _ in range(4)]
    receiver = Ensemble(nets[:3], nets[3], reserve=[0, 0.6, 0], sharpness=[9, 30, 9])
    return receiver, Channel()(normalise_power(torch.randn(40, 8)))


def test_sharing_changes_no_certificate_and_bounds_a_sample_once(link, monkeypatch):
    receiver, reception = link
    whole = ReceiverCertifier.build(receiver, reception.received, "radius", ENERGY)
    parts = [whole, *map(whole.expert, range(3)), whole.uniform()]
    shared = {}
    prepared = [PreparedReceiver(part, reception, shared) for part in parts]
    assert len({tuple(each.prediction.tolist()) for each in prepared}) > 1
    for part, each in zip(parts, prepared, strict=True):
        assert torch.equal(each.largest_psr(), PreparedReceiver(part, reception).largest_psr())

    counts, margins = [], Classifier.margins
    monkeypatch.setattr(
        Classifier, "margins", lambda *args: counts.append(len(found := margins(*args))) or found
    )
    for each in prepared[:4]:
        each.holds(-20.005)
    differing = sum((each.prediction != prepared[0].prediction).sum() for each in prepared[1:4])
    assert sum(counts) == 3 * 40 + differing
    assert prepared[1].saved_seconds > 0


def test_lirpas_search_ends_within_its_step_of_the_full_search(link, lirpa):
    receiver, reception = link
    labels = receiver(reception.received).argmax(1)
    trial = Trial(reception, labels, ENERGY, {-25.0: {}, -15.0: {}}, {"steps": 2, "restarts": 1})
    certifier = ReceiverCertifier.build(receiver, reception.received, "ibp", ENERGY)
    (_, _, outcome), _ = evaluate(trial, [Job(certifier, torch.arange(40), True, {})])
    found = outcome.certificate.max_psr_db
    full = certify(receiver, reception, -25, certifier="ibp").max_psr_db
    assert (full < -25).any()
    assert (full > -25).any()
    assert ((found <= full) & (found >= full - 0.1001)).all()
