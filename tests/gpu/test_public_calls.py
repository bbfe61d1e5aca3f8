"""Every public call on CUDA, against the same call on the CPU. No data set is needed."""

import copy
import csv
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import lipsense
import rome_bridge
from lipsense import cli, layers, rules
from lipsense.backends import BACKENDS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

SHAPE, CLASSES = (1, 8, 8), ["0", "1", "2"]
LINK = Path(__file__).parents[2] / "experiments/checkpoints/mnist-jamming.safetensors"
LIRPA = "ibp", "crown-ibp", "cap", "crown", "alpha-crown"
TRAITS = {"0": ["Fur"], "1": ["Wings"], "2": ["Fur", "Wings"]}


def on_both(call, *arguments, tolerance=1e-6):
    """`call` gives the same tensors on both devices, and leaves them where its arguments are."""
    results = []
    for device in "cpu", "cuda":
        found = call(*(copy.deepcopy(argument).to(device) for argument in arguments))
        found = [found] if isinstance(found, torch.Tensor) else list(found)
        assert {tensor.device.type for tensor in found} == {device}
        results.append([tensor.detach().cpu() for tensor in found])
    assert_close(*results, rtol=tolerance, atol=tolerance * 1e-3)
    return results[1]


def same_certificates(model, x, *threat, certify=lipsense.certify, **options):
    def call(model, x):
        found = certify(model, x, *threat, **options)
        return found.prediction, found.certified, found.radius

    assert on_both(call, model, x, tolerance=0.02)[2].max() > 0


def images(count=4):
    return torch.rand(count, *SHAPE)


def classifier(network, reasoner=None):
    return lipsense.Classifier(network, reasoner, input_shape=SHAPE, domain=(0, 1), classes=CLASSES)


def relu(outputs=3):
    front = nn.Conv2d(1, 2, 3, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*front, nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, outputs)).eval()


def distances():
    return nn.Sequential(nn.Flatten(), layers.LinfDistance(64, 12), layers.SortNetLayer(12, 3))


def sorting():
    front = layers.OrthogonalConv2d(1, 4, 2), layers.MaxMin(), layers.AOLConv2d(4, 4), nn.Flatten()
    dense = layers.OrthogonalLinear(64, 8), layers.GroupSort(4), layers.RowL1Linear(8, 3)
    return nn.Sequential(*front, *dense)


def regions():
    halves = [[(0, 4), (0, 8)], [(4, 8), (0, 8)]]
    sensors = [nn.Sequential(nn.Flatten(), nn.Linear(32, 3)) for _ in halves]
    return layers.Regions(halves, sensors, summed=True)


def ruled(weight=2.0, **options):
    kb = lipsense.KnowledgeBase.parse(rules.class_attributes(TRAITS, weight=weight))
    return classifier(relu(5), lipsense.Reasoner.for_classes(kb, CLASSES, **options))


class Net(nn.Module):
    """A user's module, with scalar arithmetic and a shortcut."""

    def __init__(self):
        super().__init__()
        self.conv, self.dense = nn.Conv2d(1, 2, 3, padding=1), nn.Linear(32, 3)
        self.inner = nn.Conv2d(2, 2, 1)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv((x - 0.5) / 0.25)), 2)
        return F.log_softmax(2 * self.dense((x + self.inner(x)).flatten(1)) + 1, dim=1)


MODELS = {
    "relu": lambda: classifier(relu()),
    "distances": lambda: classifier(distances()),
    "sorting": lambda: classifier(sorting()),
    "regions": lambda: classifier(regions()),
    "soft rules": ruled,
    "hard rules": lambda: ruled(None),
    "world": lambda: ruled(decision="world"),
}
every_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)


@every_model
@pytest.mark.parametrize("certifier", ["radius", "interval"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_certify(make, certifier, norm):
    same_certificates(make(), images(), norm, 1e-3, certifier=certifier)


@pytest.mark.parametrize("certifier", LIRPA)
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_certify_with_lirpa(certifier, norm, lirpa):
    same_certificates(MODELS["relu"](), images(2), norm, 1e-4, certifier=certifier, search=False)


@pytest.mark.parametrize("name", ["relu", "distances", "regions"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("units", [[[[0.5, 2.0] * 4]], torch.linspace(0, 2, 64).view(SHAPE)])
def test_certify_with_units(name, norm, units):
    same_certificates(MODELS[name](), images(), norm, 1e-3, units=units, search=False)


def test_certify_with_lagrangian_bounds():
    same_certificates(ruled(), images(), "linf", 1e-3, reasoning="lagrangian", branches=2)


@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("weight", [None, 9.0])
def test_certify_against_faulty_sensors(mask, weight):
    text = rules.class_attributes({"A": [], "B": [0, 1, 2], "C": [2, 3, 4]}, weight=weight)
    kb = lipsense.KnowledgeBase.parse(text, [f"Has({n})" for n in range(5)])
    model = lipsense.Classifier(nn.Identity(), lipsense.Reasoner.for_classes(kb, list("ABC")))
    model = model.with_interface(lipsense.Interface(threshold=0.5, floor=0.1, mask=mask))
    same_certificates(model, torch.tensor([[2.0, 2, 2, -2, -2]]), "linf", 1.0, faults=1)


def test_a_smoothed_model():
    """The devices draw other noise, so only the answers and the radii's size can agree."""
    base = nn.Linear(3, 3, bias=False)
    nn.init.eye_(base.weight)
    model, x = lipsense.Classifier(layers.Smoothed(base, 0.5)), 2 * torch.eye(3) - 1

    def call(model, x):
        found = lipsense.certify(model, x, "l2", 0.1, certifier="smoothing")
        attacked = lipsense.pgd(model, x, found.prediction, "l2", 0.1, steps=2, restarts=1)[1]
        return model(x).argmax(1), found.prediction, found.radius, attacked

    assert on_both(call, model, x, tolerance=0.3)[1].tolist() == [0, 1, 2]


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_certify_a_bare_module(norm):
    with pytest.raises(lipsense.InputError, match="cuDNN"):
        lipsense.certify(Net().eval().cuda(), images(2).cuda(), norm, 1e-5)
    with torch.backends.cudnn.flags(enabled=False):
        same_certificates(Net().eval(), images(2), norm, 1e-5, search=False)


def test_convert():
    def call(net, x):
        return lipsense.Classifier(lipsense.convert(net, x))(x)

    on_both(call, Net().eval(), images(), tolerance=1e-4)


def test_layer_constants():
    def call(model, x):
        return x.new_tensor([value for _, value in lipsense.layer_constants(model, x, "l2")])

    on_both(call, MODELS["sorting"](), images(), tolerance=1e-3)


@pytest.mark.parametrize("make", [*MODELS.values(), Net], ids=[*MODELS, "bare"])
@pytest.mark.parametrize(("norm", "order"), [("linf", np.inf), ("l2", 2)])
def test_pgd(make, norm, order):
    """Random starts differ between devices, so what the GPU finds is checked on the CPU."""
    model, x = make().eval(), images()
    y, there = model(x).argmax(1), copy.deepcopy(model).cuda()
    y[0] = (y[0] + 1) % 3
    effort = {"steps": 3, "restarts": 2, "units": [[[0.5]]]}
    found, broken = lipsense.pgd(there, x.cuda(), y.cuda(), norm, 0.8, **effort)
    assert found.is_cuda
    assert broken[0]
    assert torch.equal(model(found.cpu()).argmax(1) != y, broken.cpu())
    assert (found.cpu() - x).flatten(1).norm(order, 1).max() <= 0.4 + 1e-6


@every_model
def test_export(make):
    model, x = make(), images()
    program = lipsense.export(copy.deepcopy(model).cuda())
    device = next(iter(program.state_dict.values())).device
    assert_close(program.module()(x.to(device)).cpu(), model(x), rtol=0, atol=1e-5)


@every_model
def test_save_and_load(make, tmp_path):
    def call(model, x):
        lipsense.save(model, tmp_path / x.device.type)
        return lipsense.load(tmp_path / x.device.type, x.device)(x)

    on_both(call, make(), images(), tolerance=1e-3)


def test_a_string_reader():
    reader = lipsense.StringReader(MODELS["relu"](), rules.symbols(2, CLASSES), 2)
    x = images(6).unflatten(0, (3, 2))
    on_both(lambda reader, x: reader(x), reader, x)
    same_certificates(reader, x, "linf", 1e-3, certify=lipsense.StringReader.certify)


def test_a_knowledge_base():
    kb = ruled().reasoner.kb

    def call(z, weights):
        leaves = z.requires_grad_(), weights.requires_grad_()
        marginals, world = kb.marginals(z, weights=weights), kb.most_probable(z)
        box = z.detach() - 0.5, z.detach() + 0.5
        return (
            marginals,
            *torch.autograd.grad(marginals[:, 0].sum(), leaves),
            *kb.bounds(*box),
            *kb.bounds(*box, "lagrangian"),
            kb.world_margin(world, *box),
            kb.log_likelihood(world, z),
            lipsense.learn_weights(kb, world, z.detach()).weights.to(z.device),
        )

    on_both(call, torch.randn(6, 5), kb.weights, tolerance=1e-4)


@pytest.fixture
def arrays(tmp_path):
    """Three classes of images, each bright in its own rows."""
    y = torch.arange(240) % 3
    x = 0.2 * images(240) + 0.8 * (torch.arange(8) // 3 == y[:, None])[:, None, :, None]
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    return tmp_path / "data.npz", x, y


@pytest.mark.parametrize("backend", BACKENDS)
def test_train(backend, arrays, request):
    if backend.removeprefix("cnn-") in LIRPA:
        request.getfixturevalue("lirpa")
    path, x, y = arrays
    norm = "l2" if backend in ("groupsort", "cnn-smoothing") else "linf"
    model = lipsense.train(path, backend=backend, norm=norm, eps=0.02, epochs=25, device="cuda")
    found = lipsense.certify(model, x[:9].cuda(), norm, 0.01, search=False)
    assert (found.prediction.cpu() == y[:9]).sum() >= 8
    assert_close(model.cpu()(x[:9]).argmax(1), found.prediction.cpu())


@pytest.mark.parametrize("options", [{"learn_weights": True}, {"regions": (2, 1), "shift": 1}])
def test_train_through_rules(options, arrays, tmp_path):
    (path, x, y), text = arrays, tmp_path / "rules.mln"
    text.write_text(rules.class_attributes(TRAITS, weight=2.0))
    model = lipsense.train(
        path, backend="groupsort", rules=text, epochs=10, device="cuda", **options
    )
    assert (model(x.cuda()).argmax(1).cpu() == y).float().mean() > 0.8


def test_divergence_stops_training(arrays, monkeypatch):
    monkeypatch.setattr(F, "softplus", lambda x: x * torch.nan)
    with pytest.raises(RuntimeError, match="diverged"):
        lipsense.train(arrays[0], backend="groupsort", norm="l2", epochs=3, device="cuda")


def test_the_commands_train_and_certify(arrays, tmp_path):
    def row(*arguments, device):
        out = tmp_path / f"{arguments[0]}-{device}"
        cli.main([*map(str, arguments), "--limit", "6", "--device", device, "--out", str(out)])
        first = json.loads((out / "results.json").read_text())["rows"][0]
        return [first[name] for name in ("clean", "certified")]

    trained = row("train", arrays[0], "--backend", "groupsort", "--epochs", 10, device="cuda")
    (model,) = (tmp_path / "train-cuda").rglob("*.safetensors")
    for device in "cpu", "cuda":
        assert row("certify", model, arrays[0], device=device) == trained


def test_the_command_predict(tmp_path, capsys):
    lipsense.save(ruled(), model := tmp_path / "model.safetensors")
    np.save(inputs := tmp_path / "inputs.npy", images().numpy())
    tables = []
    for device in "cpu", "cuda":
        cli.main(["predict", str(model), str(inputs), "--eps", "1e-3", "--csv", "--device", device])
        tables.append(list(csv.DictReader(capsys.readouterr().out.splitlines())))
    assert len(tables[0]) == 4
    for ours, theirs in zip(*tables, strict=True):
        assert float(ours.pop("radius")) == pytest.approx(float(theirs.pop("radius")), rel=0.02)
        assert ours == theirs


@pytest.mark.parametrize(
    ("certifier", "threat", "noise"),
    [("radius", "energy", "received"), ("radius", "peak", "ball"), ("ibp", "energy", "received")],
)
@pytest.mark.parametrize("fading", [{}, {"subcarriers": 8, "estimate_mse": 1e-4}])
def test_the_bridge(certifier, threat, noise, fading, tmp_path, request):
    if certifier in LIRPA:
        request.getfixturevalue("lirpa")
    link = rome_bridge.load(LINK, "cuda")
    sent = link.encode(torch.rand(3, *link.input_shape).cuda())
    reception = rome_bridge.Channel("rician:9", **fading)(sent)
    rome_bridge.save(link, tmp_path / "link")
    given = {
        field.name: value
        for field in dataclasses.fields(reception)
        if (value := getattr(reception, field.name)) is not None
    }

    def call(link, *fields):
        options = {"certifier": certifier, "threat": threat, "noise": noise}
        reception = rome_bridge.Reception(**dict(zip(given, fields, strict=True)))
        found = rome_bridge.certify(link.receiver, reception, -20, **options)
        return found.prediction, found.certified, found.radius

    on_both(call, rome_bridge.load(tmp_path / "link"), *given.values(), tolerance=0.02)
