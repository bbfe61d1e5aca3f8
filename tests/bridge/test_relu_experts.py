"""The closed forms that these experts train on are auto_LiRPA's own bounds."""

import pytest
import torch
from torch.testing import assert_close

from lipsense.backends import Task
from lipsense.specification import Goal
from rome_bridge.models.relu_experts import RELU_EXPERTS


@pytest.mark.parametrize(("norm", "order"), [("l2", 2), ("linf", float("inf"))])
@pytest.mark.parametrize("name", RELU_EXPERTS)
def test_the_training_bound_is_the_certifiers(name, norm, order, lirpa):
    backend = RELU_EXPERTS[name](Task((1, 3, 4), 4, norm, 0.3, "quick", None, 0, 1))
    x, matrix = torch.randn(6, 1, 3, 4), torch.randn(6, 3, 4)
    goal = Goal(matrix, torch.zeros(6, 3), torch.zeros(6, 4), 3)
    _, logits, lower = backend.margins(x, lambda logits: goal, 0.3)

    ball = lirpa.BoundedTensor(x.flatten(1), lirpa.PerturbationLpNorm(0.3, order))
    bounded = lirpa.BoundedModule(backend.network[1:], x.flatten(1))
    expected, _ = bounded.compute_bounds((ball,), C=matrix, method=backend.certifier)
    assert_close(lower, expected, rtol=1e-4, atol=1e-4)
    assert (lower < goal.margins(logits)).all()
