"""Lipschitz constants against the float64 SVD of the dense Jacobian."""

import itertools

import pytest
import torch
from torch import nn

from lipsense import layer_constants, layers


def constant(layer, shape, norm="l2"):
    ((_, value),) = layer_constants(layer, torch.zeros(1, *shape), norm)
    return value


@torch.no_grad()
def jacobian(layer, shape):
    basis = torch.eye(torch.Size(shape).numel(), dtype=torch.float64).view(-1, *shape)
    return (layer.double()(basis) - layer(basis * 0)).flatten(1).T


def dense(weight):
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, dtype=weight.dtype)
    layer.weight.data = weight
    return layer


@pytest.mark.parametrize("value", [1e-5, 1e-200, 1e200, 0.0])
def test_one_weight(value):
    found = constant(dense(torch.tensor([[value]], dtype=torch.float64)), [1])
    assert value <= found <= value * (1 + 1e-9)


def test_one_large_direction_among_three_thousand():
    assert 10 <= constant(dense(torch.tensor([10.0] + [1.0] * 3071).diag()), [3072]) < 10.001


def test_an_all_ones_circular_convolution():
    layer = nn.Conv2d(1, 1, 3, padding=1, padding_mode="circular")
    nn.init.ones_(layer.weight)
    assert 9 <= constant(layer, [1, 8, 8]) < 9.000001


@pytest.mark.parametrize("mode", ["zeros", "circular", "reflect", "replicate"])
def test_convolutions_at_every_stride_and_padding(mode):
    choices = [1, 2, (3, 2), 4], [1, 2, (3, 1)], [0, 1, (2, 3), "same"], [1, 2], [(7, 8), (8, 12)]
    for index, (kernel, stride, padding, dilation, size) in enumerate(itertools.product(*choices)):
        if padding == "same" and (stride != 1 or (mode == "zeros" and kernel != 1)):
            continue
        layer = nn.Conv2d(2, 4, kernel, stride, padding, dilation, 1 + index % 2, padding_mode=mode)
        if index % 3 == 0:
            layer.weight.data.abs_()
        matrix = jacobian(layer, (2, *size))
        true_l2, found = torch.linalg.matrix_norm(matrix, 2), constant(layer, (2, *size))
        assert true_l2 <= found
        assert mode != "zeros" or dilation > 1 or found < 2 * true_l2  # the bound ignores borders
        assert matrix.abs().sum(1).max() <= constant(layer, (2, *size), "linf") * (1 + 1e-12)


def test_overlapping_max_pooling_doubles_one_bright_pixel():
    layer, bright = nn.MaxPool2d(2, stride=1), torch.zeros(1, 1, 5, 5)
    bright[..., 2, 2] = 1
    assert constant(layer, [1, 5, 5]) == layer(bright).norm() == 2
    assert constant(nn.MaxPool2d(2), [1, 4, 4]) == 1
    assert constant(nn.MaxPool2d(2, 2, dilation=2), [1, 9, 9]) == 2


@pytest.mark.parametrize(
    "layer",
    [
        nn.AvgPool2d(2),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d(4),
        nn.AvgPool2d(3, 2, ceil_mode=True, divisor_override=1),
    ],
)
def test_average_pooling(layer):
    true = torch.linalg.matrix_norm(jacobian(layer, (1, 6, 6)), 2)
    assert true * (1 - 1e-12) <= constant(layer, (1, 6, 6)) < 1.5 * true


@pytest.mark.parametrize(
    ("layer", "shape", "norm"),
    [
        (layers.RowL1Linear(9, 14), [9], "linf"),
        (layers.RowL1Conv2d(2, 5, 3, 2, 1), [2, 6, 6], "linf"),
        (layers.OrthogonalLinear(9, 14), [9], "l2"),
        (layers.OrthogonalLinear(14, 9), [14], "l2"),
        (layers.OrthogonalConv2d(2, 5, 2), [2, 6, 6], "l2"),
        (layers.AOLConv2d(3, 4), [3, 6, 6], "l2"),
    ],
)
def test_constrained_layers_stay_at_most_one_whatever_their_parameters(layer, shape, norm):
    assert constant(layer, shape, norm) == pytest.approx(1, abs=1e-3)
    nn.init.normal_(layer.weight, 0.5, 3)
    assert 0.5 < constant(layer, shape, norm) < 1 + 1e-3


def test_a_weight_that_changes_behind_torchs_back_changes_its_constant():
    layer, x = nn.Linear(4, 4), torch.rand(1, 4)
    ((_, before),) = layer_constants(layer, x, "l2")
    layer.weight.data.numpy()[:] *= 2
    assert layer_constants(layer, x, "l2")[0][1] == pytest.approx(2 * before)


def test_the_same_bytes_in_another_shape_have_another_constant():
    layer, found = nn.Conv2d(1, 1, 1, bias=False), []
    for shape in (4, 1, 1, 1), (1, 1, 2, 2):
        layer.weight = nn.Parameter(torch.ones(shape))
        found.append(constant(layer, (1, 2, 2), "linf"))
    assert found == [1, 4]


@pytest.mark.parametrize("shape", [(9, 14), (14, 9), (6, 6)])
def test_the_orthogonal_gradient_is_that_of_a_qr_factorisation(shape):
    layer = layers.OrthogonalLinear(*shape).double()
    weight = layer.weight
    weight.data += 0.1 * torch.randn_like(weight)
    tall = weight.shape[0] > weight.shape[1]
    q, r = torch.linalg.qr(weight if tall else weight.T)
    expected = q * r.diagonal().sign() if tall else (q * r.diagonal().sign()).T
    pull = torch.randn_like(weight)
    pair = (torch.autograd.grad(matrix, weight, pull)[0] for matrix in (layer.matrix(), expected))
    torch.testing.assert_close(*pair, atol=5e-3, rtol=0)
