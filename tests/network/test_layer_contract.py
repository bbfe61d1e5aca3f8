"""What every layer type and every rewrite must do. A new one needs one line in `TABLE`."""

import contextlib
import copy
import itertools
from dataclasses import replace

import pytest
import torch
from deel import torchlip as tl
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torchvision import transforms
from torchvision.transforms import v2

import lipsense
from lipsense import Classifier, InputError, bounds, layers
from lipsense.bounds.drift import Drift
from lipsense.network import freeze, propagate, run
from lipsense.network.families import Activation
from lipsense.network.frozen import gains_along, run_exported, run_surrogate
from lipsense.network.precision import Precision
from lipsense.network.registry import REWRITES, TYPES, full_name
from lipsense.threat import Threat

VECTOR, SIGNAL, IMAGE = (12,), (4, 7), (4, 4, 6)


def chain(*parts):
    return nn.Sequential(*parts)


def conv(*sizes, **options):
    return nn.Conv2d(4, 4, *sizes, **options)


TABLE = [  # the shape of a sample, and a layer that takes it
    (VECTOR, lambda: nn.Linear(12, 5)),
    (SIGNAL, lambda: nn.Linear(7, 3, bias=False)),
    (IMAGE, lambda: conv(3, 2, 1)),
    (IMAGE, lambda: conv(3, padding=2, dilation=2, groups=2, padding_mode="reflect")),
    (IMAGE, lambda: conv(3, padding=1, padding_mode="replicate")),
    (IMAGE, lambda: conv((2, 3), padding="same", padding_mode="circular")),
    (IMAGE, lambda: chain(layers.Pad((2, 2, 2, 1), "symmetric"), conv(3, padding=1))),
    (IMAGE, lambda: chain(nn.ReflectionPad2d(3), conv(2, 2, 1, padding_mode="replicate"))),
    (VECTOR, lambda: layers.LinfDistance(12, 5)),
    (VECTOR, lambda: layers.SortNetLayer(12, 5)),
    (IMAGE, lambda: layers.Affine(torch.randn(4), torch.randn(4))),
    (VECTOR, lambda: nn.ReLU(inplace=True)),
    (VECTOR, lambda: nn.LeakyReLU(-1.5)),
    (SIGNAL, lambda: nn.PReLU(4)),
    (VECTOR, lambda: nn.Hardtanh(0.1, 0.7)),
    (VECTOR, lambda: layers.Abs()),
    (SIGNAL, lambda: layers.ConcatReLU()),
    (VECTOR, lambda: nn.Tanh()),
    (VECTOR, lambda: nn.Sigmoid()),
    (VECTOR, lambda: nn.GELU()),
    (VECTOR, lambda: nn.GELU("tanh")),
    (VECTOR, lambda: nn.SiLU(inplace=True)),
    (VECTOR, lambda: nn.ELU(inplace=True)),
    (VECTOR, lambda: nn.ELU(-1.7)),
    (VECTOR, lambda: nn.Softplus()),
    (VECTOR, lambda: nn.Softplus(0.3, 80)),
    (IMAGE, lambda: layers.GroupSort(4)),
    (VECTOR, lambda: layers.Sort(3)),
    (IMAGE, lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
    (IMAGE, lambda: nn.MaxPool2d(2, 1, dilation=2)),
    (IMAGE, lambda: nn.AdaptiveMaxPool2d((3, 11))),
    (IMAGE, lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)),
    (IMAGE, lambda: nn.AvgPool2d(2, 1, divisor_override=1)),
    (IMAGE, lambda: nn.AdaptiveAvgPool2d((3, 4))),
    (IMAGE, lambda: layers.Summaries(2)),
    (IMAGE, lambda: layers.ScaledGlobalAvgPool2d()),
    (IMAGE, lambda: layers.Centering2d()),
    (IMAGE, lambda: nn.LPPool2d(2, 3, 2, ceil_mode=True)),
    (IMAGE, lambda: nn.Flatten(2)),
    (VECTOR, lambda: nn.Unflatten(1, (3, -1))),
    (IMAGE, lambda: nn.PixelUnshuffle(2)),
    (IMAGE, lambda: nn.PixelShuffle(2)),
    (IMAGE, lambda: layers.Permute((0, 3, 1, 2))),
    ((9, 3, 4), lambda: layers.RollChannels()),
    (SIGNAL, lambda: layers.RollChannels()),
    (IMAGE, lambda: layers.Slice(3, 1, None, 2)),
    (IMAGE, lambda: layers.Pad((1, -2, 0, 1, 1, 0), value=-0.3)),
    (IMAGE, lambda: nn.Upsample(scale_factor=(2, 3))),
    (SIGNAL, lambda: nn.Upsample(21, mode="nearest-exact")),
    (IMAGE, lambda: layers.Residual(chain(conv(3, 1, 1), nn.ReLU()))),
    (IMAGE, lambda: layers.Concat([chain(), chain(conv(1), nn.Tanh()), chain()], 2)),
    (VECTOR, lambda: layers.Regions([[(0, 5)], [(3, 12)]], [nn.Linear(5, 2), nn.Linear(9, 1)])),
    (VECTOR, lambda: layers.Smoothed(nn.Linear(12, 2), 0.5, votes=20, samples=50)),
    (VECTOR, lambda: layers.MajorityVote(nn.Linear(12, 3), 0.5, votes=20, samples=50)),
    # Layers that are rewritten as the ones above.
    (IMAGE, lambda: layers.AOLConv2d(4, 4)),
    (IMAGE, lambda: layers.OrthogonalConv2d(4, 6, 2)),
    (VECTOR, lambda: layers.OrthogonalLinear(12, 5)),
    (VECTOR, lambda: chain(layers.StiefelLinear(12, 5), layers.HalfAbs(5))),
    ((4, 6), lambda: chain(layers.StiefelConv1d(4, 14, 3), layers.HalfAbs(14))),
    (IMAGE, lambda: chain(layers.StiefelConv2d(4, 6, 2), layers.StiefelConv2d(6, 3))),
    (VECTOR, lambda: layers.RowL1Linear(12, 5)),
    (IMAGE, lambda: layers.RowL1Conv2d(4, 6, 3, 2, 1)),
    (IMAGE, lambda: layers.BatchCentering(4)),
    (VECTOR, lambda: layers.MaxMin()),
    (VECTOR, lambda: nn.ReLU6()),
    (SIGNAL, lambda: nn.BatchNorm1d(4)),
    (IMAGE, lambda: nn.BatchNorm2d(4)),
    (IMAGE, lambda: transforms.Normalize([0.1, 0.2, 0.3, 100.1], [0.3, 0.2, 0.1, 7.0])),
    (IMAGE, lambda: v2.Normalize([0.1307], [0.3081])),
    (SIGNAL, lambda: chain(nn.Identity(), nn.Dropout(), nn.Dropout1d(), nn.AlphaDropout())),
    (IMAGE, lambda: nn.Dropout2d()),
    (SIGNAL, lambda: nn.Conv1d(4, 6, 3, 2, 1, groups=2)),
    (SIGNAL, lambda: nn.Conv1d(4, 2, 2, padding="same", dilation=3, padding_mode="reflect")),
    (SIGNAL, lambda: nn.MaxPool1d(3, 2, 1, ceil_mode=True)),
    (SIGNAL, lambda: nn.AvgPool1d(3, 2, 1, count_include_pad=False)),
    (SIGNAL, lambda: chain(nn.AdaptiveAvgPool1d(5), nn.AdaptiveMaxPool1d(2))),
    (SIGNAL, lambda: chain(nn.ConstantPad1d((2, -1), 0.1), nn.ZeroPad1d(1))),
    (IMAGE, lambda: chain(nn.ConstantPad2d(1, 1e3), nn.ZeroPad2d((0, -1, 1, 0)))),
    (SIGNAL, lambda: nn.ReflectionPad1d((6, 2))),
    (SIGNAL, lambda: nn.ReplicationPad1d((9, 0))),
    (SIGNAL, lambda: nn.CircularPad1d((7, 2))),
    (IMAGE, lambda: nn.ReflectionPad2d((1, 2, 3, 0))),
    (IMAGE, lambda: nn.ReplicationPad2d((1, 2, 3, 0))),
    (IMAGE, lambda: nn.CircularPad2d((1, 2, 3, 0))),
    (IMAGE, lambda: nn.UpsamplingNearest2d(scale_factor=2)),
    (VECTOR, lambda: chain(tl.SpectralLinear(12, 5, k_coef_lip=2), tl.FrobeniusLinear(5, 3))),
    (SIGNAL, lambda: tl.SpectralConv1d(4, 2, 3, padding=2, padding_mode="symmetric")),
    (IMAGE, lambda: chain(tl.SpectralConv2d(4, 4, 3), tl.FrobeniusConv2d(4, 2, 2))),
    (SIGNAL, lambda: tl.PadConv1d(4, 2, 3, padding=1)),
    (IMAGE, lambda: tl.PadConv2d(4, 2, 3, padding=2, padding_mode="symmetric")),
    (IMAGE, lambda: tl.GroupSort2(0.7)),
    (IMAGE, lambda: tl.GroupSort(8, 1.1)),
    (VECTOR, lambda: tl.FullSort()),
    (SIGNAL, lambda: tl.MaxMin(k_coef_lip=1.1)),
    (SIGNAL, lambda: tl.LPReLU(4, k_coef_lip=0.5)),
    (IMAGE, lambda: tl.ScaledAvgPool2d((2, 3), k_coef_lip=1.1)),
    (IMAGE, lambda: tl.ScaledAdaptiveAvgPool2d((1, 1), 1.1)),
    (IMAGE, lambda: tl.ScaledL2NormPool2d(2, k_coef_lip=1.1)),
    (IMAGE, lambda: tl.ScaledAdaptativeL2NormPool2d()),
    (IMAGE, lambda: chain(tl.InvertibleDownSampling(2, 3.0), tl.InvertibleUpSampling(4))),
    (IMAGE, lambda: chain(tl.BatchCentering(4), tl.BatchLipNorm(4))),
    (IMAGE, lambda: tl.BatchLipNorm(4).vanilla_export()),
    (IMAGE, lambda: tl.LayerCentering(4)),
]
NO_BOUNDS = layers.Regions, layers.Smoothed  # each has a certifier of its own, tested elsewhere
NO_LINEAR_BOUNDS = {
    *(layers.Centering2d, layers.L2Pool2d, layers.LinfDistance, layers.Sort, layers.SortNetLayer),
    *(layers.Summaries, nn.AdaptiveMaxPool2d),
}


def made(make, shape):
    """A layer in train mode, with uneven weights and statistics."""
    layer = make()
    for parameter in layer.parameters():
        parameter.data += torch.randn_like(parameter)
    with torch.no_grad():
        for _ in range(2):
            layer(3 * torch.randn(4, *shape) + 2)
    return layer


def check_function(layer, shape):
    network, x = freeze(layer), 3 * torch.randn(5, *shape)
    expected = layer.eval()(x.clone()).double()
    for way in run, run_exported:
        assert_close(way(network, x).double(), expected, atol=1e-4, rtol=1e-4)
        assert way(network, x[:0]).shape == (0, *expected.shape[1:])
    stand_in = run_surrogate(network, x.requires_grad_(), 16.0)
    assert torch.autograd.grad(stand_in.sum(), x)[0].isfinite().all()


def check_gains(layer, shape):
    network, points = freeze(layer), 2 * torch.randn(6, *shape, dtype=torch.float64)
    points[0].flatten()[len(points[0].flatten()) // 2] = 50  # the maximum of all its windows
    linf, change = 1.0, (torch.ones(()).double(),) * 2
    for gain in gains_along(network, points):
        linf, change = linf * gain.linf, gain.stretch(*change)
    for x in points:
        outputs = run(network, x[None]).numel()
        copies = x.expand(outputs, *shape).clone().requires_grad_()
        jacobian = torch.autograd.grad(run(network, copies).flatten(1).trace(), copies)[0].flatten(
            1
        )
        assert jacobian.abs().sum(1).max() <= linf * (1 + 1e-7)  # distances are float32
        assert jacobian.norm(dim=1).max() <= change[0]
        assert torch.linalg.matrix_norm(jacobian, 2) <= change[1]


def check_intervals(layer, shape):
    network = freeze(layer)
    for width in 0, 1e-6, 0.3, 5:
        lower = 2 * torch.randn(1, *shape) - width / 2
        upper = lower + width * torch.rand_like(lower)
        low, high = (end.flatten(1) for end in propagate(network, lower, upper))
        aims = torch.cat([torch.eye(low.numel()), -torch.eye(low.numel())])
        x = lower.lerp(upper, torch.rand(len(aims), *shape))
        for step in 1, 0.3, 0.1, 0:  # each row pushes one output up or down
            x = x.detach().clamp(lower, upper).requires_grad_()
            y = run(network, x).flatten(1)
            assert ((low <= y) & (y <= high)).all()
            x = x + step * width * torch.autograd.grad((y * aims).sum(), x)[0].sign()


@torch.no_grad()
def check_rounding(layer, shape, dtype="float32"):
    """Torch's own kernels stay within the allowances of `interval` and of `radius`."""
    layer = copy.deepcopy(layer).eval().to(getattr(torch, dtype))
    network = freeze(layer)
    scales = torch.tensor([1e-30, 1e-22, 3, 7, 21, 1e20, *torch.logspace(-6, 12, 19)])
    values = torch.randn(len(scales), 8, *shape)
    values[:, 4:] = 1 + values[:, 4:] * 1e-3  # where differences cancel
    x = (values.movedim(0, -1) * scales).movedim(-1, 0).flatten(0, 1)
    x = x.to(getattr(torch, dtype))
    x = x[x.flatten(1).isfinite().all(1)]
    precision, found, x = Precision(dtype), layer(x.clone()).double(), x.double()
    low, high = propagate(network, x, x, precision)
    assert ((low <= found) & (found <= high) | low.isnan()).all()
    drift = Drift(network, x[:1], precision, 0, 1.0, 1.0, 1.0)
    allowed = drift.error(drift.prepare(x), torch.zeros(len(x)).double())
    errors = (found - run(network, x)).abs().flatten(1).amax(1)
    assert ((errors <= allowed) | allowed.isinf()).all()
    moderate = x.flatten(1).abs().amax(1) < (0.1 if dtype == "float16" else 1e13)
    assert low[moderate].isfinite().all()
    assert allowed[moderate].isfinite().all()


def check_activation(layer, shape):
    """Its constants, against the derivatives on a dense grid."""
    if not isinstance(kind := TYPES.get(type(layer)), Activation):
        return
    layer = kind.freeze(layer)
    grid = (torch.arange(-30_000, 30_000).double() + 0.5) / 2000
    x = grid[:, None].repeat(1, getattr(layer, "num_parameters", 1)).requires_grad_()
    y = kind.run(layer, x)
    slope = torch.autograd.grad(y.sum(), x, create_graph=True)[0]
    assert slope.abs().max() <= kind.slope(layer)
    assert (y.abs() <= (kind.slope(layer) * x.abs() + kind.offset(layer))).all()
    if type(kind).curvature is not Activation.curvature:
        assert torch.autograd.grad(slope.sum(), x)[0].abs().max() <= kind.curvature(layer)
    turns = ((slope[1:] * slope[:-1] < 0) & (slope[1:].abs() > 1e-9)).any(1)
    for left, right in zip(grid[:-1][turns], grid[1:][turns], strict=True):
        inside = [p for p in kind.turning_points(layer) if left < p < right]
        assert inside
        near = (inside[0] + torch.tensor([[-1e-14], [1e-14]]).double()).repeat(1, x.shape[1])
        sides = torch.autograd.grad(kind.run(layer, near.requires_grad_()).sum(), near)[0]
        assert (sides.prod(0) < 0).any()


def check_files(layer, shape, path):
    model = Classifier(
        layer if isinstance(layer, NO_BOUNDS) else chain(layer, nn.Flatten()), input_shape=shape
    )
    lipsense.save(model, path)
    x = torch.randn(7, *shape)
    assert_close(lipsense.load(path)(x), model(x), atol=0, rtol=0, equal_nan=True)
    if isinstance(layer, layers.Smoothed):
        with pytest.raises(InputError, match="cannot be exported"):
            lipsense.export(model)
        return
    plain = lipsense.export(model).module()
    for each in x[:1], x.double():
        assert_close(plain(each), model(each), atol=1e-12, rtol=1e-12)


def _name(entry):
    with torch.random.fork_rng():
        layer = entry[1]()
    return "+".join(
        type(part).__name__ for part in (layer if type(layer) is nn.Sequential else [layer])
    )


@pytest.mark.parametrize("entry", TABLE, ids=_name)
def test_the_contract(entry, tmp_path):
    shape, make = entry
    layer = made(make, shape)
    check_files(layer, shape, tmp_path / "model")
    if not isinstance(layer, NO_BOUNDS):
        for check in check_function, check_gains, check_intervals, check_rounding, check_activation:
            check(layer, shape)
        for dtype in "float64", "float16", "bfloat16":
            with contextlib.suppress(InputError, NotImplementedError):  # refused, by us or torch
                check_rounding(layer, shape, dtype)


@pytest.mark.parametrize("entry", TABLE, ids=_name)
@torch.no_grad()
def test_the_contract_with_auto_lirpa(lirpa, entry):
    """CROWN holds what the float32 module computes, or the layer is refused by name."""
    shape, make = entry
    layer = made(make, shape).eval()
    if isinstance(layer, NO_BOUNDS):
        return
    # The first layer keeps a scaling from being applied to the threat.
    network = chain(nn.LeakyReLU(1.0), *freeze(layer), nn.Flatten())
    x = torch.randn(3, *shape) * torch.tensor([1, 3, 1e4]).view(3, *[1] * len(shape))
    arguments = network, x[:1], Threat("linf"), Precision("float32")
    if lacking := [m for m in network.modules() if type(m) in NO_LINEAR_BOUNDS]:
        with pytest.raises(InputError, match=type(lacking[0]).__name__):
            bounds.create("crown", *arguments)
        return
    eps = torch.tensor([1, 0, 0]).double()
    low, high = bounds.create("crown", *arguments).bounds(x, eps).box()
    moves = torch.randn(20, *x.shape).sign() * torch.rand(20, *x.shape).sqrt() * 0.999
    for move in moves * eps.float().view(3, *[1] * len(shape)):
        found = layer(x + move).flatten(1)
        assert ((low <= found) & (found <= high)).all()
    assert (high - low)[1].max() < 1e-3 * (1 + found[1].abs().max())


def test_every_type_and_rewrite_has_an_entry():
    given = [make() for _, make in TABLE]
    parts = itertools.chain(*(each.modules() for layer in given for each in (layer, freeze(layer))))
    names = {full_name(parametrize.type_before_parametrizations(part)) for part in parts}
    assert {*map(full_name, TYPES), *REWRITES} - names == set()


@pytest.mark.parametrize(
    ("check", "make", "rule", "spoil"),
    [
        (check_gains, lambda: conv(3), "gain", lambda gain: replace(gain, l2=gain.l2 / 2)),
        (check_gains, lambda: nn.ReplicationPad2d(1), "gain", lambda gain: replace(gain, l2=1.99)),
        (check_intervals, nn.GELU, "turning_points", lambda points: ()),
        (check_activation, nn.GELU, "turning_points", lambda points: (points[0] + 1e-12,)),
        (check_activation, nn.GELU, "slope", lambda slope: slope - 1e-4),
        (check_activation, nn.Tanh, "curvature", lambda curvature: curvature - 1e-3),
        (check_rounding, lambda: conv(3), "roundings", lambda roundings: 0.1),
        (check_rounding, layers.Centering2d, "terms", lambda terms: terms / 1000),
        (check_function, layers.Abs, "export", torch.neg),
    ],
)
def test_the_contract_catches_a_broken_rule(monkeypatch, check, make, rule, spoil):
    layer = made(make, IMAGE)
    check(copy.deepcopy(layer), IMAGE)
    kind = TYPES[type(freeze(layer)[0])]
    true_rule = getattr(kind, rule)
    monkeypatch.setattr(kind, rule, lambda *arguments: spoil(true_rule(*arguments)))
    with pytest.raises(AssertionError):
        check(layer, IMAGE)


def test_a_float64_softplus_is_allowed_its_jump():
    layer, x = nn.Softplus(), torch.tensor([[20.0, 20 + 1e-12]], dtype=torch.float64)
    low, high = propagate(freeze(layer), x, x, Precision("float64"))
    assert layer(x).argmax() == 0
    assert ((low <= layer(x)) & (layer(x) <= high)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_every_upsampling_factor_that_we_take_repeats_pixels_evenly(dtype):
    x = torch.arange(250).to(dtype).view(1, 1, 1, -1)
    for factor, mode in itertools.product(range(1, 33), ["nearest", "nearest-exact"]):
        for size in {"scale_factor": (1, factor)}, {"size": (1, 250 * factor)}:
            assert torch.equal(nn.Upsample(**size, mode=mode)(x), x.repeat_interleave(factor, 3))
