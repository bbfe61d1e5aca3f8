"""The channel, the threats and the jammers, against their formulas."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lipsense import InputError
from rome_bridge import Channel
from rome_bridge.channel import as_symbols, normalise_power
from rome_bridge.jammers import Fgsm, Gaussian, Generated, Pgd
from rome_bridge.levels import GRID, Levels
from rome_bridge.models.detector import lp_pool
from rome_bridge.models.generator import Generator
from rome_bridge.models.networks import Encoder, ResNet
from rome_bridge.presets import PRESETS
from rome_bridge.threat import ENERGY, PEAK


def power(signal):
    return as_symbols(signal.double()).abs().square()


def test_noise_at_13_db_whatever_the_jammer_does():
    sent = normalise_power(torch.randn(2000, 200))
    reception = Channel("awgn", 13)(sent)
    jamming = 5 * torch.randn_like(sent)
    noise = as_symbols(reception.jammed(jamming) - jamming - sent)
    assert noise.abs().square().mean() == pytest.approx(0.0501, rel=0.01)
    assert noise.real.var() == pytest.approx(0.0501 / 2, rel=0.015)
    assert noise.imag.var() == pytest.approx(0.0501 / 2, rel=0.015)


@pytest.mark.parametrize(("name", "k"), [("rayleigh", 0), ("rician", 1), ("rician:3", 3)])
def test_fades_have_unit_power_and_the_right_spread(name, k):
    channel = Channel(name, 10)
    reception = channel(torch.zeros(100_000, 4))
    own = channel.noise_power / reception.deviation.square()
    jammers = reception.coupling.abs().square() * own
    for gain in own, jammers:
        assert gain.mean() == pytest.approx(1, rel=0.02)
        assert gain.var() == pytest.approx((2 * k + 1) / (k + 1) ** 2, rel=0.05)
    assert torch.corrcoef(torch.stack([own, jammers]))[0, 1].abs() < 0.02
    assert (power(reception.received).mean(1) * own).mean() == pytest.approx(0.1, rel=0.02)


@pytest.mark.parametrize("name", ["rice", "rician:-1", "rician:nan", "awgn:2", "rician:"])
def test_unknown_channels_are_refused(name):
    with pytest.raises(InputError, match="rician:K"):
        Channel(name)


@pytest.mark.parametrize("batch", [1, 7])
@pytest.mark.parametrize("training", [True, False])
def test_every_sample_has_unit_power(batch, training):
    encoder = Encoder(1, 0.1, 0.3, 4, [(6, 1, 2)]).train(training)
    for signal in encoder(torch.rand(batch, 1, 7, 7)), normalise_power(torch.zeros(batch, 8)):
        assert_close(power(signal).mean(1), torch.ones(batch).double(), rtol=1e-6, atol=0)


def test_the_paper_preset_sends_768_symbols_with_table_3s_classifier():
    sizes = PRESETS["paper"].baseline
    encoder = Encoder(3, 0.5, 0.25, sizes.stem, sizes.stages)
    assert as_symbols(encoder(torch.rand(1, 3, 32, 32))).shape == (1, 768)
    weights = sum(p.numel() for p in ResNet(24, sizes.expert_width, 10).parameters())
    assert weights == pytest.approx(1.836e6, rel=0.002)


@pytest.mark.parametrize("threat", [ENERGY, PEAK], ids=["energy", "peak"])
@pytest.mark.parametrize("name", ["gaussian", "apg", "pg", "fgsm", "pgd"])
def test_jammers_spend_their_budget_and_no_more(name, threat):
    victim = nn.Sequential(nn.Flatten(), nn.Linear(32, 2))
    jammer = {
        "gaussian": Gaussian(threat),
        "apg": Generated(Generator([3, 4, 4], 4, [(2, 1, 1)], True), threat),
        "pg": Generated(Generator([3, 4, 4], 4, [(2, 1, 1)], False), threat),
        "fgsm": Fgsm(victim, threat),
        "pgd": Pgd(victim, threat),
    }[name]
    reception = Channel("rayleigh")(normalise_power(torch.randn(50, 2, 4, 4)))
    labels, psr_db = torch.zeros(50).long(), torch.linspace(-15, -1, 50)
    change = jammer(reception, labels, psr_db).detach() - reception.received
    sent = power(change) / reception.coupling.abs().square()[:, None]
    spent = sent.mean(1) if threat is ENERGY else sent.amax(1)
    assert_close(10 * spent.log10(), psr_db.double(), atol=1e-3, rtol=0)
    assert torch.equal(jammer(reception, labels, -math.inf), reception.received)


@pytest.mark.parametrize("threat", [ENERGY, PEAK], ids=["energy", "peak"])
def test_the_noise_ball_is_left_as_often_as_it_says(threat):
    noise = Channel("awgn", 0)(torch.zeros(100_000, 12)).received
    outside = threat.least_budget(noise) > threat.noise_radius(6, 0.02)
    assert outside.double().mean() == pytest.approx(0.02, rel=0.1)


def test_lp_pooling():
    pooled = lp_pool(torch.tensor([[[0.6, 0.4, 0.0], [0.0, 0.0, 1.0]]]))
    assert_close(pooled, torch.tensor([[1, 1, math.sqrt(0.52), 1, 0.6, 1, 0, 0]]))


def test_levels_are_drawn_inside_their_edges_and_fitted_to_the_best_expert():
    levels, drawn = Levels.even(3), torch.arange(3).repeat(200)
    psr_db = levels.draw(drawn)
    assert psr_db[drawn == 0].isneginf().all()
    assert torch.equal(torch.bucketize(psr_db, torch.tensor([-15.0, -8.0, -1.0])), drawn)
    peaks = [-30, -14, -11, -2]
    accuracy = [[-abs(psr_db - peak) for psr_db in GRID] for peak in peaks]
    assert Levels.fitted(accuracy).edges == (-15, -12.5, -6.5, -1)
