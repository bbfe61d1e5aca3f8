"""The orthogonal backend on signals, vectors and images of odd sizes."""

import math

import pytest
import torch

import lipsense
from lipsense.data import Dataset
from lipsense.data.samples import Split


def waves(shape):
    """Noisy waves of any phase, in two frequencies, which no linear model can tell apart."""
    torch.manual_seed(0)
    y = torch.arange(300) % 2
    angles = torch.arange(shape[-1]) * (1.0 + y[:, None]) + 2 * math.pi * torch.rand(300, 1)
    x = angles.sin().view(300, *[1] * (len(shape) - 1), -1) + 0.1 * torch.randn(300, *shape)
    return Dataset(
        "waves", Split(x[:200], y[:200]), Split(x[200:], y[200:]), ["a", "b"], domain=None
    )


@pytest.mark.parametrize("shape", [(16,), (2, 21), (1, 5, 11)])
def test_it_learns_with_a_constant_of_one_in_every_hidden_layer(shape):
    data = waves(shape)
    model = lipsense.train(data, backend="orthogonal", norm="l2", eps=0.2, epochs=25)
    cert = lipsense.certify(model, data.test.x, "l2", 0.2, search=False)
    assert (cert.certified & (cert.prediction == data.test.y)).float().mean() > 0.9
    *hidden, _ = lipsense.layer_constants(model.network, data.test.x, norm="l2")
    constants = [constant for name, constant in hidden if name != "Affine"]
    assert constants == pytest.approx([1] * len(constants), abs=1e-4)
