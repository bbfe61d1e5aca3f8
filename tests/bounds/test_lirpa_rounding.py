"""No computed logit falls below an auto_LiRPA bound, at any scale of inputs and weights."""

import itertools

import pytest
import torch
from torch import nn

from lipsense import Classifier, bounds, certify, layers
from lipsense.bounds.lirpa import rigorous
from lipsense.network.precision import Precision
from lipsense.threat import Threat

pytestmark = pytest.mark.usefixtures("lirpa")
LIRPA = ["ibp", "crown-ibp", "cap", "crown", "alpha-crown"]
ACTIVATIONS = [nn.ReLU, nn.LeakyReLU, layers.MaxMin, nn.ReLU, nn.Tanh]


def scale():
    return 10 ** torch.empty(()).double().uniform_(-6, 12).item()


def cancelling_network(seed):
    """Its first layer and its scaling cancel near `centre`, so rounding is large beside them."""
    torch.manual_seed(seed)
    centre = torch.randn(1, 3).double() * scale()
    first, second = nn.Linear(3, 2).double(), nn.Linear(2, 2).double()
    for layer in first, second:
        layer.weight.data *= scale()
    factor = torch.randn(2).double()
    with torch.no_grad():
        size = first(centre).abs().max()
        affine = layers.Affine(factor, -first(centre)[0] * factor + size * 1e-7)
        network = nn.Sequential(first, affine, ACTIVATIONS[seed % 5](), second)
        second.bias -= network(centre)[0]  # the classes tie at the centre
    return network, centre


def flips(certifier, norm, seed):
    """How many certified samples change class at the worst point of their budget."""
    network, centre = cancelling_network(seed)
    model, point = Classifier(network), centre.clone().requires_grad_()
    (slope,) = torch.autograd.grad(network(point).diff().sum(), point)
    way = slope.sign() if norm == "linf" else slope / slope.norm().clamp_min(1e-300)
    eps = centre.abs().max().item() * 1e-11
    # The worst points of these samples lie on both sides of the tie, most within its rounding.
    steps = torch.logspace(-7, 2, 100).double()
    steps = torch.cat([steps, -steps])[:, None] + 1
    x = torch.cat([centre + way * eps * steps, centre - way * eps * steps])
    found = certify(model, x, norm, eps, certifier=certifier, search=False)
    worst = x + way * eps * (1 - 2 * found.prediction[:, None])
    worst = worst.where((worst - x).abs() <= (way * eps).abs(), worst.nextafter(x))
    changed = model(worst).argmax(1) != found.prediction
    return int((changed & found.certified).sum()), int(found.certified.sum())


@pytest.mark.parametrize("certifier", LIRPA)
def test_no_certified_sample_flips_at_any_scale(certifier):
    seeds = range(3 if certifier == "alpha-crown" else 10)
    counts = [flips(certifier, ("linf", "l2")[seed % 2], seed) for seed in seeds]
    assert not any(flipped for flipped, _ in counts)
    assert any(certified for _, certified in counts)


def test_samples_flip_without_the_allowance(monkeypatch):
    monkeypatch.setattr(rigorous, "ROUNDOFF", 0.0)
    monkeypatch.setattr(Precision, "relative", lambda *_: 1e-30)
    assert any(flips("crown", *case)[0] for case in itertools.product(["linf"], range(10)))


@pytest.mark.parametrize("certifier", ["ibp", "crown"])
def test_overflow_gives_no_bound(certifier):
    network = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1)).double()
    x, eps = torch.zeros(2, 1).double(), torch.tensor([1, 1e308], dtype=torch.float64)
    reach = bounds.create(certifier, network, x[:1], Threat("linf")).bounds(x, eps)
    assert reach.lower(torch.ones(1, 1).double()).isfinite().tolist() == [[True], [False]]


@torch.no_grad()
def test_depth_does_not_inflate_the_allowance():
    """The product of this network's absolute weights is about 1e14."""
    network = nn.Sequential()
    for _ in range(12):
        network.extend([nn.Linear(200, 200), nn.ReLU()])
        nn.init.kaiming_normal_(network[-2].weight)
    network, x = network[:-1].double(), torch.randn(1, 200).double()
    reach = bounds.create("crown", network, x, Threat("linf")).bounds(x, torch.zeros(1).double())
    assert (network(x)[0, :5] - reach.lower(torch.eye(200).double()[:5])).max() < 1e-6
