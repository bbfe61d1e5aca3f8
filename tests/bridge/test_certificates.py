"""The ensemble's certificate against linear programs, closed forms and attacks."""

import math
from dataclasses import replace

import pytest
import torch
from scipy.optimize import linprog
from torch import nn
from torch.testing import assert_close

import lipsense
import rome_bridge
from lipsense import InputError, layers
from lipsense.attack import search
from lipsense.bounds.margins import probability_margins
from lipsense.reasoning.decision import Reasoner
from rome_bridge import Channel, Ensemble, Reception, certification, certify
from rome_bridge.channel import as_symbols, normalise_power
from rome_bridge.models.detector import PowerDetector
from rome_bridge.models.networks import Baseline, Encoder, ResNet
from rome_bridge.threat import threat_named
from rome_bridge.training.transmitters import codeword_control
from rome_bridge.voting import weight_bounds, worst_mean

SHAPE = (2, 2, 2)


def linear(weight, bias=0.0):
    layer = nn.Linear(len(weight[0]), len(weight))
    layer.weight.data, layer.bias.data = torch.as_tensor(weight) * 1.0, layer.bias.data * 0 + bias
    return nn.Sequential(nn.Flatten(), layer)


def sensor(kind, outputs):
    if kind == "distance":
        return nn.Sequential(
            nn.Flatten(), layers.LinfDistance(8, 6), layers.SortNetLayer(6, outputs)
        )
    if kind == "resnet":
        return ResNet(2, 3, outputs).network
    return nn.Sequential(
        nn.Flatten(), layers.OrthogonalLinear(8, 6), layers.MaxMin(), nn.Linear(6, outputs)
    )


def ensemble(kind):
    experts = [sensor(kind, 3) for _ in range(3)]
    if kind == "reasoning":
        kb = lipsense.KnowledgeBase.parse("c = {A, B, C}\nClass(c!)\nT\n1.5 T <=> Class(A)")
        experts[0] = lipsense.Classifier(sensor(kind, 4), Reasoner(kb, kb.atoms[:3]))
    detector = PowerDetector(2, 3, 1, 3) if kind == "resnet" else sensor(kind, 3)
    return Ensemble(experts, detector, [0.1, 0, 0.4], [2, 9, 30], focus=20)


def draw(count, channel="awgn", snr_db=13):
    return Channel(channel, snr_db)(normalise_power(torch.randn(count, *SHAPE)))


def broken(receiver, reception, cert, threat):
    """Attacks each sample at the very power that it is certified for."""
    rows = cert.max_psr_db.isfinite()
    assert rows.sum() >= 5
    ball = threat_named(threat)
    reach = ball.equalised_budget(cert.max_psr_db[rows], reception[rows])
    signal, labels = reception.received[rows], cert.prediction[rows]
    return search(receiver, signal, labels, ball, reach, steps=20, restarts=3)[1].any()


@pytest.mark.parametrize("channel", ["awgn", "rayleigh"])
@pytest.mark.parametrize("threat", ["energy", "peak"])
@pytest.mark.parametrize(
    ("kind", "certifier"),
    [
        ("groupsort", "radius"),
        ("groupsort", "interval"),
        ("distance", "radius"),
        ("distance", "interval"),
        ("reasoning", "radius"),
        ("resnet", "radius"),
    ],
)
def test_no_jammer_breaks_the_largest_certified_power(kind, certifier, threat, channel):
    receiver, reception = ensemble(kind), draw(60, channel)
    cert = certify(receiver, reception, -30, threat=threat, certifier=certifier)
    assert torch.equal(cert.prediction, receiver(reception.received).argmax(1))
    assert torch.equal(cert.certified, cert.max_psr_db >= -30)
    assert not broken(receiver, reception, cert, threat)


@pytest.mark.parametrize("certifier", ["ibp", "crown"])
@pytest.mark.parametrize("threat", ["energy", "peak"])
def test_lirpa_under_fading_takes_each_samples_own_budget(lirpa, certifier, threat):
    receiver, reception = ensemble("groupsort"), draw(16, "rayleigh")
    options = {"threat": threat, "certifier": certifier}
    cert = certify(receiver, reception, -35, **options)
    assert not broken(receiver, reception, cert, threat)
    weakest = reception.coupling.abs().argsort()[:2]
    alone = certify(receiver, reception[weakest], -35, **options)
    assert torch.equal(alone.certified, cert.certified[weakest])


def test_the_attack_catches_a_certificate_that_holds_the_detector_still(monkeypatch):
    """The paper's equation 32 does that. Here the jammer hands the vote to a contrary expert."""
    experts = [linear([[0.0, 0], [0, 0]], torch.tensor(b)) for b in ([5.0, 0], [0.0, 5])]
    receiver = Ensemble(experts, linear([[1.0, 0], [0, 0]]))
    reception = Channel("awgn", 60)(torch.tensor([[0.8, 0.6]]).repeat(8, 1))
    cert = certify(receiver, reception, -10)
    assert_close(cert.radius, reception.received[:, 0].double(), rtol=2e-3, atol=0)
    assert not broken(receiver, reception, cert, "energy")
    honest = certification.PreparedReceiver.margin_bounds
    monkeypatch.setattr(
        certification.PreparedReceiver,
        "margin_bounds",
        lambda self, y, psr_db: (honest(self, y, psr_db)[0], honest(self, y, -math.inf)[1]),
    )
    assert broken(receiver, reception, certify(receiver, reception, -10), "energy")


def test_the_attack_catches_a_certificate_that_ignores_fading():
    receiver, reception = Ensemble([linear(torch.randn(3, 8))]), draw(40, "rayleigh")
    blind = replace(reception, coupling=torch.ones_like(reception.coupling))
    assert broken(receiver, reception, certify(receiver, blind, -10), "energy")


def test_a_reserve_keeps_the_ensemble_from_collapsing_to_its_weakest_expert():
    strong, weak = linear([[1.0, 0], [0, 0]]), linear([[0, 1.0], [0, 0]])
    reception = Channel("awgn", 60)(torch.tensor([[1.0, 0.01]]))
    paper = Ensemble([weak, strong], linear([[1.0, 0], [0, 0]]), sharpness=[100, 100])
    held = Ensemble([weak, strong], paper.detector, [0, 0.55], paper.sharpness)
    assert certify(paper, reception, -10).radius < 0.1
    assert certify(held, reception, -10).radius > 0.97


def test_a_peak_limited_jammer_through_a_phase_of_45_degrees():
    """A limit on each real part would let 1 + i grow to sqrt(2) along the real axis."""
    receiver, sent = Ensemble([linear([[1.0, 0, 0, 0], [0, 0, 0, 0]])]), torch.ones(1, 4) * 0.5
    turn = torch.tensor([1 + 1j], dtype=torch.complex128) / math.sqrt(2)
    reception = Reception(sent, sent, turn, torch.zeros(1).double())
    limit = certify(receiver, reception, -20, threat="peak", certifier="interval").radius.item()
    assert limit == pytest.approx(0.5, rel=2e-3)
    angles = torch.linspace(0, 2 * math.pi, 721)
    jamming = limit * torch.stack([angles.cos(), angles.sin()], 1).repeat(1, 2)
    jammed = reception[torch.zeros(721).long()].jammed(jamming)
    assert (receiver(jammed).argmax(1) == 0).all()


@pytest.mark.parametrize("threat", ["energy", "peak"])
def test_the_noise_ball_costs_its_own_radius_and_covers_fresh_noise(threat):
    sent = torch.tensor([[1.0, 0, 1, 0]]).repeat(20_000, 1)
    receiver, reception = Ensemble([linear([[1.0, 0, 0, 0], [0, 0, 0, 0]])]), Channel()(sent)
    cert = certify(receiver, reception[:1], -20, threat=threat, noise="ball")
    assert cert.confidence == 0.999
    assert 0.2 < cert.radius.item() < 0.4
    worst = reception.received - torch.tensor([cert.radius.item(), 0, 0, 0])
    assert (receiver(worst).argmax(1) != 0).double().mean() <= 0.001


def test_the_best_codewords_stop_at_minus_2_55_db():
    baseline = Baseline(Encoder(1, 0, 1, 2, [(2, 1, 1)]), ResNet(2, 2, 10))
    encoder, receiver = codeword_control(baseline, (2, 4, 4))
    reception = Channel("awgn", math.inf)(encoder.send(torch.eye(10)).detach())
    cert = certify(receiver, reception, -2.54)
    assert torch.equal(cert.prediction, torch.arange(10))
    assert not cert.certified.any()
    assert_close(cert.max_psr_db, torch.full((10,), -2.558).double(), atol=0.006, rtol=0)


def test_probability_margins_are_attained_and_never_exceeded():
    least = 2 * torch.randn(500, 4).double()
    bound = probability_margins(least)
    for slack in 0, *(torch.rand(500, 4) * 10**power for power in (-1, 0, 1, 2)):
        p = nn.functional.pad(-(least + slack), (1, 0)).softmax(1)
        assert (bound <= p[:, :1] - p[:, 1:] + 1e-15).all()
    p = nn.functional.pad(-least, (1, 0)).softmax(1)
    assert_close(bound[least > 0], (p[:, :1] - p[:, 1:])[least > 0])


def test_the_worst_weighting_equals_a_linear_programs():
    logits, values = torch.randn(20, 4).double(), torch.randn(20, 4, 2).double()
    low, high = weight_bounds(logits[:, :, None] - logits[:, None] - torch.rand(20, 4, 4))
    assert ((low < logits.softmax(1)) & (logits.softmax(1) < high)).all()
    found = worst_mean(values, low, high)
    for row, column in torch.ones(20, 2).nonzero().tolist():
        limits = torch.stack([low[row], high[row]], 1)
        best = linprog(values[row, :, column], A_eq=[[1] * 4], b_eq=[1], bounds=limits.tolist())
        assert found[row, column].item() == pytest.approx(best.fun, abs=1e-9)


def test_the_ensemble_is_equation_11_with_one_softmax():
    experts, detector = [sensor("groupsort", 3) for _ in range(2)], sensor("groupsort", 2)
    signal = draw(5).received
    weights = detector(signal).softmax(1)
    expected = sum(weights[:, [i]] * e(signal).softmax(1) for i, e in enumerate(experts))
    assert_close(Ensemble(experts, detector).train()(signal).exp().float(), expected)


def test_ties_are_never_certified_and_bad_input_is_named():
    pair = [linear([[1.0] * 8, [0] * 8]), linear([[0.0] * 8, [1] * 8])]
    reception = draw(6)
    assert certify(Ensemble(pair), reception, -99).max_psr_db.isneginf().all()
    assert certify(pair[0], reception[:0], -10).certified.shape == (0,)
    spoiled = replace(reception, received=reception.received / 0)
    for cause, call in {
        "NaN or an infinity": lambda: certify(pair[0], spoiled, -10),
        "PSR must be": lambda: certify(pair[0], reception, math.nan),
        "'energy' or 'peak'": lambda: certify(pair[0], reception, -10, threat="l2"),
        "takes a Reception": lambda: certify(pair[0], reception.received, -10),
        "sum to 1": lambda: Ensemble(pair, reserve=[0.9, 0.9]),
        "positive": lambda: Ensemble(pair, sharpness=[1, -1]),
        "2 levels": lambda: certify(Ensemble(pair, sensor("groupsort", 3)), reception, -10),
        "domain": lambda: certify(lipsense.Classifier(pair[0], domain=(-9, 9)), reception, -10),
        "even number": lambda: as_symbols(torch.ones(2, 3)),
    }.items():
        with pytest.raises(InputError, match=cause):
            call()


def test_section_4_on_linear_experts_has_a_closed_form(lirpa):
    weights = [torch.randn(3, 8) for _ in range(2)]
    experts = [nn.Sequential(layers.Affine(2.0, 1.0), linear(w)) for w in weights]
    reception, mix = draw(2, snr_db=math.inf), torch.tensor([[0.25, 0.75]] * 2)
    found = rome_bridge.diagnose(Ensemble(experts), reception, -6, mix)
    slopes = torch.stack([*weights, 0.25 * weights[0] + 0.75 * weights[1]]).double() * 2
    widths = 2 * slopes.norm(dim=2)[:, None].expand(-1, 2, -1)
    assert_close(found.distortion, widths * 2 * 10 ** (-6 / 20), rtol=1e-4, atol=0)
    assert_close(found.worst_distortion, found.distortion)
    assert_close(found.robustness, -widths.norm(dim=2), rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", ["reasoning", "distance", "resnet"])
def test_saving_and_loading_change_nothing(kind, tmp_path):
    receiver, reception, path = ensemble(kind), draw(8), tmp_path / "receiver.safetensors"
    rome_bridge.save(receiver, path)
    loaded = rome_bridge.load(path)
    assert torch.equal(loaded(reception.received), receiver(reception.received))
    assert torch.equal(*(certify(r, reception, -30).max_psr_db for r in (receiver, loaded)))
    with pytest.raises(InputError, match=r"rome_bridge\.load"):
        lipsense.load(path)


def test_a_changed_ensemble_is_certified_as_it_runs():
    steady, swayed = linear([[0, 0], [0, 0]], torch.tensor([1.0, 0])), linear([[5, 0], [-5, 0]])
    receiver = Ensemble([steady, swayed], linear([[0, 0], [0, 0]], torch.tensor([0, 9.0])))
    signal = torch.tensor([[1.0, 0]])
    reception = Reception(signal, signal, 1, 0)
    assert not certify(receiver, reception, 10).certified
    receiver.reserve = [1.0, 0.0]
    assert certify(receiver, reception, 10).certified
    assert receiver(-2 * signal).argmax() == 0
    receiver.experts[0] = steady
    with pytest.raises(InputError, match="new Ensemble"):
        receiver(signal)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"received": torch.ones(3, 16)}, "one shape"),
        ({"deviation": -1.0}, "negative"),
        ({"coupling": torch.ones(2)}, "each of 3"),
        ({"sent": torch.ones(3, *SHAPE).bfloat16()}, "float32"),
    ],
)
def test_a_reception_that_would_shrink_the_budget_is_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        replace(draw(3), **change)


def test_a_draw_outside_the_noise_ball_is_not_certified():
    receiver, signal = linear([[5, 0], [-5, 0]]), torch.tensor([[1.0, 0]] * 2)
    reception = Reception(signal, signal * torch.tensor([[1], [-1]]), 1, 0.01)
    assert certify(receiver, reception, -10, noise="ball").certified.tolist() == [True, False]


@pytest.mark.parametrize("certifier", ["ibp", "crown"])
def test_the_memory_layout_of_a_signal_changes_nothing(certifier, lirpa):
    receiver, reception = sensor("resnet", 3), draw(6)
    layout = {"memory_format": torch.channels_last}
    other = replace(reception, received=reception.received.contiguous(**layout))
    plain, found = (certify(receiver, r, -50, certifier=certifier) for r in (reception, other))
    assert plain.certified.any()
    assert torch.equal(plain.certified, found.certified)


def test_a_receiver_that_gives_one_probability_is_refused():
    with pytest.raises(InputError, match="must be a logit"):
        certify(linear([[1.0] * 8]).append(nn.Sigmoid()), draw(3), -10)


@pytest.mark.parametrize("channels", [2, 4, 6, 8])
def test_a_resnet_of_few_channels_gets_float64s_gradients(channels):
    net, x = ResNet(channels, 8, 3).eval(), torch.randn(120, channels, 8, 8)
    found = torch.autograd.grad(net(x).sum(), list(net.parameters()))
    wide = net.double().network(x.double()).sum()
    for one, other in zip(found, torch.autograd.grad(wide, list(net.parameters())), strict=True):
        assert (one - other).norm() <= 0.02 * other.norm() + 1e-4
