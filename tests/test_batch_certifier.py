"""A certifier that users keep between batches."""

import pytest
import torch
from torch import nn

from lipsense import BatchCertifier, Classifier, InputError, certify
from networks import SHAPE, make


@pytest.mark.parametrize("wrap", [Classifier, lambda net: net.eval()], ids=["wrapped", "bare"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_it_gives_what_certify_gives_on_every_call(norm, wrap):
    model, x = wrap(make("relu")), torch.rand(9, *SHAPE)
    certifier = BatchCertifier(model, x[:1], norm)
    for part, search in (x[:4], True), (x[4:], False), (x, True):
        found, expected = (
            certifier(part, 0.01, search=search),
            certify(model, part, norm, 0.01, search=search),
        )
        assert expected.certified.any()
        assert torch.equal(found.radius, expected.radius)


def test_it_refuses_a_changed_model_and_other_inputs():
    net, x = nn.Sequential(nn.Linear(3, 2)), torch.rand(2, 3)
    certifier = BatchCertifier(net, x)
    with pytest.raises(InputError, match="float64"):
        certifier(x.double())
    net.load_state_dict(nn.Sequential(nn.Linear(3, 2)).state_dict())
    with pytest.raises(InputError, match="has changed"):
        certifier(x)
    certifier = BatchCertifier(net, x)
    net.append(nn.ReLU())
    with pytest.raises(InputError, match="has changed"):
        certifier(x)
