"""The scrambler against Haar's distribution, and the rays against exact chances of a flip."""

import math

import pytest
import torch
from scipy import stats
from torch import nn
from torch.testing import assert_close

from lipsense import InputError
from rome_bridge import Channel, Ensemble, Reception, Scrambler, certify, certify_scrambled, rays
from rome_bridge.certification import ReceiverCertifier
from rome_bridge.channel import as_symbols
from rome_bridge.threat import threat_named


@pytest.fixture(autouse=True)
def repeatable_rays(monkeypatch):
    fresh = rays.np.random.default_rng
    monkeypatch.setattr(rays.np.random, "default_rng", lambda seed=0: fresh(seed))


def half_space(symbols):
    """Class 0 where the first value is positive."""
    layer = nn.Linear(2 * symbols, 2, bias=False)
    layer.weight.data.zero_()[0, 0] = 1
    return layer


def chance_past(distance, reach, symbols):
    """That a uniform point on a sphere of radius `reach` lies beyond a plane at `distance`."""
    return stats.beta.sf((distance / reach) ** 2, 0.5, symbols - 0.5) / 2


def test_descrambling_undoes_scrambling_which_keeps_the_power():
    signal, scrambler = torch.randn(5, 4, 3, 2), Scrambler()
    sent = scrambler.scramble(signal)
    assert_close(scrambler.descramble(sent), signal)
    assert_close(sent.flatten(1).norm(dim=1), signal.flatten(1).norm(dim=1))
    assert_close(scrambler.scramble(as_symbols(signal)), as_symbols(sent))
    assert not torch.allclose(Scrambler().scramble(signal), sent, atol=0.1)


def test_the_unitaries_follow_haars_distribution():
    columns = [row.expand(4000, 8) for row in torch.eye(8, dtype=torch.float64)[::2]]
    ours = torch.stack([as_symbols(each) for each in Scrambler(1).descramble_all(columns)], 2)
    exact = torch.from_numpy(stats.unitary_group.rvs(4, 4000, random_state=0))
    measures = [lambda u: u.diagonal(0, 1, 2).sum(1).abs(), lambda u: u.det().angle()]
    measures += [lambda u, i=i, j=j: u[:, i, j].real for i in range(4) for j in range(4)]
    assert min(stats.ks_2samp(each(ours), each(exact)).pvalue for each in measures) > 1e-3


@pytest.mark.parametrize("threat", ["energy", "peak"])
@pytest.mark.parametrize("coupling", [1, 1.5j])
def test_the_bound_is_just_above_the_exact_chance(threat, coupling):
    signal = torch.zeros(6, 16)
    signal[:, 0] = torch.tensor([0.2, 0.6, 1.0, 1.4, 2.0, 2.6])
    reception = Reception(signal, signal, coupling, 0, 1)
    cert = certify_scrambled(half_space(8), reception, -1, threat=threat, rays=2000)
    exact = torch.from_numpy(chance_past(signal[:, 0], abs(coupling) * 8**0.5 * 10**-0.05, 8))
    assert (exact <= cert.flip_bound).all()
    assert (cert.flip_bound < exact + 0.08).all()
    assert torch.equal(cert.certified, cert.flip_bound < 0.05)
    assert cert.certified.any()
    assert not cert.certified.all()
    reach = abs(coupling) * 8**0.5 * 10 ** (cert.max_psr_db / 20)
    assert (chance_past(signal[:, 0], reach, 8) < 0.05).all()


def flips_within_the_walks(threat):
    """A thin slab of the other class lies across half of the rays, so their ends prove nothing."""
    slab = nn.Sequential(nn.Linear(4, 2), nn.ReLU(), nn.Linear(2, 1))
    slab[0].weight.data = torch.tensor([[1.0, 0, 0, 0], [-1, 0, 0, 0]])
    slab[0].bias.data = torch.tensor([-1.0, 1])
    slab[2].weight.data, slab[2].bias.data = torch.ones(1, 2), torch.tensor([-0.02])
    receiver, centre = Ensemble([slab]), torch.zeros(1, 4)
    certifier = ReceiverCertifier.build(receiver, centre, "radius", threat_named(threat))
    directions = nn.functional.normalize(torch.randn(200, 4).double())
    (lengths,) = rays.walk(certifier, centre, directions[None], torch.tensor([4.0]).double())
    assert (lengths == 4).sum() > 60
    return int((lengths * directions[:, 0] > 0.98).sum())


@pytest.mark.parametrize("threat", ["energy", "peak"])
def test_a_walk_never_steps_over_a_flip(threat, monkeypatch):
    assert not flips_within_the_walks(threat)
    honest = rays.PreparedReceiver.holds
    monkeypatch.setattr(
        rays.PreparedReceiver, "holds", lambda self, psr, *wanted: honest(self, psr - 9, *wanted)
    )
    assert flips_within_the_walks(threat)


@pytest.mark.parametrize(
    "channel", [Channel(), Channel("rayleigh"), Channel("rayleigh", estimate_mse=0.1)]
)
def test_one_strong_symbol_flips_no_more_often_than_is_proven(channel):
    net, tries = half_space(16), 1500
    reception = channel(torch.full((4, 32), math.sqrt(0.5)))
    cert = certify_scrambled(net, reception, -3)
    assert not certify(net, reception, 10).certified.any()
    repeated = reception[torch.arange(4).repeat(tries)]
    jamming = torch.zeros_like(repeated.sent)
    jamming[:, 0] = -4 * 10 ** (-3 / 20)
    arrived = repeated.jammed(Scrambler(2).descramble(jamming))
    rates = (net(arrived).argmax(1).view(tries, 4) != cert.prediction).double().mean(0)
    assert rates.max() > 0.02
    assert (rates <= cert.flip_bound).all()


def test_an_estimates_error_commutes_with_the_scrambler_and_subcarriers_do_not():
    sent, scrambler = torch.randn(3, 16), Scrambler(3)

    def commutes(channel):
        plain, heard = (
            channel(signal, torch.Generator().manual_seed(0)).received
            for signal in (sent, scrambler.scramble(sent))
        )
        return torch.allclose(scrambler.descramble(heard), plain, atol=1e-4)

    flat, selective = (Channel("rayleigh", math.inf, count, 0.1) for count in (1, 4))
    assert commutes(flat)
    assert not commutes(selective)
    with pytest.raises(InputError, match="one fade a sample"):
        certify_scrambled(half_space(8), selective(sent), -4)


def test_too_few_rays_get_a_message_and_an_empty_batch_an_answer():
    reception = Channel()(torch.ones(2, 4))
    with pytest.raises(InputError, match="at least 135"):
        certify_scrambled(half_space(2), reception, -4, rays=100)
    assert certify_scrambled(half_space(2), reception[:0], -4).flip_bound.shape == (0,)


def test_a_jammer_that_cannot_be_heard_flips_nothing_but_a_tie():
    signal = torch.tensor([[1.0, 0], [0, 1]])
    cert = certify_scrambled(half_space(1), Reception(signal, signal, 0, 0), 10)
    assert cert.certified.tolist() == [True, False]
