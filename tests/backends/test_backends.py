"""One contract for every backend, on briefly trained models."""

import functools

import pytest
import torch

import lipsense
from lipsense import backends, bounds
from lipsense.rules import reasoner_for
from lipsense.specification import Tightest
from lipsense.threat import Threat
from lipsense.training import trainer

CASES = [
    (name, "linf") for name in backends.BACKENDS if name not in ("cnn-smoothing", "orthogonal")
]
CASES += [("groupsort", "l2"), ("orthogonal", "l2"), ("cnn-ibp", "l2"), ("cnn-smoothing", "l2")]
EPS = {"linf": 0.1, "l2": 0.5}
EPOCHS = {"cnn-cap": 2, "groupsort": 8, "sortnet-head": 8}


@pytest.fixture(scope="module")
def trained(digits):
    @functools.cache
    def train(name, norm):
        torch.manual_seed(0)
        reasoner = reasoner_for(digits.classes, digits.rules)
        task = trainer.task_for(digits, reasoner, norm, EPS[norm], "quick")
        backend = backends.create(name, task)
        return trainer.train(backend, digits, reasoner, epochs=EPOCHS.get(name, 4))

    return train


@pytest.fixture(params=CASES, ids="-".join)
def case(request, trained):
    name, norm = request.param
    if name in ("cnn-ibp", "cnn-crown-ibp", "cnn-cap"):
        request.getfixturevalue("lirpa")
    return trained(name, norm), norm, EPS[norm]


def never_abstain(logits, lower, upper):
    return torch.ones(len(logits), dtype=torch.bool)


@torch.no_grad()
def test_bounds_contain_sampled_and_attacked_outputs(case, digits):
    model, norm, eps = case
    test = digits.test[::25]
    parts, logits = [], model.logits(test.x)
    for name in model.settings["certifier"].split("+"):
        engine = bounds.create(name, model.network, test.x[:1], Threat(norm, model.domain))
        budgets = torch.full((len(test),), eps).double()
        parts.append(engine.bounds(engine.prepare(test.x, logits), budgets))
    lower, upper = Tightest.of(parts).box()
    points = [
        Threat(norm, model.domain).project(test.x + torch.randn_like(test.x), test.x, eps)
        for _ in range(3)
    ]
    points.append(lipsense.pgd(model, test.x, test.y, norm, eps, steps=10, restarts=2)[0])
    for point in points:
        logits = model.logits(point)
        if engine.confidence:  # the model's own vote is a noisy estimate, and saturates
            lower, upper = lower.clamp_max(2), upper.clamp_min(-2)
            logits = model.network[0].vote(point, never_abstain)
        assert ((lower <= logits) & (logits <= upper)).all()


def test_it_learns_and_the_full_attack_breaks_no_certificate(case, digits):
    model, norm, eps = case
    test = digits.test[::10]
    cert = lipsense.certify(model, test.x, norm, eps, search=False)
    assert (cert.prediction == test.y).float().mean() > 0.55
    assert (cert.certified & (cert.prediction == test.y)).float().mean() > 0.15
    proven = test.x[cert.certified][:25]
    assert not lipsense.pgd(model, proven, model(proven).argmax(1), norm, eps, restarts=2)[1].any()


def test_saving_and_loading_change_nothing(case, digits, tmp_path):
    model, norm, eps = case
    x = digits.test.x[::100]
    lipsense.save(model, tmp_path / "model.safetensors")
    loaded = lipsense.load(tmp_path / "model.safetensors")
    before, after = (lipsense.certify(m, x, norm, eps) for m in (model, loaded))
    assert torch.equal(before.radius, after.radius)
    assert torch.equal(model(x), loaded.train()(x))
    assert loaded.settings == model.settings


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "norm"),
    [("linf-dist", "linf"), ("sortnet", "linf"), ("groupsort", "l2"), ("cnn-ibp", "linf")],
)
def test_foolbox_breaks_no_certificate_and_does_not_beat_our_attack(
    request, trained, digits, name, norm
):
    foolbox = pytest.importorskip("foolbox")
    if name == "cnn-ibp":
        request.getfixturevalue("lirpa")
    model, test, eps = trained(name, norm), digits.test[::5], 1.5 * EPS[norm]
    attack = {"linf": foolbox.attacks.LinfPGD, "l2": foolbox.attacks.L2PGD}[norm](
        steps=50, rel_stepsize=0.1
    )
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device="cpu")
    theirs = attack(wrapped, test.x, test.y, epsilons=eps)[2]
    cert = lipsense.certify(
        model, test.x, norm, eps * 1.0001, search=False
    )  # Foolbox rounds outward
    ours = lipsense.pgd(model, test.x, test.y, norm, eps)[1]
    assert (theirs & (cert.prediction == test.y)).any()
    assert not (theirs & cert.certified & (cert.prediction == test.y)).any()
    assert theirs.float().mean() <= ours.float().mean() + 0.01
