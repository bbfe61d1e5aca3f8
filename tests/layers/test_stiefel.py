"""Stiefel layers against torch's convolutions, and their optimiser against an SVD."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lipsense import layers
from lipsense.errors import InputError


@pytest.mark.parametrize(
    ("kind", "convolve", "shape"),
    [(layers.StiefelConv1d, F.conv1d, (6,)), (layers.StiefelConv2d, F.conv2d, (4, 6))],
)
def test_a_layer_is_a_strided_convolution_centred_on_the_batch(kind, convolve, shape):
    layer, x = kind(3, 5, 2), torch.randn(7, 3, *shape) + 4
    expected = convolve(x, layer.weight.view(5, 3, *[2] * len(shape)), stride=2)
    expected = expected - expected.mean([0, *range(2, x.ndim)], keepdim=True)
    torch.testing.assert_close(layer(x), expected, atol=1e-5, rtol=0)
    for _ in range(150):
        layer(x)
    torch.testing.assert_close(layer.eval()(x[:1]), expected[:1], atol=1e-4, rtol=0)


def test_a_length_that_the_kernel_does_not_divide_is_refused():
    with pytest.raises(InputError, match="lengths that 2 divides"):
        layers.StiefelConv1d(3, 5, 2)(torch.zeros(1, 3, 7))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(12, 5), (5, 12)])
def test_muon_solves_the_orthogonal_procrustes_problem(sizes, dtype):
    torch.manual_seed(0)
    layer, target = layers.StiefelLinear(*sizes), torch.randn(sizes[::-1])
    optimiser = layers.StiefelMuon(nn.Sequential(layer), dtype=dtype)
    for rate in torch.linspace(0.1, 0, 200).tolist():
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        (layer.weight - target).square().sum().backward()
        optimiser.step()
        assert (torch.linalg.svdvals(layer.weight) - 1).abs().max() < 0.025  # 1.5 (1.3 rate)^2
    left, _, right = torch.linalg.svd(target, full_matrices=False)
    assert (layer.weight - left @ right).abs().max() < 0.02
    assert (torch.linalg.svdvals(layer.weight) - 1).abs().max() < 0.005
