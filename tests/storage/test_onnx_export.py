"""Exported files, run in onnxruntime and loaded back."""

import json
import sys

import pytest
import torch
from torch import nn

import lipsense
import networks
from commands import refused
from lipsense import cli, layers
from lipsense.network import freeze
from lipsense.reasoning.interface import Interface
from lipsense.storage.onnx import decompositions
from network.test_layer_contract import NO_BOUNDS, TABLE, made

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")
RULES = (
    "kind = {Cat, Dog, Fox}\nClass(kind!)\nBarks\n2.5 Barks <=> Class(Dog)\nClass(Cat) => !Barks."
)


def exported(model, folder):
    lipsense.save(model, folder / "model")
    cli.main(["export", str(folder / "model"), str(path := folder / "model.onnx")])
    return path


def check_scores(model, folder, dtype=torch.float32):
    onnx.checker.check_model(path := exported(model, folder), full_check=True)
    session = runtime.InferenceSession(path)
    for count in 0, 1, 5:
        x = torch.randn(count, *model.input_shape, dtype=dtype)
        (scores,) = session.run(None, {"input": x.numpy()})
        torch.testing.assert_close(torch.tensor(scores), model(x), rtol=1e-13, atol=1e-13)
    return path


def make(name):
    return lipsense.Classifier(networks.make(name), input_shape=networks.SHAPE)


@pytest.mark.parametrize("shape", sorted({shape for shape, _ in TABLE}))
def test_every_layer_gives_the_certified_scores_in_onnxruntime(shape, tmp_path):
    """The contract test's layers, side by side. Rewrites count if they bring a new type."""
    branches, seen = [], set()
    for layer in (made(make, shape) for takes, make in TABLE if takes == shape):
        kinds = set(map(type, network := freeze(layer)))
        has_bounds = not any(issubclass(kind, NO_BOUNDS) for kind in kinds)
        if (type(layer) in kinds or kinds - seen) and has_bounds:
            branches.append(network.append(nn.Flatten()))
        seen |= kinds
    check_scores(lipsense.Classifier(layers.Concat(branches), input_shape=shape), tmp_path)


def test_a_chain_of_distance_layers_rounds_as_ours_does(tmp_path):
    check_scores(make("distance"), tmp_path)


def test_regions_are_exported(tmp_path):
    parts = [nn.Sequential(layers.Affine(0.1), nn.Linear(5, 3)) for _ in range(2)]
    network = layers.Regions([[(0, 5)], [(2, 7)]], parts, summed=True)
    check_scores(lipsense.Classifier(network, input_shape=(7,)), tmp_path)


@pytest.mark.parametrize(
    ("decision", "interface"),
    [("marginal", None), ("world", Interface(0.2)), ("marginal", Interface(threshold=0.6))],
)
def test_rules_and_interfaces_are_exported(decision, interface, tmp_path):
    kb = lipsense.KnowledgeBase.parse(RULES)
    reasoner = lipsense.Reasoner.for_classes(kb, ["Cat", "Dog", "Fox"])
    reasoner = reasoner.replace(decision=decision, interface=interface)
    check_scores(lipsense.Classifier(nn.Linear(5, 4), reasoner, input_shape=(5,)), tmp_path)


@pytest.mark.parametrize(("outputs", "columns"), [(1, None), (4, [3, 0])])
def test_a_float64_model_takes_float64(outputs, columns, tmp_path):
    network = nn.Sequential(layers.LinfDistance(5, 6), nn.Linear(6, outputs)).double()
    model = lipsense.Classifier(network, input_shape=(5,), columns=columns)
    check_scores(model, tmp_path, torch.float64)


@pytest.mark.parametrize("name", ["erf", "expm1", "log1p", "sigmoid", "tanh"])
def test_rewritten_functions_keep_float64_accuracy(name):
    x = torch.cat([torch.linspace(-9, 9, 20_001), torch.logspace(-30, 2.5, 99)]).double()
    x = x[x > -1] if name == "log1p" else torch.cat([x, -x])
    found = decompositions.table()[getattr(torch.ops.aten, name).default](x)
    absolute = 2.0**-51 * (name in ("erf", "tanh"))
    torch.testing.assert_close(found, getattr(torch, name)(x), rtol=2.0**-51, atol=absolute)


def test_an_exported_file_loads_back_unless_it_was_edited(tmp_path):
    network = nn.Sequential(nn.Flatten(), layers.LinfDistance(72, 5), nn.Linear(5, 4), nn.Tanh())
    model = lipsense.Classifier(network, input_shape=networks.SHAPE)
    model.classes, model.domain = ["a", "b", "c", "d"], (0.0, 1.0)
    file = onnx.load(path := exported(model, tmp_path))
    metadata = {entry.key: entry for entry in file.metadata_props}
    assert json.loads(metadata["classes"].value) == model.classes
    assert json.loads(metadata["domain"].value) == [0, 1]
    back, x = lipsense.load(path), torch.rand(4, *networks.SHAPE)
    assert (back.classes, back.domain) == (model.classes, model.domain)
    assert torch.equal(back(x), model(x))
    assert torch.equal(lipsense.certify(back, x).radius, lipsense.certify(model, x).radius)
    metadata["lipsense"].value = metadata["lipsense"].value.replace("Tanh", "Sigmoid")
    onnx.save(file, path)
    with pytest.raises(lipsense.InputError, match="edited"):
        lipsense.load(path)


def test_without_the_extra_the_message_says_what_to_install(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "lipsense[onnx]" in refused(capsys, exported, make("relu"), tmp_path)
    with pytest.raises(lipsense.InputError, match=r"lipsense\[onnx\]"):
        lipsense.load(tmp_path / "any.onnx")
