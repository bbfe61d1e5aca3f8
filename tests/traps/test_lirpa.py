"""auto_LiRPA's certifiers: rounding, the strength of alpha-CROWN, and memory."""

import itertools
import subprocess
import sys

import pytest
import torch
from torch import nn

from lipsense import Classifier, InputError, certify, layers

pytestmark = pytest.mark.usefixtures("lirpa")
LIRPA = ["ibp", "crown-ibp", "cap", "crown", "alpha-crown"]


def linear(weight, bias):
    weight = torch.tensor(weight).double()  # 0.1 keeps its float32 value
    layer = nn.Linear(weight.shape[1], len(weight))
    layer.weight.data, layer.bias.data = weight, torch.as_tensor(bias, dtype=torch.float64)
    return layer


@pytest.mark.parametrize("certifier", ["interval+crown", *LIRPA])
def test_a_difference_of_timestamps_is_not_certified_past_its_flip(certifier):
    network = nn.Sequential(linear([[0.1, -0.1]], [0]), nn.ReLU(), linear([[0], [1]], [1, 0]))
    x = torch.tensor([[1700936747, 1700936717], [1700936737, 1700936727]], dtype=torch.float64)
    assert Classifier(network)(x).argmax(1).tolist() == [1, 0]
    assert not certify(Classifier(network), x[:1], eps=10, certifier=certifier).certified.any()
    assert certify(Classifier(network), x[:1], eps=9.99, certifier=certifier).certified.all()


def plain_crown(network, x, eps, rows, slopes=None):
    """Lower bounds on rows[b] . z for Linear, ReLU, ..., Linear. `slopes` has one set a pass."""
    linears, boxes = list(network[::2]), []
    for depth, last in enumerate(linears):
        eye = torch.eye(last.out_features).double()
        a = rows if last is linears[-1] else torch.cat([eye, -eye]).expand(len(x), -1, -1)
        offset = 0
        for index in range(depth, -1, -1):
            a, offset = a @ linears[index].weight, offset + a @ linears[index].bias
            if index:
                low, high = boxes[index - 1]
                over = high.relu() / (high.relu() + (-low).relu() + 1e-300)
                under = (over > 0.5).double()
                if slopes is not None:
                    start = under.expand_as(a).clone().requires_grad_()
                    under = slopes.setdefault((depth, index), start)
                under = under.where((low < 0) & (high > 0), over)
                offset = offset + (a.clamp_max(0) * over * (-low).relu()).sum(2)
                a = a * under.where(a >= 0, over)
        least = (a * x[:, None]).sum(2) - eps * a.abs().sum(2) + offset
        half = last.out_features
        boxes.append((least[:, None, :half], -least[:, None, half:]))
    return least


def plain_alpha_crown(network, x, eps, rows):
    slopes = {}
    best = plain_crown(network, x, eps, rows, slopes).detach()
    optimiser = torch.optim.Adam(slopes.values(), 0.1, maximize=True)
    for _ in range(60):
        least = plain_crown(network, x, eps, rows, slopes)
        best = best.maximum(least.detach())
        optimiser.zero_grad()
        least.sum().backward()
        optimiser.step()
        for slope in slopes.values():
            slope.data.clamp_(0, 1)
    return best


@pytest.mark.parametrize(
    ("certifier", "reference"), [("crown", plain_crown), ("alpha-crown", plain_alpha_crown)]
)
def test_crown_is_within_a_sample_of_a_plain_reference(certifier, reference):
    network = nn.Sequential()
    for inputs, outputs in itertools.pairwise([8, 20, 20, 20, 20, 20, 2]):
        network.extend([nn.Linear(inputs, outputs), nn.ReLU()])
        nn.init.kaiming_normal_(network[-2].weight)
    network, x = network[:-1].double().requires_grad_(False), torch.randn(30, 8).double()
    signs = 1 - 2 * network(x).argmax(1).double()
    rows = torch.stack([signs, -signs], 1)[:, None]
    expected = (reference(network, x, 0.12, rows) > 0).sum()
    found = certify(Classifier(network), x, eps=0.12, certifier=certifier, search=False)
    assert expected > 3
    assert abs(found.certified.sum() - expected) <= 1


POOLED = """
import torch, lipsense
from lipsense.cli.bench.timing import status_megabytes
from torch import nn
torch.manual_seed(0)
torch.set_num_threads(1)
network = nn.Sequential(
    nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
    nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
    nn.Flatten(), nn.Linear(4096, 128), nn.ReLU(), nn.Linear(128, 10),
)
x = torch.rand(2, 3, 32, 32)
lipsense.certify(lipsense.Classifier(network), x, eps=8 / 255, certifier="crown", search=False)
# ru_maxrss would start at the peak of the process that runs the tests.
print(round(1024 * status_megabytes("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_crown_bounds_a_pooled_network_within_2_gb():
    done = subprocess.run([sys.executable, "-c", POOLED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-500:]
    assert int(done.stdout) < 2 << 20  # kibibytes


def test_crown_refuses_a_network_that_would_take_hours():
    blocks = [layers.Residual(nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1), nn.ReLU())) for _ in "abc"]
    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    network = nn.Sequential(nn.Conv2d(3, 32, 3, 1, 1), *blocks, *pool, nn.Linear(32, 2))
    with pytest.raises(InputError, match="products a sample"):
        certify(Classifier(network), torch.rand(1, 3, 96, 96), eps=0.01, certifier="crown")


@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1e6, 1e12])
def test_crown_finds_a_radius_of_any_magnitude(scale):
    sizes = [(4, 8), (8, 2)]
    first, last = (nn.Linear(*pair, bias=False) for pair in sizes)
    net, x = nn.Sequential(first, nn.ReLU(), last).double(), torch.randn(4, 4).double()
    plain = certify(net, x, certifier="crown").radius
    first.weight.data /= scale
    scaled = certify(net, x * scale, certifier="crown").radius
    assert (scaled / scale).tolist() == pytest.approx(plain.tolist(), rel=0.02)
