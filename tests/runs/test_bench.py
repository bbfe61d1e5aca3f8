"""The benchmark compares like with like. Nothing here asserts a speed."""

import pytest
import torch

from lipsense import InputError
from lipsense.bench import kernels

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "case", kernels.cases((3, 20, 5), CPU, lambda form: form), ids=lambda case: case.name
)
def test_peers_compute_what_we_compute(case):
    x, w = torch.randn(1, 20, requires_grad=True), torch.randn(5, 20, requires_grad=True)
    ours, eager = case.ours(x, w), case.eager(x, w)
    torch.testing.assert_close(case.compiled(x, w), ours)
    if case.backward:
        pair = (torch.autograd.grad(y.sum(), (x, w)) for y in (ours, case.compiled(x, w)))
        torch.testing.assert_close(*pair, atol=1e-4, rtol=1e-4)
    if isinstance(eager, list):
        torch.testing.assert_close(eager[0], ours)
    else:  # torch.cdist overflows from about p = 64
        torch.testing.assert_close(eager.where(eager.isfinite(), ours), ours)


def test_a_shape_that_the_peers_cannot_hold_is_refused():
    with pytest.raises(InputError, match="fit in memory"):
        kernels.cases((4096, 5120, 5120), CPU)
