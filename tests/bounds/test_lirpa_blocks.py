"""Each layer that the adapter lowers, each building block, and the batching."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from lipsense import InputError, bounds, layers
from lipsense.bounds.lirpa import certifiers, compat, lowering, rigorous
from lipsense.network import blocks, freeze, run
from lipsense.threat import Threat

pytestmark = pytest.mark.usefixtures("lirpa")
SHAPE = 2, 7, 7
LAYERS = {
    "same": lambda: [nn.Conv2d(2, 2, 3, padding="same"), nn.Conv2d(2, 2, (2, 3), padding="same")],
    "groups": lambda: [nn.Conv2d(2, 4, 2, 2, 1, dilation=2, groups=2)],
    "reflect": lambda: [nn.Conv2d(2, 2, 3, 2, 1, padding_mode="reflect")],
    "smooth": lambda: [nn.Tanh(), nn.Conv2d(2, 2, 3, 2, 1), nn.Sigmoid(), nn.Conv2d(2, 2, 2)],
    "max": lambda: [nn.MaxPool2d(2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)],
    "ceil max": lambda: [nn.MaxPool2d((2, 3), 2, (0, 1), dilation=(1, 2), ceil_mode=True)],
    "averages": lambda: [nn.AvgPool2d(2, ceil_mode=True), nn.AdaptiveAvgPool2d((3, 2))],
    "unshuffle": lambda: [nn.Conv2d(2, 2, 2), nn.PixelUnshuffle(2), layers.GroupSort(4)],
    "reshapes": lambda: [nn.Flatten(2), nn.Linear(49, 4), nn.LeakyReLU(), nn.Unflatten(2, (2, 2))],
}


def network_with(name):
    body = nn.Sequential(nn.Flatten(), nn.Unflatten(1, SHAPE), nn.Conv2d(2, 2, 3, 1, 1))
    body.extend([*LAYERS[name](), nn.ReLU(), nn.Flatten()])
    return freeze(body.append(nn.Linear(body(torch.zeros(1, *SHAPE)).shape[1], 3)).double())


def least(network, certifier, norm, x, eps, matrix):
    return bounds.create(certifier, network, x[:1], Threat(norm)).bounds(x, eps).lower(matrix)


def attacked(network, norm, x, eps, row):
    """The least value of row . z that projected gradient descent finds."""
    eps, delta = eps.view(-1, 1, 1, 1), torch.zeros_like(x, requires_grad=True)
    for _ in range(8):
        (slope,) = torch.autograd.grad((network(x + delta) @ row).sum(), delta)
        if norm == "linf":
            delta = (delta - eps / 3 * slope.sign()).clamp(-eps, eps)
        else:
            step = slope / (slope.norm(2, (1, 2, 3), keepdim=True) + 1e-30)
            delta = (delta / eps - step / 3).renorm(2, 0, 1) * eps
    return network(x + delta).detach() @ row


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_keeps_its_function_and_its_bounds_hold(name):
    network, x = network_with(name), torch.randn(4, *SHAPE).double()
    assert_close(lowering.lower(network, x)(x), run(network, x))
    matrix, eps = torch.randn(2, 3).double(), torch.tensor([1e-9, 0.01, 0.1, 1]).double()
    for certifier, norm in ("crown", "l2"), ("crown", "linf"), ("crown-ibp", "l2"):
        found = least(network, certifier, norm, x, eps, matrix)
        assert (found[:, 0] <= attacked(network, norm, x, eps, matrix[0])).all()
        assert_close(found[0], run(network, x)[0] @ matrix.T, atol=1e-6, rtol=0)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", ["groups", "smooth", "max", "unshuffle"])
def test_patches_and_chunks_change_no_bound(name, norm, monkeypatch):
    network, x = network_with(name), torch.randn(2, *SHAPE).double()
    matrix, eps = torch.randn(3, 3).double(), torch.tensor([0.02, 0.3]).double()
    for module in certifiers, rigorous:
        monkeypatch.setattr(module, "chunk_values", lambda x: 3000)
    engine = bounds.create("crown", network, x[:1], Threat(norm))
    assert engine.relaxation.patches
    chunked = engine.bounds(x, eps).lower(matrix)
    monkeypatch.undo()
    monkeypatch.setattr(certifiers, "fits_patches", lambda *_: False)
    assert_close(chunked, least(network, "crown", norm, x, eps, matrix), atol=1e-8, rtol=0)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("certifier", ["ibp", "crown", "alpha-crown"])
def test_a_bound_does_not_depend_on_its_batch(certifier, norm):
    network = nn.Sequential(nn.Linear(4, 9), nn.ReLU(), nn.Linear(9, 9), nn.ReLU())
    network = freeze(network.extend([nn.Linear(9, 9), nn.ReLU(), nn.Linear(9, 2)]))
    x, eps = torch.randn(3, 4), torch.tensor([0.05, 0.4, 3]).double()
    engine, matrix = bounds.create(certifier, network, x[:1], Threat(norm)), torch.eye(2).double()
    alone = [engine.bounds(x[[i]], eps[[i]]).lower(matrix) for i in range(3)]
    assert_close(engine.bounds(x, eps).lower(matrix), torch.cat(alone), atol=1e-7, rtol=0)


def test_hidden_bounds_are_computed_once(monkeypatch):
    network, x, calls = network_with("max"), torch.randn(1, *SHAPE), []
    backward = rigorous.backward_from
    monkeypatch.setattr(rigorous, "backward_from", lambda *a: calls.append(1) or backward(*a))
    reach = bounds.create("crown", network, x, Threat("linf")).bounds(x, torch.ones(1).double())
    first, count = reach.lower(torch.eye(3).double()), len(calls)
    assert torch.equal(reach.lower(torch.eye(3).double()), first)
    assert len(calls) == count > 0


@pytest.mark.parametrize("most", [0, 1 << 23], ids=["last slopes", "all slopes"])
def test_tuned_slopes_stay_between_0_and_1(most, monkeypatch, lirpa):
    monkeypatch.setattr(certifiers, "_MAX_TUNED", most)
    relu, slopes = lirpa.bound_ops.BoundRelu, []
    mask = relu._relu_mask_alpha

    def recorded(*arguments, **named):
        found = mask(*arguments, **named)
        slopes.extend(s.detach().flatten() for s in found[:2] if s is not None)
        return found

    monkeypatch.setattr(relu, "_relu_mask_alpha", staticmethod(recorded))
    network, x = network_with("max"), torch.randn(1, *SHAPE).double()
    matrix, eps = torch.randn(1, 3).double(), torch.tensor([0.3]).double()
    crown, alpha = (least(network, c, "linf", x, eps, matrix) for c in ("crown", "alpha-crown"))
    assert crown + 1e-4 < alpha <= attacked(network, "linf", x, eps, matrix[0])
    assert 0 <= torch.cat(slopes).min() < torch.cat(slopes).max() <= 1


@pytest.mark.parametrize(
    ("function", "slope", "curvature", "monotone"),
    [(torch.tanh, 1, 0.77, True), (functional.silu, 1.1, 0.5, False), (torch.sin, 1, 1, False)],
)
def test_smooth_lines_enclose_the_function(function, slope, curvature, monotone):
    lower = torch.randn(500).double() * 3
    upper = lower + torch.logspace(-18, 3, 500).double()
    block = blocks.Smooth(
        function, lower[None], slope=slope, curvature=curvature, monotone=monotone
    )
    z = lower.lerp(upper, torch.linspace(0, 1, 401).double()[:, None])
    f, (k, b, k_over, b_over) = function(z), block.lines(lower, upper)
    low, high = block.interval((lower, upper))
    assert (torch.maximum(k * z + b, low) <= f + 1e-12).all()
    assert (torch.minimum(k_over * z + b_over, high) >= f - 1e-12).all()
    gap = (k_over - k) * z[200] + b_over - b
    assert (gap <= curvature * (upper - lower) ** 2 / 7 + 1e-12).all()


def test_a_concatenation_joins_its_branches():
    x = torch.randn(3, *SHAPE).double()
    parts = [nn.Sequential(nn.Conv2d(2, n, 1).double(), nn.ReLU()) for n in (1, 3)]
    parts.append(nn.Sequential())
    joined = blocks.concatenation(parts, x[:0])
    assert_close(joined(x), torch.cat([part(x) for part in parts], 1))


def test_a_refusal_names_the_layer_and_its_place():
    network = freeze(nn.Sequential(nn.Flatten(), nn.Linear(3, 3), layers.LinfDistance(3, 2)))
    with pytest.raises(InputError, match=r"layer 2 \(LinfDistance\)"):
        bounds.create("crown", network, torch.zeros(1, 3), Threat("linf"))


def test_running_out_of_memory_is_not_blamed_on_the_network():
    with pytest.raises(MemoryError), compat.working_in(torch.float64):
        torch.empty(1 << 58)
