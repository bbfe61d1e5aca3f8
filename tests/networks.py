"""Small networks that between them use every layer, and ways to probe their bounds."""

import torch
from torch import nn
from torch.nn import functional as F

import lipsense
from lipsense import bounds, layers
from lipsense.network import freeze, run
from lipsense.threat import Threat

SHAPE = (2, 6, 6)


def batch_norm(channels):
    layer = nn.BatchNorm2d(channels)
    for tensor in layer.weight, layer.bias, layer.running_mean:
        nn.init.normal_(tensor)
    nn.init.uniform_(layer.running_var, 0.1, 2)
    return layer


NETWORKS = {
    "distance": lambda: [
        nn.Flatten(),
        layers.Affine.normalise(0.5, 0.225),
        layers.LinfDistance(72, 20),
        layers.SortNetLayer(20, 12),
        layers.LinfDistance(12, 4),
        layers.Affine(-3.0),
    ],
    "summaries": lambda: [layers.Summaries(4), layers.LinfDistance(30, 4)],
    "bounded head": lambda: [
        nn.Flatten(),
        layers.SortNetLayer(72, 9, keep=0.6),
        nn.Linear(9, 8),
        nn.Tanh(),
        nn.Linear(8, 4),
    ],
    "groupsort l2": lambda: [
        layers.Affine(torch.tensor([2.0, -3.0]), 0.5),
        layers.AOLConv2d(2, 4),
        layers.MaxMin(),
        layers.OrthogonalConv2d(4, 6, 2),
        layers.GroupSort(3),
        nn.Flatten(),
        layers.OrthogonalLinear(54, 12),
        layers.GroupSort(4),
        nn.Linear(12, 4),
    ],
    "groupsort linf": lambda: [
        nn.Flatten(),
        layers.Affine(4.0),
        layers.RowL1Linear(72, 16),
        layers.MaxMin(),
        nn.Linear(16, 4),
    ],
    "relu": lambda: [
        nn.Conv2d(2, 3, 3, 2, 1),
        batch_norm(3),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Sequential(nn.Conv2d(3, 4, 2, bias=False), nn.ReLU()),
        nn.Flatten(),
        nn.Linear(16, 4),
    ],
    "residual": lambda: [
        layers.Residual(
            nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), batch_norm(3), nn.ReLU(), nn.Conv2d(3, 3, 1)),
            nn.Sequential(nn.Conv2d(2, 3, 1, 2), batch_norm(3)),
        ),
        nn.ReLU(),
        layers.Residual(nn.Sequential(nn.Conv2d(3, 3, 3, 1, 1), nn.ReLU())),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(3, 4),
    ],
    "pooling": lambda: [
        nn.Conv2d(2, 3, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(3, 3, 1),
        nn.MaxPool2d(2, 1),
        nn.LeakyReLU(0.2),
        nn.AvgPool2d(2, 1, 1),
        nn.Hardtanh(-0.1, 0.2),
        nn.Flatten(),
        nn.Linear(27, 4),
    ],
    "the rest": lambda: [
        nn.Conv2d(2, 4, 3, padding=2, dilation=2, groups=2, padding_mode="reflect"),
        nn.LeakyReLU(-1.5),
        nn.MaxPool2d(2, 1),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        nn.PixelUnshuffle(2),
        nn.ReLU6(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.utils.parametrizations.spectral_norm(nn.Linear(64, 4)),
        nn.Sigmoid(),
    ],
}


def make(name):
    return nn.Sequential(*NETWORKS[name]())


def worst_found(network, x, matrix, norm, eps, domain, units):
    """The least matrix . z that sampling and gradient descent reach, as [batch, m]."""
    centres = x.repeat_interleave(len(matrix), 0)
    rows = matrix.repeat(len(x), 1)
    least = torch.full((len(rows),), torch.inf, dtype=torch.float64)
    point, scale = centres, 1 if units is None else units
    ball = Threat(norm, domain, units)
    for step in range(14):
        with torch.enable_grad():
            value = (run(network, point.requires_grad_()) * rows).sum(1)
            gradient = torch.autograd.grad(value.sum(), point)[0]
        least = least.minimum(value.detach())
        move = torch.randn_like(point) if step > 9 else -gradient
        move = move * scale
        move = move.sign() if norm == "linf" else F.normalize(move.flatten(1)).view_as(move)
        point = ball.project(point.detach() + (eps * move * scale).float(), centres, eps)
    return least.view(len(x), -1)


@torch.no_grad()
def is_sound(module, certifier, norm, eps, domain=(0.0, 1.0), units=None):
    network, x = freeze(module), torch.rand(3, *SHAPE)
    matrix = torch.cat([torch.eye(4), -torch.eye(4), torch.randn(3, 4)]).double()
    engine = bounds.create(certifier, network, x[:1], Threat(norm, domain, units))
    prepared = engine.prepare(x, run(network, x).double())
    found = engine.bounds(prepared, torch.full((3,), eps, dtype=torch.float64))
    least = worst_found(network, x, matrix, norm, eps, domain, units)
    return bool(
        (found.lower(matrix) <= least).all() and (found.magnitude >= least[:, :8].abs().T).all()
    )


def survives_attack(module, x):
    """Whether the module itself keeps its answers at its certified radii, which must be positive.

    The points are those that `pgd` finds further out, drawn in, and steps down its own gradient.
    """
    scores = module(leaf := x.clone().requires_grad_())
    best, y = scores.topk(2).values, scores.argmax(1)
    downhill = -torch.autograd.grad((best[:, 0] - best[:, 1]).sum(), leaf)[0]
    for norm, order in ("linf", torch.inf), ("l2", 2):
        found = [lipsense.certify(module, x, norm, certifier=c) for c in ("radius", "interval")]
        radius = torch.maximum(*(each.radius for each in found))
        assert radius.median() > 0
        assert all(torch.equal(each.prediction, y) for each in found)
        far = lipsense.pgd(module, x, y, norm, 3 * radius.max().item(), steps=8, restarts=1)[0]
        for way in far - x, downhill.sign() if norm == "linf" else downhill:
            unit = F.normalize(way.double().flatten(1), order)
            moved = (x + (unit * radius[:, None] * 0.9999).view_as(x)).to(x.dtype)
            inside = (moved.double() - x).flatten(1).norm(order, 1) <= radius
            if (module(moved).argmax(1) != y)[inside].any():
                return False
    return True
