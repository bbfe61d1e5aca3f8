"""The fused steps of box training against plain float64 autograd, and the quick paths' edges."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import lipkernels as lk


def normalise(moments, gain, bias):
    scale = gain * (moments[1] - moments[0].square() + 1e-3).rsqrt()
    return torch.stack([scale, bias - moments[0] * scale])


def formula(centre, radius, gain, bias):
    middle = F.batch_norm(centre, None, None, gain, bias, True, eps=1e-3)
    reach = radius * gain.abs() / (centre.var(0, correction=0) + 1e-3).sqrt()
    low, high = (middle - reach).relu(), (middle + reach).relu()
    return (high + low) / 2, (high - low) / 2


def with_gradients(function, *inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    y = torch.stack(function(*leaves))
    grad = (torch.arange(y.numel()).view(y.shape) % 7 / 4 - 0.5).to(y)
    return [tensor.double() for tensor in (y, *torch.autograd.grad(y, leaves, grad))]


DTYPES = [(torch.float32, 1e-4), (torch.bfloat16, 1e-2), (torch.float64, 1e-9)]


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize("shape", [(5, 3), (96, 32), (37, 600)])
def test_rectify_box(shape, dtype, tolerance):
    box = torch.randn(shape).to(dtype), torch.rand(shape).to(dtype)
    line = torch.randn(2, shape[1]).to(torch.promote_types(dtype, torch.float32))
    ours = with_gradients(lambda c, r, *p: lk.rectify_box(c, r, normalise, *p), *box, *line)
    exact = with_gradients(formula, *(tensor.double() for tensor in (*box, *line)))
    assert_close(ours, exact, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES[:2])
def test_signed_square(dtype, tolerance):
    w = torch.randn(7, 3, 5)
    exact = with_gradients(lambda w: (w * w.abs(), w * w), w.double())
    assert_close(
        with_gradients(lambda w: lk.signed_square(w, dtype), w),
        exact,
        atol=tolerance,
        rtol=tolerance,
    )


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 70, 9), (2, 1001, 300), (9, 1001, 300)])
def test_every_path_of_the_largest_gap_gives_the_same_bits(shape):
    x, w = torch.randn(shape[:2]), torch.randn(shape[2], shape[1])
    x[-1, -1] = math.nan
    assert_close(lk.distance(x, w), (x[:, None] - w).abs().amax(2), atol=0, rtol=0, equal_nan=True)


def test_a_lazily_negated_view():
    x, w = torch.randn(1, 1, dtype=torch.complex64).conj().imag, torch.randn(3, 1)
    assert torch.equal(lk.distance(x, w), (x - w.T).abs())


def test_high_powers_leave_denormals_on():
    x = torch.randn(8, 40, requires_grad=True)
    lk.distance(x, x[:5] * 2, 256).sum().backward()
    tiny = torch.full((40, 200), 1e-40)
    assert (lk.distance(tiny * 3, tiny.repeat(9, 1)) > 0).all()


@pytest.mark.parametrize("p", [2, 8, 64])
def test_a_gap_whose_reciprocal_is_denormal(p):
    x = torch.tensor([[9e37, 0]], requires_grad=True)
    (y := lk.distance(x, torch.zeros(1, 2), p)).backward()
    assert (y.item(), x.grad[0, 0].item()) == pytest.approx((9e37, 1), rel=1e-4)
