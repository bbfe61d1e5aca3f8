"""Every implementation against literal float64 formulas and torch's own autograd."""

import math

import pytest
import torch
from torch.testing import assert_close

import lipkernels as lk

SHAPES = [(1, 1, 1), (3, 5, 2), (37, 67, 35), (66, 33, 70)]  # batch, in, out: no tile divides them
SORTNET = [0.7, 0.2, 0.06, 0.03, 0.01]


def pair(shape, device):
    batch, inputs, outputs = shape
    return torch.randn(batch, inputs, device=device), torch.randn(outputs, inputs, device=device)


def norm(x, w, p, keep=1):
    size = ((x[:, None] - w) * keep).abs()
    top = size.detach().amax(2, keepdim=True).clamp_min(1e-300)
    return torch.linalg.vector_norm(size / top, p, 2) * top[..., 0]


def sorted_sum(size, coefficients):
    top = size.sort(2, descending=True).values[..., : len(coefficients)]
    return top @ size.new_tensor(coefficients)


def box_range(lower, upper, w, coefficients):
    nearest = torch.minimum(torch.maximum(w, lower[:, None]), upper[:, None])
    farthest = torch.maximum((lower[:, None] - w).abs(), (upper[:, None] - w).abs())
    return sorted_sum((nearest - w).abs(), coefficients), sorted_sum(farthest, coefficients)


def agree(ours, formula, *inputs, tolerance=1e-5):
    """Values and gradients match the formula's in float64."""
    results = []
    for function, dtype in (ours, inputs[0].dtype), (formula, torch.float64):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        y = function(*leaves)
        y = torch.stack(y) if isinstance(y, tuple) else y
        grad = torch.arange(y.numel(), device=y.device).view(y.shape) % 7 / 4 - 0.5
        results.append([t.double() for t in (y, *torch.autograd.grad(y, leaves, grad.to(y)))])
    assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("p", [2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, math.inf])
def test_distance(device, p):
    tolerance = 1e-5 if math.isinf(p) else 1e-5 + 1e-6 * p
    for shape in SHAPES:
        agree(
            lambda x, w: lk.distance(x, w, p),
            lambda x, w: norm(x, w, p),
            *pair(shape, device),
            tolerance=tolerance,
        )


@pytest.mark.parametrize("p", [2, 16])
def test_subsampled_distance(device, p):
    x, w = pair((101, 45, 37), device)
    mask = torch.rand(4, 45, device=device) < 0.7
    mask[1] = False
    keep = mask.repeat_interleave(lk.MASK_ROWS, 0)[:101, None]
    x[:, 3], mask[:, 3], keep[..., 3] = 1e6, False, False  # its power would overflow if it counted
    agree(
        lambda x, w: lk.distance(x, w, p, mask=mask),
        lambda x, w: norm(x, w, p, keep),
        x,
        w,
        tolerance=5e-5,
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_interval(device, shape):
    x, w = pair(shape, device)
    upper = x + torch.rand_like(x)
    agree(lk.distance_interval, lambda *a: box_range(*a, [1.0]), x, upper, w)


@pytest.mark.parametrize("coefficients", [[1.0], [0.5, 0.5], SORTNET, [0.05] * 20])
def test_topk_equals_a_literal_sort(device, coefficients):
    for shape in (s for s in SHAPES if s[1] >= len(coefficients)):
        x, w = pair(shape, device)
        agree(
            lambda x, w: lk.topk_distance(x, w, coefficients),
            lambda x, w: sorted_sum((x[:, None] - w).abs(), coefficients),
            x,
            w,
        )
        agree(
            lambda *a: lk.topk_distance_interval(*a, coefficients),
            lambda *a: box_range(*a, coefficients),
            x,
            x + torch.rand_like(x),
            w,
        )


@pytest.mark.parametrize(("scale", "width"), [(1, 3e-7), (5e-39, 1e-38), (1e-37, 1e-38)])
def test_intervals_enclose_computed_values_to_the_last_bit(device, scale, width):
    """The small scales straddle 1.2e-38, under which the CUDA kernels flush to zero."""
    lower, w = (tensor * scale for tensor in pair((40, 21, 19), device))
    upper = lower + width * torch.rand_like(lower)
    inside = torch.where(torch.rand_like(lower) < 0.5, lower, upper)
    for point, interval, extra in (
        (lk.distance, lk.distance_interval, ()),
        (lk.topk_distance, lk.topk_distance_interval, (SORTNET,)),
    ):
        y, (low, high) = point(inside, w, *extra), interval(lower, upper, w, *extra)
        assert ((low <= y) & (y <= high)).all()
        assert all(torch.equal(end, y) for end in interval(inside, inside, w, *extra))


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("shape", [(37, 24), (3, 24, 5, 3)])
def test_group_sort(device, size, shape):
    def formula(x):
        return x.unflatten(1, (-1, size)).sort(dim=2, descending=True, stable=True)[0].flatten(1, 2)

    x = torch.randn(shape, device=device).round(decimals=1)  # with ties
    agree(lambda x: lk.group_sort(x, size), formula, x)
    agree(
        lambda a, b: lk.group_sort_interval(a, b, size),
        lambda a, b: (formula(a), formula(b)),
        x,
        x + torch.rand_like(x),
    )
    agree(
        lambda x: lk.group_sort(x, size),
        formula,
        x.double() + 1e-12 * torch.randn_like(x),
        tolerance=0,
    )
    x.view(-1)[::5] = math.nan
    assert_close(lk.group_sort(x, size), formula(x), equal_nan=True)


def test_flushing_moves_a_distance_by_under_three_least_normal_numbers(device):
    x, w = (tensor * 5e-39 for tensor in pair((40, 3, 19), device))
    error = lk.distance(x, w).double() - (x.double()[:, None] - w.double()).abs().amax(2)
    assert error.abs().max() < 3 * torch.finfo(torch.float32).tiny


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sorting_tells_denormals_apart(device, dtype):
    x = torch.randn(30, 2, dtype=dtype) * (torch.finfo(dtype).tiny / 8)
    assert torch.equal(lk.group_sort(x.to(device)).cpu(), x.sort(descending=True).values)


def test_a_distance_near_the_largest_float_is_not_lost(device):
    x = torch.tensor([[2e38, 1.0]], device=device)
    assert_close(lk.distance(x, torch.zeros_like(x), 64), x[:, :1])


OPERATORS = {
    "linf": lk.distance,
    "l8": lambda x, w: lk.distance(x, w, 8),
    "low": lambda x, w: lk.distance_interval(x, x + 1, w)[0],
    "high": lambda x, w: lk.distance_interval(x, x + 1, w)[1],
    "topk": lambda x, w: lk.topk_distance(x, w, SORTNET),
    "topk low": lambda x, w: lk.topk_distance_interval(x, x + 1, w, SORTNET)[0],
}


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
class TestAwkwardInputs:
    @pytest.mark.parametrize("nan", [math.nan, -math.nan])
    def test_nan_reaches_exactly_its_row_and_column(self, device, operator, nan):
        x, w = pair((6, 9, 5), device)
        x[2, 0], w[3, 8] = nan, nan
        expected = torch.zeros(6, 5, dtype=torch.bool, device=device)
        expected[2], expected[:, 3] = True, True
        assert torch.equal(operator(x, w).isnan(), expected)

    def test_infinity(self, device, operator):
        x, w = pair((2, 9, 3), device)
        x[1, 4] = -math.inf
        y = operator(x, w)
        assert y[0].isfinite().all()
        assert (y[1] == math.inf).all()

    def test_views(self, device, operator):
        x, w = pair((18, 18, 18), device)
        for a, b in (x.T, w.T), (x[1::2, 3:12], w[2:, ::2]), (x[:1].expand(5, 18), w):
            assert torch.equal(operator(a, b), operator(a.clone().contiguous(), b.contiguous()))

    @pytest.mark.parametrize("shape", [(0, 6, 3), (3, 6, 0)])
    def test_empty(self, device, operator, shape):
        x, w = (tensor.requires_grad_() for tensor in pair(shape, device))
        y = operator(x, w)
        assert y.shape == (shape[0], shape[2])
        assert all(not g.any() for g in torch.autograd.grad(y.sum(), (x, w)))

    @pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
    def test_other_dtypes(self, operator, dtype):
        x, w = (tensor.to(dtype) for tensor in pair((5, 9, 4), "cpu"))
        y = operator(x, w)
        assert y.dtype == dtype
        assert_close(y.float(), operator(x.float(), w.float()), atol=0.03, rtol=0.02)

    def test_rows_do_not_depend_on_their_batch(self, device, operator):
        x, w = pair((9, 40, 33), device)
        assert_close(operator(x, w)[5:6], operator(x[5:6], w), atol=1e-6, rtol=0)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_extreme_scales_neither_overflow_nor_underflow(device, scale):
    x, w = pair((5, 20, 4), device)
    agree(
        lambda x, w: lk.distance(x * scale, w * scale, 64) / scale,
        lambda x, w: norm(x, w, 64),
        x,
        w,
        tolerance=1e-3,
    )


@pytest.mark.parametrize("p", [8, math.inf])
def test_zero_distance_has_zero_gradient(device, p):
    x = torch.ones(2, 3, device=device, requires_grad=True)
    y = lk.distance(x, x.detach(), p)
    assert not y.any()
    assert not torch.autograd.grad(y.sum(), x)[0].any()


def test_half_precision_gradients_survive_a_high_power():
    x, w = (tensor.half() for tensor in pair((4, 9, 3), "cpu"))
    agree(lambda x, w: lk.distance(x, w, 1024), lambda x, w: norm(x, w, 1024), x, w, tolerance=0.05)
