import pytest
import torch

from lipsense.bounds.search import largest_radius


@pytest.mark.parametrize("budget", [0.3, 1.58, 0.002, 250.0])
def test_a_radius_just_past_a_round_budget_reaches_it_and_one_just_short_does_not(budget):
    truth = budget * (1 + torch.linspace(-3e-5, 3e-5, 40, dtype=torch.float64))

    def margins(rows, eps):
        """Flat and then a cliff, which gives a secant nothing to follow."""
        return torch.where(eps < truth[rows], 1.0, -1.0).double()[:, None]

    zero = torch.zeros_like(truth)
    radius = largest_radius(margins, zero, margins(torch.arange(40), zero), 60)
    assert (radius < truth).all()
    assert torch.equal(radius >= budget, truth > budget)
