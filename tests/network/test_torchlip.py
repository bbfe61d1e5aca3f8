"""deel-torchlip's models certify to the radius that their library reports."""

import copy
import math

import pytest
import torch
from deel import torchlip as tl
from torch import nn

import lipsense
from networks import SHAPE, survives_attack


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.sort = tl.SpectralConv2d(2, 2, 3, padding="same"), tl.GroupSort2()
        self.join = tl.LipResidual()

    def forward(self, x):
        return self.join(x, self.sort(self.conv(x)))


def _conv(size=3, **options):
    return tl.SpectralConv2d(2, 4, size, padding=size // 2, **options)


FEATURES = {
    "dense": lambda: [nn.Flatten(), tl.SpectralLinear(72, 12), tl.FullSort()],
    "mnist": lambda: [_conv(), tl.GroupSort2(), tl.ScaledL2NormPool2d(2)],
    "cifar": lambda: [_conv(stride=2), tl.BatchCentering(4), tl.GroupSort(4), tl.LayerCentering(4)],
    "averages": lambda: [
        _conv(),
        tl.MaxMin(),
        tl.ScaledAvgPool2d(2),
        tl.ScaledAdaptiveAvgPool2d((1, 1)),
    ],
    "norms": lambda: [tl.FrobeniusConv2d(2, 4, 3), tl.LPReLU(4), tl.ScaledAdaptativeL2NormPool2d()],
    "invertible": lambda: [
        tl.InvertibleDownSampling(2),
        tl.GroupSort2(),
        tl.InvertibleUpSampling(2),
    ],
    "signal": lambda: [
        nn.Flatten(2),
        tl.SpectralConv1d(2, 2, 3, padding=1, padding_mode="symmetric"),
    ],
    "circular": lambda: [_conv(padding_mode="circular")],
    "symmetric 1": lambda: [_conv(padding_mode="symmetric")],
    "symmetric 2": lambda: [_conv(5, padding_mode="symmetric")],
    "residual": lambda: [Block()],
}


@pytest.mark.filterwarnings("ignore:Sequential model contains")
@pytest.mark.parametrize("constant", [1.0, 3.0])
@pytest.mark.parametrize("name", FEATURES)
def test_our_radius_is_at_least_theirs_before_and_after_export(name, constant):
    features, x = FEATURES[name](), torch.rand(6, *SHAPE)
    for layer in nn.Sequential(*features).modules():
        if isinstance(layer, nn.Conv2d):  # training aligns the taps, which makes their bound tight
            weight = layer.parametrizations.weight.original.data
            weight.copy_(weight[..., :1, :1] + 0.01 * torch.randn_like(weight))
    head = tl.FrobeniusLinear(nn.Sequential(*features)(x)[0].numel(), 3)
    model = tl.Sequential(*features, nn.Flatten(), head, k_coef_lip=constant)
    model(x)
    best = model.eval()(x).topk(2).values.double()
    theirs = (best[:, 0] - best[:, 1]) / (2 * constant)  # each logit has that constant
    exported = tl.vanilla_model(copy.deepcopy(model)), copy.deepcopy(model).vanilla_export()
    for each in model, *exported:
        if torch.allclose(each.eval()(x), model(x), atol=1e-5):  # it drops LPReLU's constant
            assert (lipsense.certify(each, x, "l2").radius >= theirs * 0.999 - 1e-4).all()
    assert torch.allclose(exported[1](x), model(x), atol=1e-5)
    assert survives_attack(model, x)


def test_a_constant_of_theirs_that_is_no_bound_is_not_believed():
    """With a stride and a dilation of 2, nine windows read a pixel where they count four."""
    conv, x = tl.SpectralConv2d(1, 1, 3, stride=2, dilation=2), torch.rand(1, 1, 21, 21)
    conv.parametrizations.weight.original.data.fill_(1)
    conv(x)
    jacobian = torch.autograd.functional.jacobian(conv.eval(), x).view(-1, x.numel())
    true = torch.linalg.matrix_norm(jacobian, 2).item()
    assert 1.3 < true <= lipsense.layer_constants(conv, x, "l2")[0][1]


def test_a_spectral_head_gives_their_margin_over_root_two():
    model, x = (
        tl.Sequential(tl.SpectralLinear(8, 8), tl.GroupSort2(), tl.SpectralLinear(8, 3)),
        torch.rand(9, 8),
    )
    model(x)
    best = model.eval()(x).topk(2).values
    theirs = (best[:, 0] - best[:, 1]) / math.sqrt(2)
    assert (lipsense.certify(model, x, "l2").radius >= theirs * 0.999 - 1e-4).all()


@pytest.mark.parametrize("name", ["HouseHolder", "SpectralConvTranspose2d"])
def test_the_rest_is_refused_by_name(name):
    layer = tl.HouseHolder(2) if name == "HouseHolder" else tl.SpectralConvTranspose2d(2, 2, 1)
    with pytest.raises(lipsense.InputError, match=name):
        lipsense.certify(nn.Sequential(layer, nn.Flatten()).eval(), torch.rand(2, *SHAPE))
