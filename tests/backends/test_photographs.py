"""The l-infinity backends on images that they read through a front."""

import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lipsense
from lipsense import backends, layers
from lipsense.backends import fronts
from lipsense.data import Dataset
from lipsense.data.samples import Split
from lipsense.rules import reasoner_for
from lipsense.specification import Goal
from lipsense.training import trainer


def stripes(count):
    """Faint stripes, across or down, at any phase. Means and extremes cannot tell them apart."""
    y, phase = torch.arange(count) % 2, torch.randint(4, (count, 1))
    rows = ((torch.arange(32) + phase) % 4 < 2).float()[:, None, None].expand(-1, 3, 32, -1)
    pattern = rows.where(y[:, None, None, None] == 0, rows.mT)
    return Split(0.3 * pattern + 0.5 * torch.rand(count, 3, 1, 1), y)


@pytest.mark.parametrize("name", ["linf-dist", "sortnet", "sortnet-head", "groupsort"])
def test_learned_filters_certify_detail_that_summaries_lose(name, tmp_path):
    data, eps = Dataset("stripes", stripes(256), stripes(32), ["down", "across"]), 2 / 255
    reasoner, (x, y) = reasoner_for(data.classes, None), (data.test.x, data.test.y)
    assert_close(layers.Summaries(4)(x), layers.Summaries(4)(x.mT))
    backend = backends.create(name, trainer.task_for(data, reasoner, "linf", eps, "quick"))
    lipsense.save(trainer.train(backend, data, reasoner, epochs=20), tmp_path / "m.safetensors")
    model = lipsense.load(tmp_path / "m.safetensors")
    cert = lipsense.certify(model, x, "linf", eps)
    assert (cert.certified & (cert.prediction == y)).float().mean() > 0.8
    least = cert.radius[cert.certified].min().item()
    fooled = lipsense.pgd(model, x, cert.prediction, "linf", least, steps=10, restarts=1)[1]
    assert not (fooled & cert.certified).any()


@pytest.mark.parametrize("make", [fronts.pixels, fronts.summaries, fronts.filters])
@pytest.mark.parametrize(
    "shape", [(3, 32, 32), (3, 16, 45), (1, 47, 47), (3, 63, 65), (2, 97, 130)]
)
def test_a_front_states_its_width_and_its_slope(make, shape):
    front = make(backends.Task(shape, 2, "linf", 0.01, "quick", (0, 1), 0.4, 0.25))
    network, x = nn.Sequential(*front.layers).eval(), torch.rand(1, *shape, requires_grad=True)
    y = network(x)
    assert y.shape == (1, front.width)
    gradient = functools.partial(torch.autograd.grad, inputs=x, retain_graph=True)
    slopes = [gradient(value)[0].abs().sum().item() for value in y[0, :: front.width // 20]]
    assert max(slopes) == pytest.approx(front.gain / 0.25, rel=1e-4)


@pytest.mark.parametrize(("eps", "learned"), [(2 / 255, True), (8 / 255, False)])
def test_the_budget_chooses_the_front(eps, learned):
    task = backends.Task((3, 32, 32), 10, "linf", eps, "quick", (0, 1), 0.5, 0.25)
    kinds = set(map(type, backends.create("linf-dist", task).modules()))
    assert (layers.RowL1Conv2d in kinds, layers.Summaries in kinds) == (learned, not learned)


def test_centering_follows_the_batch_and_then_keeps_its_mean():
    layer, x = layers.BatchCentering(3), torch.randn(8, 3, 5) + torch.arange(3.0)[:, None]
    for _ in range(200):
        centred = layer(x)
    assert_close(centred.mean((0, 2)), torch.zeros(3))
    assert_close(layer.eval()(x[:1]), centred[:1])


def test_pairwise_constants_and_their_gradient_match_the_plain_sum():
    distinct = torch.cat([torch.eye(5)[:4] - torch.eye(5)[4], torch.randn(3, 5)])
    matrix, weight = distinct[torch.randint(7, (9, 4))], torch.randn(5, 6, requires_grad=True)
    ours = Goal(matrix, torch.zeros(9, 4), torch.zeros(9, 5), 4).l1_norms(weight)
    plain, pull = (matrix @ weight).abs().sum(2), torch.randn(9, 4)
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(each, weight, pull) for each in (ours, plain)))
