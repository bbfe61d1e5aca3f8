"""Every deterministic certifier against sampling and attacks, and auto_LiRPA's own numbers."""

import sys
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from lipsense import InputError, bounds, certify, layers
from lipsense.bounds.lirpa import compat
from lipsense.bounds.lirpa.lowering import lower
from lipsense.network import freeze, run
from lipsense.network.registry import TYPES
from lipsense.threat import Threat
from networks import NETWORKS, SHAPE, is_sound, make

LIRPA = ["ibp", "crown-ibp", "cap", "crown", "alpha-crown"]
LIRPA_NETWORKS = ["groupsort l2", "groupsort linf", "pooling", "relu", "residual"]


@pytest.mark.parametrize("name", NETWORKS)
def test_freezing_keeps_the_function(name):
    module, x = make(name), torch.rand(5, *SHAPE)
    frozen = freeze(module)  # in train mode
    assert_close(run(frozen, x).float(), module.eval()(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("eps", [0, 1e-7, 0.02, 0.5])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("certifier", ["radius", "interval"])
@pytest.mark.parametrize("name", NETWORKS)
def test_our_bounds_hold(name, certifier, norm, eps):
    assert is_sound(make(name), certifier, norm, eps)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("certifier", LIRPA)
@pytest.mark.parametrize("name", LIRPA_NETWORKS)
def test_lirpa_bounds_hold(lirpa, name, certifier, norm):
    assert is_sound(make(name), certifier, norm, 0.1)


def test_the_soundness_test_catches_a_constant_that_is_too_small(monkeypatch):
    kind = TYPES[layers.Affine]
    true_gain = kind.gain
    monkeypatch.setattr(
        kind, "gain", lambda *a: replace(true_gain(*a), linf=true_gain(*a).linf * 0.9)
    )
    assert not is_sound(make("distance"), "radius", "linf", 0.02)


def test_the_soundness_test_catches_a_box_that_is_too_small(monkeypatch):
    true_box = Threat.box
    monkeypatch.setattr(Threat, "box", lambda self, x, eps: true_box(self, x, eps * 0.9))
    assert not is_sound(make("distance"), "interval", "linf", 0.02)


def test_the_soundness_test_catches_ignored_rounding(monkeypatch):
    network = make("distance")
    nn.init.normal_(network[2].weight, 0, 1000)
    assert is_sound(network, "radius", "linf", 1e-5)
    for kind in TYPES.values():
        monkeypatch.setattr(kind, "relative_error", lambda *a: 0.0)
    assert not is_sound(network, "radius", "linf", 1e-5)


@pytest.mark.parametrize("name", ["distance", "groupsort linf"])
def test_intervals_are_never_looser_than_the_radius(name):
    model, x = make(name), torch.rand(20, *SHAPE)
    by_radius, by_interval = (certify(model, x, certifier=c).radius for c in ("radius", "interval"))
    assert (by_radius > 0).any()
    assert (by_interval >= by_radius * 0.999).all()


@pytest.mark.parametrize("name", LIRPA_NETWORKS)
def test_lowering_keeps_the_function(name):
    network, x = freeze(make(name)), torch.rand(5, *SHAPE).double()
    assert_close(lower(network, x[:1])(x), run(network, x))


@pytest.mark.parametrize("method", ["ibp", "crown-ibp", "crown"])
@pytest.mark.parametrize(("norm", "eps", "domain"), [("linf", 0.02, (0, 1)), ("l2", 0.25, None)])
@torch.no_grad()
def test_the_adapter_reproduces_auto_lirpa_0_7_1(lirpa, reference, method, norm, eps, domain):
    """These are bounds on the margins themselves; differences of logit bounds would be looser."""
    stored = safetensors.torch.load_file(reference / "lirpa_bounds.safetensors")
    net = nn.Sequential(
        nn.Conv2d(1, 4, 4, 2, 1),
        nn.ReLU(),
        nn.Conv2d(4, 8, 4, 2, 1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(392, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    )
    net.load_state_dict({k[4:]: v for k, v in stored.items() if k.startswith("net.")})
    engine = bounds.create(method, freeze(net), stored["x"][:1], Threat(norm, domain))
    identity, budget = torch.eye(10).double(), torch.tensor([eps]).double()
    for x, y, expected in zip(stored["x"], stored["y"], stored[f"{norm}.{method}"], strict=True):
        found = engine.bounds(x[None], budget).lower(
            (identity[y] - identity)[torch.arange(10) != y]
        )
        assert_close(found[0].float(), expected, atol=1e-5, rtol=1e-5)


@torch.no_grad()
def test_optimised_slopes_beat_crown_which_beats_equal_slopes(lirpa):
    network, x = freeze(make("relu")), torch.rand(4, *SHAPE)
    matrix, eps = torch.randn(3, 4).double(), torch.full((4,), 1.0).double()
    cap, crown, alpha = (
        bounds.create(name, network, x[:1], Threat("linf")).bounds(x, eps).lower(matrix).mean()
        for name in ("cap", "crown", "alpha-crown")
    )
    assert cap + 1e-3 < crown < alpha - 1e-3


def test_lirpa_keeps_an_l2_ball_before_an_activation(lirpa):
    assert is_sound(nn.Sequential(nn.ReLU(), *make("relu")), "ibp", "l2", 1.0)


def test_lirpa_refuses_distance_layers_by_name(lirpa):
    network = nn.Sequential(nn.Linear(3, 3), layers.LinfDistance(3, 2))
    with pytest.raises(InputError, match="LinfDistance"):
        certify(network, torch.rand(2, 3), certifier="crown")


def test_a_missing_auto_lirpa_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "auto_LiRPA", None)
    with pytest.raises(InputError, match="pip install --no-deps auto_LiRPA"):
        compat.auto_lirpa.__wrapped__()


@pytest.mark.parametrize("certifier", ["crown", "cap"])
def test_lirpa_on_an_image_that_is_not_square(lirpa, certifier):
    network = nn.Sequential(
        nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1), nn.ReLU(), nn.Flatten(), nn.Linear(6, 1)
    )
    for index, weight, bias in (0, 1, 0), (1, 1, -0.5), (4, -1, 0.01):
        nn.init.constant_(network[index].weight, weight)
        nn.init.constant_(network[index].bias, bias)
    x = torch.zeros(1, 1, 2, 3)
    x[0, 0, 1, 0] = 0.49  # the class changes at 0.51
    assert certify(network, x, "l2", 0.005, certifier=certifier).certified.all()
    assert not certify(network, x, "l2", 0.2, certifier=certifier).certified.any()


def test_lirpa_in_inference_mode(lirpa):
    network, x = make("relu"), torch.rand(2, *SHAPE)
    expected = certify(network, x, certifier="ibp").radius
    with torch.inference_mode():
        assert torch.equal(certify(network, x + 0, certifier="ibp").radius, expected)


@pytest.mark.parametrize("certifier", LIRPA)
def test_lirpa_bounds_margins_and_not_each_logit(lirpa, certifier):
    """Both logits swing widely, and together: only a specification matrix sees that."""
    network = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 2))
    for parameter, values in zip(network.parameters(), [1, 0, [9, 9], [1, 0]], strict=True):
        parameter.data = torch.tensor(values).float().view_as(parameter)
    assert certify(network, torch.ones(1, 1), eps=5, certifier=certifier).certified.all()


def test_a_second_certifier_sees_only_what_the_first_left(lirpa, monkeypatch):
    from lipsense.bounds.lirpa.certifiers import Crown

    network, x, asked, bounded = make("relu"), torch.rand(40, *SHAPE), [], Crown.bounds
    eps = certify(network, x).radius.median().item() * 1.001
    first, second = (certify(network, x, eps=eps, certifier=c) for c in ("interval", "crown"))
    monkeypatch.setattr(Crown, "bounds", lambda *a: asked.append(len(a[1])) or bounded(*a))
    both = certify(network, x, eps=eps, certifier="interval+crown", search=False)
    assert sum(asked) == (~first.certified).sum() > 0
    assert (both.certified >= (first.certified | second.certified)).all()
    assert both.certified.sum() > first.certified.sum()
    assert torch.equal(both.radius >= eps, both.certified)
