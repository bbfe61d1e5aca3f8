"""Fading by symbol and imperfect estimates, against a linear receiver's exact worst jammer."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lipsense import InputError, layers
from rome_bridge import Channel, Ensemble, Reception, certify
from rome_bridge.attack import fooled
from rome_bridge.certification import ReceiverCertifier
from rome_bridge.channel import as_signal, as_symbols, normalise_power
from rome_bridge.jammers import Fgsm, Gaussian, Generated, Pgd
from rome_bridge.models.generator import Generator
from rome_bridge.threat import ENERGY, threat_named

SHAPE, SYMBOLS = (3, 2, 2), 6
OFDM = Channel("rician:8", 35, subcarriers=4, estimate_mse=1e-3)
THREATS = pytest.mark.parametrize("threat", ["energy", "peak"])


def draw(count, channel=OFDM):
    return channel(normalise_power(torch.randn(count, *SHAPE)))


def linear(weights):
    """Class 0 where Re(sum(conj(weights) * symbols)) is positive."""
    layer = nn.Linear(2 * SYMBOLS, 2, bias=False)
    layer.weight.data.zero_()[0] = as_signal(weights[None])
    return Ensemble([nn.Sequential(nn.Flatten(), layer)])


def random_weights():
    return torch.randn(SYMBOLS, dtype=torch.complex64)


def worst_jammer(weights, reception, threat):
    """The jamming of budget 1 that lowers the margin most, and the budget at which it flips."""
    margin = (as_symbols(reception.received) * weights.conj()).real.sum(1)
    slopes = reception.coupling.conj() * weights * -margin.sign()[:, None]
    unit = slopes.sgn() if threat == "peak" else slopes / slopes.norm(dim=1, keepdim=True)
    return unit, margin.abs() / (unit * slopes.conj()).real.sum(1)


def flips(weights, reception, threat, budgets):
    jamming = as_signal(worst_jammer(weights, reception, threat)[0] * budgets[:, None])
    jammed = reception.jammed(jamming.float().view_as(reception.sent))
    receiver = linear(weights)
    return receiver(jammed).argmax(1) != receiver(reception.received).argmax(1)


def decibels(budgets, threat):
    return 20 * (budgets / threat_named(threat).budget_at_0_db(SYMBOLS)).log10()


@THREATS
@pytest.mark.parametrize("noise", ["received", "ball"])
@pytest.mark.parametrize("certifier", ["radius", "interval", "ibp", "crown"])
def test_the_worst_jammer_breaks_no_certificate(certifier, noise, threat, request):
    if certifier in ("ibp", "crown"):
        request.getfixturevalue("lirpa")
    weights, reception = random_weights(), draw(200)
    options = {"threat": threat, "noise": noise, "certifier": certifier}
    radius = certify(linear(weights), reception, -30, **options).radius
    exact = worst_jammer(weights, reception, threat)[1]
    assert flips(weights, reception, threat, 1.001 * exact).all()
    assert not flips(weights, reception, threat, radius).any()
    assert (radius > 0.05 * exact).sum() > 20


@THREATS
@pytest.mark.parametrize("certifier", ["radius", "interval"])
@pytest.mark.parametrize("broken", [lambda g: g.mean(1, keepdim=True), lambda g: g[:, :1]])
def test_the_worst_jammer_breaks_a_bound_with_one_gain(broken, certifier, threat, monkeypatch):
    weights, reception = torch.eye(SYMBOLS)[1] + 0j, draw(50)
    monkeypatch.setattr(Reception, "gains", property(lambda self: broken(self.coupling.abs())))
    cert = certify(linear(weights), reception, -30, threat=threat, certifier=certifier)
    assert flips(weights, reception, threat, cert.radius).any()


@pytest.mark.parametrize("certifier", ["interval", "ibp", "crown-ibp", "cap", "alpha-crown"])
def test_a_box_for_each_symbol_is_exact_for_real_weights(certifier, lirpa):
    weights, reception = torch.randn(SYMBOLS) + 0j, draw(20, Channel("rayleigh", 13, SYMBOLS))
    cert = certify(linear(weights), reception, -30, threat="peak", certifier=certifier)
    assert_close(cert.radius, worst_jammer(weights, reception, "peak")[1], rtol=2e-3, atol=1e-5)


@THREATS
def test_the_radius_is_exact_for_weights_that_match_the_gains(threat):
    reception = draw(1, Channel("rayleigh", 13, SYMBOLS))
    gains = reception.coupling[0].abs()
    weights = random_weights().sgn() * (gains if threat == "peak" else gains == gains.max())
    cert = certify(linear(weights), reception, -30, threat=threat)
    assert_close(cert.radius, worst_jammer(weights, reception, threat)[1], rtol=2e-3, atol=0)


@THREATS
@pytest.mark.parametrize("certifier", ["radius", "interval"])
@pytest.mark.parametrize("subcarriers", [1, 4])
def test_the_ball_covers_the_worst_channel_within_the_estimates_error(
    subcarriers, certifier, threat
):
    weights = random_weights()
    drawn = draw(200, Channel("rician:8", math.inf, subcarriers, 1e-3))
    sent, error = as_symbols(drawn.sent), drawn.estimate_error.view(200, -1)
    against = weights.sgn() * -(sent * weights.conj()).real.sum(1, keepdim=True).sign()
    received = as_signal(sent + error * sent.abs() * against).float().view_as(drawn.sent)
    worst = replace(drawn, received=received, coupling=drawn.coupling.view(200, -1).expand_as(sent))

    def is_broken(reception):
        options = {"threat": threat, "noise": "ball", "certifier": certifier}
        cert = certify(linear(weights), reception, -30, **options)
        assert cert.certified.sum() > 20
        wrong = linear(weights)(received).argmax(1) != cert.prediction
        return (cert.certified & (wrong | flips(weights, worst, threat, cert.radius))).any()

    assert not is_broken(drawn)
    assert is_broken(replace(drawn, received=drawn.sent, estimate_error=None))


@THREATS
@pytest.mark.parametrize("subcarriers", [1, 4])
@pytest.mark.parametrize(("snr_db", "mse"), [(10, 0), (10, 0.01), (math.inf, 0.01)])
def test_the_ball_holds_its_share_of_draws(snr_db, mse, subcarriers, threat):
    reception = draw(30_000, Channel("rayleigh", snr_db, subcarriers, mse))
    how = linear(random_weights()), reception.sent, "radius", threat_named(threat), "ball"
    assert (~ReceiverCertifier.build(*how).covered(reception)).sum() <= 45  # 30, and 3 deviations


def test_the_ball_of_unequal_noise_is_nearly_the_least():
    signal, deviation = torch.zeros(1, 128), torch.linspace(0.1, 1, 64)[None] ** 4
    (limit,) = ENERGY.noise_limits(Reception(signal, signal, 1, deviation), 0.01)
    lengths = (torch.randn(20_000, 64, dtype=torch.complex64) * deviation).norm(dim=1)
    assert 1 < limit / lengths.quantile(0.99) < 1.15


@THREATS
def test_pgd_finds_the_worst_jammer_and_nothing_stronger(threat):
    weights, reception = random_weights(), draw(40, Channel("rayleigh", 13, SYMBOLS))
    receiver, limit = linear(weights), threat_named(threat)
    labels = receiver(reception.received).argmax(1)
    exact = decibels(worst_jammer(weights, reception, threat)[1], threat)
    for more, expected in (0.1, True), (-0.1, False):
        found = fooled(receiver, reception, labels, limit, exact + more, steps=10, restarts=2)
        jammed = Pgd(receiver.surrogate, limit)(reception, labels, exact + more)
        assert (found == expected).all()
        assert ((receiver(jammed).argmax(1) != labels) == expected).all()


@THREATS
@pytest.mark.parametrize("certifier", ["radius", "interval", "crown"])
def test_pgd_breaks_no_certificate_of_an_ensemble(certifier, threat, lirpa):
    def sensor():
        hidden = layers.OrthogonalLinear(2 * SYMBOLS, 6)
        return nn.Sequential(nn.Flatten(), hidden, layers.MaxMin(), nn.Linear(6, 2))

    receiver, reception = Ensemble([sensor(), sensor()], sensor(), [0, 0.4], [3, 9]), draw(30)
    cert = certify(receiver, reception, -40, threat=threat, certifier=certifier)
    assert cert.certified.sum() > 15
    how = receiver, reception, cert.prediction, threat_named(threat)
    assert not fooled(*how, cert.max_psr_db, steps=12, restarts=2).any()


@THREATS
def test_jammers_spend_their_budget_at_the_antenna(threat):
    limit, victim = threat_named(threat), linear(random_weights()).surrogate
    apg = Generated(Generator([3, 2, 2], 4, [(3, 1, 1)], True), limit)
    reception, labels = draw(20, Channel("rayleigh", 13, 4, 0.01)), torch.zeros(20).long()
    for jammer in Gaussian(limit), apg, Fgsm(victim, limit), Pgd(victim, limit):
        arrived = as_symbols(jammer(reception, labels, -6).detach() - reception.received)
        spent = limit.least_budget(as_signal(arrived / reception.coupling))
        assert_close(spent, limit.budget(-6, reception), rtol=1e-3, atol=0)


def test_subcarriers_fade_independently_and_estimates_have_their_error():
    sent = torch.tensor([1.0, 0]).repeat(20_000, SYMBOLS)
    perfect = Channel("rayleigh", 0, 4)(sent)
    fades = perfect.deviation**-2
    assert torch.equal(fades[:, :2], fades[:, 4:])
    assert_close(fades[:, :4].T.cov(), torch.eye(4).double(), atol=0.06, rtol=0)
    noise = as_symbols(perfect.received - sent).abs() / perfect.deviation
    assert noise.square().mean() == pytest.approx(1, rel=0.02)
    rough = Channel("awgn", math.inf, 4, 0.01)(sent)
    estimates = 1 / as_symbols(rough.received)
    assert (estimates - 1).abs().square().mean() == pytest.approx(0.01, rel=0.02)
    assert_close(rough.coupling.cfloat(), 1 / estimates)


@THREATS
def test_a_recording_covers_every_estimate_within_its_error(threat):
    weights, symbols = torch.eye(SYMBOLS)[1] + 0j, torch.ones(2, SYMBOLS) + 0j
    coupling, error = torch.tensor([[1, 2j, 1, 1, 1, 1]]), torch.tensor([0, 0.25])
    heard = Reception.recorded(symbols, SHAPE, coupling, estimate_error=error)
    cert = certify(linear(weights), heard, -30, threat=threat)
    assert_close(cert.radius, torch.tensor([0.5, 0.4]).double(), rtol=2e-3, atol=0)


@pytest.mark.parametrize("gain", [math.nan, math.inf])
@pytest.mark.parametrize("certifier", ["radius", "interval", "ibp", "crown"])
def test_a_dead_subcarrier_is_never_certified(certifier, gain, lirpa):
    reception = draw(3)
    reception.coupling[0, 2] = gain
    for threat in "energy", "peak":
        options = {"threat": threat, "certifier": certifier, "search": False}
        cert = certify(linear(random_weights()), reception, -90, **options)
        assert cert.certified.tolist() == [False, True, True]


def test_bad_channels_are_named():
    square = torch.ones(SYMBOLS, SYMBOLS) + 0j
    for cause, call in {
        "subcarriers must": lambda: Channel(subcarriers=0),
        "whole number": lambda: Channel(subcarriers=2.5),
        "from 0 to 1": lambda: Channel(estimate_mse=math.nan),
        "must be real": lambda: Reception.recorded(square, estimate_error=torch.tensor(0.5j)),
        "negative": lambda: replace(draw(3), estimate_error=-0.1),
        r"\[3 or 1, 6\]": lambda: replace(draw(3), coupling=torch.ones(1, 3)),
        "each sample or for each symbol": lambda: Reception.recorded(square, coupling=square[0]),
        "rows of I and Q": lambda: OFDM(torch.ones(3, 2, 8)),
    }.items():
        with pytest.raises(InputError, match=cause):
            call()
