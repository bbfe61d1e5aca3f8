"""What a certificate means, on models small enough to work out by hand."""

import copy
import math

import pytest
import torch
from scipy import stats
from torch import nn
from torch.testing import assert_close

from lipsense import Classifier, InputError, certify, layers, pgd
from lipsense.layers.smoothed import least_probability
from lipsense.rules import reasoner_for
from lipsense.threat import NORMS, Threat
from networks import NETWORKS, SHAPE, make

OURS = ["radius", "interval"]


def linear(*rows, bias=None):
    layer = nn.Linear(len(rows[0]), len(rows))
    layer.weight.data = torch.tensor(rows)
    layer.bias.data = torch.tensor(bias or [0.0] * len(rows))
    return layer


@pytest.mark.parametrize("certifier", [*OURS, "ibp", "crown"])
def test_a_tie_is_never_certified(request, certifier):
    if certifier not in OURS:
        request.getfixturevalue("lirpa")
    model = linear([0.1, 0.3], [0.1, 0.3], [0.0, -1.0])
    found = certify(model, torch.rand(9, 2), eps=0, certifier=certifier)
    assert not found.certified.any()
    assert not found.radius.any()


@pytest.mark.parametrize("method", ["exact", "lagrangian"])
def test_a_tie_after_reasoning_is_never_certified(method):
    model = Classifier(nn.Sequential(), reasoner_for("abc", None))
    found = certify(model, torch.tensor([[0.3, 0.3, 0.0], [0.4, 0.3, 0.0]]), reasoning=method)
    assert found.certified.tolist() == [False, True]
    assert found.radius.tolist() == pytest.approx([0, 0.05], abs=1e-5)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_bad_numbers_are_errors(bad):
    with pytest.raises(InputError, match="inputs hold a NaN or an infinity"):
        certify(linear([1.0], [2.0]), torch.tensor([[1.0], [bad]]))
    with pytest.raises(InputError, match="weights hold a NaN or an infinity"):
        certify(linear([1.0], [bad]), torch.ones(1, 1))
    with pytest.raises(InputError, match="eps"):
        certify(linear([1.0], [2.0]), torch.ones(1, 1), eps=bad)


@pytest.mark.parametrize("certifier", OURS)
def test_overflow_is_never_certified(certifier):
    model = nn.Sequential(layers.Affine(1e30), layers.LinfDistance(1, 2))
    assert not certify(model, torch.full((1, 1), 1e30), certifier=certifier).certified.any()
    assert not certify(
        model, torch.full((1, 1), 1e-30), eps=1e30, certifier=certifier
    ).certified.any()


@pytest.mark.parametrize("certifier", OURS)
def test_normalisation_shrinks_the_radius_and_eps_stays_raw(certifier):
    head, x = linear([1.0, 2.0], [-1.0, 0.5]), torch.tensor([[0.2, 0.1]])
    scaled = nn.Sequential(layers.Affine.normalise(0.0, 0.225), head)
    plain, divided = (
        certify(head, x / 0.225, certifier=certifier),
        certify(scaled, x, certifier=certifier),
    )
    assert divided.radius.item() == pytest.approx(0.225 * plain.radius.item(), rel=1e-4)
    assert divided.radius.item() == pytest.approx(0.55 / 3.5, rel=1e-4)


@pytest.mark.parametrize("pixel", [-2.0, 255.0])
def test_inputs_outside_the_domain(pixel):
    with pytest.raises(InputError, match=r"range \[0, 1\]"):
        certify(Classifier(linear([1.0], [2.0]), domain=(0, 1)), torch.tensor([[pixel]]))


def test_bounds_are_clipped_only_to_a_declared_domain():
    network, x = linear([1.0], [0.0], bias=[0.1, 0.0]), torch.zeros(1, 1)
    assert certify(Classifier(network, domain=(0, 1)), x, eps=0.5).certified.all()
    assert not certify(network, x, eps=0.5).certified.any()


@pytest.mark.parametrize("certifier", OURS)
@pytest.mark.parametrize("name", NETWORKS)
def test_mode_batch_and_autocast_change_nothing(name, certifier):
    model, x = make(name), torch.rand(7, *SHAPE)
    expected = certify(model.eval(), x, eps=0.001, certifier=certifier).radius
    before = copy.deepcopy(model.train().state_dict())
    for layer in model:
        layer.p = 8 if isinstance(layer, layers.LinfDistance) else getattr(layer, "p", None)
    with torch.autocast("cpu"), torch.inference_mode():
        found = torch.cat(
            [certify(model, part, eps=0.001, certifier=certifier).radius for part in x.split(3)]
        )
    assert expected.any()
    assert_close(found, expected, rtol=1e-6, atol=1e-12)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training


class Squaring(nn.ReLU):
    def forward(self, x):
        return x * x


@pytest.mark.parametrize(
    "layer",
    [nn.Softmax(1), nn.LayerNorm(2), Squaring(), nn.BatchNorm1d(2, track_running_stats=False)],
)
def test_a_layer_with_no_known_bound_is_refused_by_name(layer):
    with pytest.raises(InputError, match=type(layer).__name__):
        certify(nn.Sequential(nn.Linear(2, 2), layer, nn.Linear(2, 2)), torch.rand(3, 2))


def test_a_hooked_layer_is_refused():
    model = Classifier(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
    model.network[1].register_forward_hook(lambda *args: args[-1] * 100)
    with pytest.raises(InputError, match="hook"):
        certify(model, torch.rand(3, 2))


def test_opposite_unit_rows_have_a_margin_constant_of_two():
    model = linear([0.6, 0.8], [-0.6, -0.8])
    assert certify(model, torch.tensor([[0.6, 0.8]]), "l2").radius.item() == pytest.approx(
        1, rel=1e-4
    )


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    "rows", [([3.0, -4.0],), ([0.0, 0.0], [3.0, -4.0])], ids=["one logit", "two"]
)
def test_the_attack_wins_just_past_the_true_radius(norm, rows):
    model, x = linear(*rows), torch.tensor([[1.0, 0.2]])
    true = 2.2 / {"linf": 7, "l2": 5}[norm]
    found = certify(model, x, norm)
    assert true * 0.9999 < found.radius.item() < true
    assert not pgd(model, x, found.prediction, norm, found.radius.item())[1].any()
    points, fooled = pgd(model, x, found.prediction, norm, true * 1.01)
    assert fooled.all()
    assert (points - x).double().norm(NORMS[norm]) <= true * 1.01


@pytest.mark.parametrize("norm", NORMS)
def test_projection_never_rounds_out_of_the_ball(norm):
    x = torch.rand(500, 9)
    inside = Threat(norm, (0, 1)).project(x + torch.randn_like(x), x, 0.1)
    assert ((inside.double() - x).norm(NORMS[norm], dim=1) <= 0.1).all()
    assert ((inside >= 0) & (inside <= 1)).all()


@pytest.mark.parametrize("eps", [0, 1e-9, 0.003, 50])
@pytest.mark.parametrize("certifier", OURS)
def test_the_radius_agrees_with_fixed_budgets(certifier, eps):
    model, x = make("distance"), torch.rand(12, *SHAPE)
    found = certify(model, x, eps=eps, certifier=certifier)
    assert torch.equal(found.certified, (found.radius >= eps) & (found.radius > 0))
    for sample, radius in zip(x.split(1), found.radius.tolist(), strict=True):
        assert certify(model, sample, eps=radius, certifier=certifier, search=False).certified
        assert not certify(
            model, sample, eps=radius * 1.01, certifier=certifier, search=False
        ).certified


def test_an_empty_batch():
    assert certify(make("distance"), torch.rand(0, *SHAPE)).radius.shape == (0,)


@pytest.mark.parametrize(
    ("x", "options", "cause"),
    [
        (torch.zeros(2, 5), {}, r"\[batch, 2\]"),
        (torch.zeros(2, 2, dtype=torch.uint8), {}, "uint8"),
        (torch.zeros(2, 2), {"eps": -1}, "not negative"),
        (torch.zeros(2, 2), {"norm": "l1"}, "'linf' or 'l2'"),
        (torch.zeros(2, 2), {"certifier": "guess"}, "unknown certifier"),
        (torch.zeros(2, 2), {"certifier": "smoothing"}, "one Smoothed layer"),
    ],
)
def test_bad_calls(x, options, cause):
    with pytest.raises(InputError, match=cause):
        certify(Classifier(nn.Linear(2, 2), input_shape=[2]), x, **options)


def test_smoothing_stays_under_the_true_radius_of_a_half_space():
    model = layers.Smoothed(linear([0.6, 0.8]), sigma=0.5, samples=4000)
    distance = torch.tensor([-0.8, -0.3, 0.0, 0.3, 0.8], dtype=torch.float64)
    x = distance.float()[:, None] * torch.tensor([0.6, 0.8])
    found = certify(model, x, "l2", 0.1)
    assert found.prediction.tolist() == [0, 0, -1, 1, 1]
    assert found.confidence == 0.999
    assert ((distance.abs() - 0.12 <= found.radius) & (found.radius <= distance.abs())).all()
    assert_close(certify(model, x, "linf").radius, found.radius / math.sqrt(2), rtol=1e-3, atol=0)


def test_clopper_pearson_covers_by_enumeration():
    counts = torch.arange(41.0).double()
    bound = least_probability(counts, 40, 0.01).numpy()
    risks = [
        stats.binom.pmf(counts, 40, p)[bound > p].sum() for p in torch.linspace(0, 1, 201).tolist()
    ]
    assert 0.009 < max(risks) <= 0.01


def test_five_samples_say_why_they_certify_nothing():
    with pytest.raises(InputError, match=r"5 samples cannot certify anything .* needs 11"):
        certify(layers.Smoothed(linear([1.0]), 0.5, samples=5), torch.ones(1, 1), "l2")


def test_the_radius_stops_short_of_overflow_and_refuses_half_precision():
    layer = layers.LinfDistance(1, 2)
    layer.weight.data = torch.tensor([[1.5e38], [3e38]])
    model, x = nn.Sequential(layer, layers.Affine(-1.0)), torch.tensor([[3e38]])
    assert not certify(model, x, eps=5e37, certifier="radius").certified.any()
    layer.weight.data = torch.tensor([[3e4], [6e4]]).half()
    with pytest.raises(InputError, match="float16"):
        certify(model, torch.tensor([[6e4]]), eps=6000, certifier="radius")


@pytest.mark.parametrize(
    ("first", "shape", "cause"),
    [
        (layers.Affine.normalise([0.4] * 3, [0.2] * 3), (1, 1, 2, 2), "3 channels"),
        (nn.Conv2d(3, 3, 1), (3, 3, 4), "mix the samples"),
        (nn.Flatten(0, 1), (2, 3, 12), "mix the samples"),
        (nn.ReLU(), (2, 5), r"layer 2 \(Linear\) cannot take \[2, 5\]"),
    ],
)
def test_layers_that_do_not_fit_their_input(first, shape, cause):
    with pytest.raises(InputError, match=cause):
        certify(nn.Sequential(first, nn.Flatten(), nn.Linear(12, 2)), torch.rand(shape), "l2")


def test_a_sequential_with_its_own_call_is_refused():
    class Negated(nn.Sequential):
        def __call__(self, x):
            return -super().__call__(x)

    with pytest.raises(InputError, match="Negated"):
        certify(Negated(nn.Linear(2, 2)), torch.rand(1, 2))


def test_smoothing_a_distance_layer_in_train_mode_uses_the_exact_layer():
    model, x = layers.Smoothed(layers.LinfDistance(4, 2), 0.25).double(), torch.rand(3, 4)
    model.base.p, model.base.bias = 8, torch.tensor([9.0, -9.0]).double()
    assert (certify(model.train(), x, "l2").radius > 0.5).all()
    assert model.base.bias.tolist() == [9, -9]


def test_smoothing_holds_where_inputs_are_finer_than_the_weights():
    """Near 1.7e9 float32 steps by 128, and the base changes its vote at the first midpoint."""
    base = nn.Sequential(layers.Affine(1.0, -1.7e9), linear([1.0]), layers.Affine(1.0, -64.0))
    x = 1.7e9 + torch.tensor([[44.0], [63.9], [64.1], [84.0]], dtype=torch.float64)
    found = certify(layers.Smoothed(base, 10.0), x, "l2")
    assert found.prediction[[0, 3]].tolist() == [0, 1]
    assert (found.radius <= (x[:, 0] - 1.7e9 - 64).abs()).all()


def test_a_smoothed_base_may_not_mix_its_draws():
    model = layers.Smoothed(nn.Sequential(nn.Flatten(0, 1), linear([1.0])), 1.0)
    with pytest.raises(InputError, match="mix the samples"):
        certify(model, torch.zeros(1, 2, 1), "l2")


def test_a_huge_budget_does_not_fool_a_constant_answer():
    model = Classifier(nn.Sequential(linear([1.0, 0.0]), layers.Affine(1.0, 5.0)), domain=(0, 1))
    assert not pgd(model, torch.full((1, 2), 0.5), torch.tensor([1]), "linf", 1e39)[1].any()
