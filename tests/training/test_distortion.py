"""Colour changes and erased patches."""

from dataclasses import replace

import pytest
import torch

from lipsense import backends
from lipsense.data import Dataset
from lipsense.data.samples import Split
from lipsense.rules import reasoner_for
from lipsense.training import trainer
from lipsense.training.distortion import distort


def test_no_strength_changes_nothing():
    x = torch.rand(5, 3, 8, 12)
    torch.testing.assert_close(distort(x, 0.0), x)


def test_one_rectangle_is_erased_and_all_other_pixels_share_a_colour_map():
    torch.manual_seed(0)
    x = torch.rand(20, 3, 20, 30, dtype=torch.float64)
    for before, after in zip(x, distort(x, 1.0), strict=True):
        erased = ((after - x.mean()).abs() < 1e-12).all(0)
        rows, columns = erased.any(1), erased.any(0)
        assert torch.equal(erased, rows.outer(columns))
        assert 3 <= rows.sum() <= 6 and 4 <= columns.sum() <= 9
        old, new = (image[:, ~erased].diff().T for image in (before, after))
        mixing = torch.linalg.lstsq(old, new).solution
        torch.testing.assert_close(old @ mixing, new)
        assert 0.7 <= mixing.sum(0).mean() <= 1.3 and not torch.allclose(old, new)


@pytest.mark.parametrize(
    ("channels", "shift", "distorted"), [(3, 1, True), (3, 0, False), (1, 1, False)]
)
def test_only_colour_images_that_may_be_shifted_are_distorted(channels, shift, distorted):
    split = Split(torch.full((8, channels, 8, 8), 0.5), torch.arange(8) % 2)
    data, seen = Dataset("flat", split, split, ["a", "b"], shift=shift), []
    reasoner = reasoner_for(data.classes, None)
    backend = backends.create("orthogonal", trainer.task_for(data, reasoner, "l2", 0.1, "quick"))
    backend.recipe = replace(backend.recipe, distortion=1.0)
    loss = backend.loss
    backend.loss = lambda x, *rest: seen.append(x) or loss(x, *rest)
    trainer.train(backend, data, reasoner, epochs=1)
    assert bool((seen[0] != 0.5).any()) == distorted
