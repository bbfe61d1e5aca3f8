"""A user's module is certified as they run it, and a smoothed model keeps its confidence."""

import itertools

import pytest
import torch
from torch import nn

import lipsense
from lipsense import Classifier, InputError, certify, layers

PROOFS = ["radius", "interval", "ibp", "crown-ibp", "cap", "crown", "alpha-crown"]


class Ending(nn.Module):
    def __init__(self, body, ending):
        super().__init__()
        self.body, self.ending = body, ending

    def forward(self, x):
        return self.ending(self.body(x))


def test_a_float32_layer_on_large_features_never_flips_at_its_radius():
    net, x = nn.Linear(20, 2), 1000 + torch.randn(1000, 20)
    net.bias.data -= net(x).mean(0)
    found, slope = certify(net, x), (net.weight[1] - net.weight[0]).detach()
    assert (found.radius > 0).float().mean() > 0.9
    away = (1 - 2 * found.prediction[:, None]) * slope.sign() * found.radius[:, None]
    for share in 0.99, 1:
        same = net((x + share * away).float()).argmax(1) == found.prediction
        assert same[found.radius > 0].all()


@pytest.mark.parametrize("traced", [False, True])
def test_a_saturated_sigmoid_is_a_tie(traced):
    net = Ending(nn.Identity(), torch.sigmoid) if traced else nn.Sequential(nn.Sigmoid())
    found = certify(net, x := torch.tensor([[18.0, 30.0], [-1.0, 3.0], [-200.0, -120.0]]))
    assert torch.equal(found.prediction, net(x).argmax(1))
    assert found.certified.tolist() == [False, True, False]
    assert found.radius[1].item() == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("ending", [torch.softmax, torch.log_softmax])
def test_a_softmax_ties_logits_that_differ_in_their_last_bits(ending):
    net, x = Ending(nn.Identity(), lambda z: ending(z, 1)), torch.tensor([[0, 1e-9], [0, 1.0]])
    assert net(x).argmax(1).tolist() == [0, 1]
    assert certify(net, x).certified.tolist() == [False, True]


def test_a_batch_norm_whose_shift_cancels():
    """In float32, x - mean loses x, though the folded shift is exactly 0."""
    norm = nn.BatchNorm1d(2, eps=0).eval()
    norm.running_mean += 2.0**26
    norm.bias.data += 2.0**26
    x = torch.tensor([[0.0, 1.0]])
    assert ((x - norm.running_mean) + norm.bias).tolist() == [[0, 0]]
    assert not certify(norm, x).certified
    assert certify(Classifier(norm), x).certified


def scaled_network(dtype):
    """Two inputs, so that a grid over the boundary of a ball finds its worst point."""

    def size():
        return 10 ** (18 * torch.rand(()).item() ** 2 - 6)

    first, second, scale = nn.Linear(2, 3), nn.Linear(3, 2), size()
    middle = [nn.ReLU(), nn.LeakyReLU(0.1), nn.Sequential()][torch.randint(3, ())]
    net = nn.Sequential(first, middle, second).to(dtype).requires_grad_(False)
    x = scale * (
        1 + 10 ** (-7 * torch.rand(()) - 9 * (dtype == torch.float64)) * torch.randn(6, 2).to(dtype)
    )
    for layer, inputs in (first, lambda: x), (second, lambda: net[:2](x)):
        layer.weight *= size()
        layer.bias.copy_(-(inputs() @ layer.weight.T).median(0).values)  # large terms cancel
    return net, x


def flips(net, x, norm, found):
    """Whether the module changes a certified answer at any representable point of the ball."""
    turns = torch.linspace(0, 2 * torch.pi, 257, dtype=torch.float64)
    ways = torch.stack([turns.cos(), turns.sin()], 1)
    ways = ways / ways.abs().amax(1, keepdim=True) if norm == "linf" else ways
    ways = torch.cat([ways * share for share in (1, 0.99, 0.9, 0.5, 0)])
    points = (x[:, None] + found.radius[:, None, None] * ways).to(x.dtype)
    distance = (points.double() - x[:, None]).norm(torch.inf if norm == "linf" else 2, 2)
    counted = (distance <= found.radius[:, None]) & found.certified[:, None]
    answers = net(points.flatten(0, 1)).argmax(1).view(counted.shape)
    return bool((counted & (answers != found.prediction[:, None])).any())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("certifier", PROOFS)
def test_no_flip_at_any_radius_or_scale(request, certifier, dtype):
    if not (ours := certifier in ("radius", "interval")):
        request.getfixturevalue("lirpa")
    proven, networks = 0, 60 if ours else 3 if certifier == "alpha-crown" else 10
    for _, norm in itertools.product(range(networks), ["linf", "l2"]):
        net, x = scaled_network(dtype)
        found = certify(net, x, norm, certifier=certifier)
        assert not flips(net, x, norm, found)
        proven += int((found.radius > 0).sum())
    assert proven > networks


def test_that_property_fails_when_the_module_is_taken_for_its_float64_wrapper():
    cases = (scaled_network(torch.float32) for _ in range(60))
    assert any(flips(net, x, "linf", certify(Classifier(net), x)) for net, x in cases)


def test_reduced_precision_products_widen_the_allowance():
    net, x, products = nn.Linear(20, 2), 10 + torch.randn(50, 20), torch.backends.mkldnn.matmul
    exact, before = certify(net, x).radius, products.fp32_precision
    products.fp32_precision = "bf16"
    try:
        assert (certify(net, x).radius < exact - 0.05)[exact > 0.05].all()
    finally:
        products.fp32_precision = before


def test_a_saved_module_is_still_certified_in_its_dtype(tmp_path):
    from lipsense.model import as_classifier

    net, x = Ending(nn.Identity(), torch.sigmoid), torch.tensor([[18.0, 30.0], [1.0, 2.0]])
    lipsense.save(as_classifier(net, x), tmp_path / "m")
    assert certify(lipsense.load(tmp_path / "m"), x).certified.tolist() == [False, True]


def half_space(**options):
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, 0.0]])
    return Classifier(layers.Smoothed(layer, 0.5, **options))


def test_a_smoothed_model_answers_or_abstains_within_its_radius():
    model, x = half_space(votes=10), torch.rand(200, 2) * torch.tensor([0.3, 1.0])
    found = certify(model, x, "l2")
    moved = x - 0.9 * found.radius[:, None].float() * torch.tensor([1.0, 0.0])
    scores = model(moved)[found.radius > 0]
    answered = ~scores.isnan().any(1)
    assert (scores[answered].argmax(1) == 1).all()
    assert answered.float().mean() > 0.9


def test_a_smoothed_model_abstains_on_its_boundary_and_samples_fail_independently():
    boundary = torch.zeros(300, 2)
    assert half_space()(boundary[:20]).isnan().any(1).all()
    assert (half_space().predict(boundary[:20]) == -1).all()
    answers = half_space(samples=25, confidence=0.01).predict(boundary)
    assert set(answers.tolist()) == {-1, 0, 1}


def test_smoothing_repeats_and_ignores_the_rest_of_the_batch():
    model, x = half_space(), torch.rand(4, 2) + 0.3
    assert torch.equal(model(x)[2:], model(x[2:]))
    assert torch.equal(certify(model, x, "l2").radius[2:], certify(model, x[2:], "l2").radius)


@pytest.mark.parametrize("certifier", ["interval", "radius", "interval+crown", "crown"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_sample_has_one_radius(request, norm, certifier):
    if "crown" in certifier:
        request.getfixturevalue("lirpa")
    net = nn.Sequential(nn.Linear(4, 9), nn.ReLU(), nn.Linear(9, 9), nn.ReLU(), nn.Linear(9, 3))
    x = torch.randn(8, 4)
    first = certify(net, x, norm, certifier=certifier).radius
    assert len(first.unique()) == len(x)
    for eps in first.quantile(first.new_tensor([0.2, 0.8])).tolist():
        found = certify(net, x, norm, eps, certifier=certifier)
        at_eps = certify(net, x, norm, eps, certifier=certifier, search=False)
        assert torch.equal(found.radius, first)
        assert torch.equal(found.certified, at_eps.certified)


def test_a_layer_type_with_no_interval_rule_is_refused(monkeypatch):
    class Bump(nn.Module):
        def forward(self, x):
            return (-x * x).exp()

    from lipsense import network

    if hasattr(network, "SETTINGS"):
        monkeypatch.setitem(network.SETTINGS, Bump, ())
    else:
        monkeypatch.setitem(network.registry.TYPES, Bump, None)
        type("BumpType", (network.registry.LayerType,), {"module": Bump})
    model = Classifier(nn.Sequential(Bump(), layers.Affine(-1.0, 0.5)))
    for certifier in "interval", "radius":
        with pytest.raises(InputError, match="Bump has no"):
            certify(model, torch.tensor([[-3.0]]), eps=6, certifier=certifier)


class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.dense = nn.Conv2d(1, 2, 3), nn.Linear(8, 3)

    def forward(self, x):
        self.features = self.conv((x - 0.5) / 0.25).relu()
        self.copy = self.features.detach().clone()
        return self.dense(self.features.flatten(1))


def test_a_one_channel_module_that_keeps_an_activation(tmp_path):
    net, x = Keeper(), torch.rand(5, 1, 4, 4)
    expected = net(x).argmax(1)
    assert torch.equal(certify(net, x).prediction, expected)
    assert isinstance(net.features, torch.Tensor)


def test_a_stiefel_layer_whose_mean_cancels_on_inputs_of_another_dtype():
    layer = layers.StiefelLinear(8, 2).eval()
    layer.running_mean.copy_(1e4 * torch.rand(8))
    layer.bias.data = layer.weight.data @ layer.running_mean
    found = certify(layer, x := 1e-3 * torch.randn(200, 8, dtype=torch.float64), "l2")
    assert found.certified.any()
    assert (layer(x).argmax(1) == found.prediction)[found.certified].all()
