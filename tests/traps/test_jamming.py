"""A PSR is relative to the signal's true power, and plots show exactly what is proven."""

import csv
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.testing import assert_close

import rome_bridge
from lipsense import InputError
from rome_bridge import Channel, Ensemble, Link, Reception, certify, cli
from rome_bridge.presets import PRESETS

SCALES = torch.tensor([[10.0], [1], [1e-3], [1.3]])
SENT = SCALES * torch.tensor([1.0, 0, 1, 0])
FLIP_DB = 10 * math.log10(0.5)  # the jammer must cancel one of two equal symbols


def receiver():
    layer = nn.Linear(4, 2, bias=False)
    layer.weight.data = torch.tensor([[1.0, 0, 0, 0], [0, 0, 0, 0]])
    return layer


@pytest.mark.parametrize(
    "receive",
    [
        Channel("awgn", math.inf),
        lambda sent: Reception(sent, sent, 1, 0),
        lambda sent: replace(Channel()(sent / 7), sent=sent, received=sent),
        lambda sent: Reception.recorded(sent, power=SCALES.square()),
    ],
)
def test_each_samples_psr_is_relative_to_its_own_power(receive):
    cert = certify(receiver(), receive(SENT), -2)
    assert not cert.certified.any()
    assert_close(cert.max_psr_db, torch.full((4,), FLIP_DB).double(), atol=0.015, rtol=0)
    assert_close(cert.radius.float(), SCALES[:, 0], atol=0, rtol=2e-3)


def test_the_snr_is_relative_to_each_samples_power():
    sent = SENT.repeat(1, 5000)
    noise = (Channel("awgn", 10)(sent).received - sent).square().sum(1) / 10_000
    assert_close(noise, 0.1 * SCALES[:, 0].square(), atol=0, rtol=0.05)


@pytest.mark.parametrize("scale", [10, 1.7, 0.1])
def test_a_recording_far_from_unit_power_must_state_its_power(scale):
    with pytest.raises(InputError, match="power="):
        Reception.recorded(scale * SENT[1:2])


def test_one_loud_sample_in_a_recording_is_not_overstated():
    cert = certify(receiver(), Reception.recorded(SENT), -2)
    assert not cert.certified.any()
    assert (cert.max_psr_db <= FLIP_DB).all()


def test_diagnostics_scale_with_the_signal(lirpa):
    net = nn.Sequential(nn.Linear(4, 8, bias=False), nn.ReLU(), nn.Linear(8, 2, bias=False))
    reception = Channel()(SENT[:2])
    found = rome_bridge.diagnose(Ensemble([net]), reception, -6, torch.ones(2, 1))
    for widths in found.distortion, found.worst_distortion:
        assert_close(widths[:, 0], 10 * widths[:, 1], rtol=1e-2, atol=0)


@pytest.mark.parametrize("certifier", ["radius", "crown"])
def test_a_sample_has_one_largest_psr(certifier, lirpa):
    reception = Channel("awgn", math.inf)(SENT[1:2])
    found = [certify(receiver(), reception, p, certifier=certifier) for p in (-30, -3.015, 0)]
    assert len({cert.max_psr_db.item() for cert in found}) == 1


def test_the_plot_is_the_exact_certified_curve(tmp_path, monkeypatch, lirpa):
    try:
        from rome_bridge.models.recorded import Recorded
    except ImportError:
        from rome_bridge.recorded import Recorded
    labels, phases = np.arange(100) % 2, np.random.default_rng(0).uniform(-1.2, 1.2, (100, 4))
    np.savez(tmp_path / "iq.npz", x=np.exp(1j * phases) * (1 - 2 * labels[:, None]), y=labels)
    layer = nn.Linear(8, 2, bias=False)
    layer.weight.data = torch.tensor([[1.0, 0] * 4, [0] * 8])
    parts = Recorded((8, 1, 1)), Ensemble([nn.Sequential(nn.Flatten(), layer)])
    rome_bridge.save(Link(*parts, (8, 1, 1), "01", {"domain": None}), tmp_path / "link")
    monkeypatch.setitem(PRESETS, "quick", replace(PRESETS["quick"], generator_samples=200))
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    options = "--checkpoint", tmp_path / "link", "--dataset", tmp_path / "iq.npz", "--limit", 20
    options += "--psr", -30, -3, 0, "--certifier", "radius", "ibp", "--out", tmp_path / "out"
    cli.jamming("", list(map(str, options)))
    rows = json.loads((tmp_path / "out/results.json").read_text())["rows"]
    for name in "radius", "ibp":
        limits = []
        for row in (r for r in rows if (r["receiver"], r["certifier"]) == ("ensemble", name)):
            samples = csv.DictReader((tmp_path / "out" / row["certificates"]).open())
            limits.append([float(s["max_psr_db"]) for s in samples if s["clean"] == "1"])
        assert limits[0] == limits[1] == limits[2]
        (line,) = (each for each in figures[0].axes[0].lines if name in each.get_label())
        drawn = line.get_path().vertices.T
        joined = line.get_linestyle() != "None"
        assert joined or name == "ibp"
        for psr_db in np.arange(-29.905, 0, 0.25) if joined else drawn[0]:
            proven = 100 * sum(limit >= psr_db for limit in limits[0]) / 20
            assert np.interp(psr_db, *drawn) == pytest.approx(proven)
