"""Model files, good and bad."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

import lipsense
from lipsense import InputError
from networks import NETWORKS, SHAPE, make


@pytest.mark.parametrize("name", NETWORKS)
def test_every_layer_survives_saving(name, tmp_path):
    model, x = lipsense.Classifier(make(name)), torch.rand(4, *SHAPE)
    lipsense.save(model, tmp_path / "m")
    loaded = lipsense.load(tmp_path / "m")
    assert torch.equal(loaded(x), model(x))
    assert torch.equal(lipsense.certify(loaded, x).radius, lipsense.certify(model, x).radius)


def test_a_layer_that_is_used_twice(tmp_path):
    shared, x = [nn.Linear(3, 3), nn.Tanh()], torch.rand(2, 3)
    lipsense.save(nn.Sequential(*shared, *shared), tmp_path / "m")
    torch.testing.assert_close(
        lipsense.load(tmp_path / "m")(x).float(), nn.Sequential(*shared * 2)(x)
    )


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda header: header.update(format=2), "upgrade lipsense"),
        (lambda header: header["layers"][0].update(type="os.system"), "os.system"),
        (lambda header: header["layers"][0].update(in_features=10**12), "size mismatch"),
        (lambda header: header.pop("layers"), "layers"),
        (lambda header: header.update(input_shape=[10**6, 10**6]), "input shape"),
        (lambda header: header["layers"].extend([{"type": "ReLU"}] * 10**5), "10000 layers"),
        (lambda header: header.update(settings={"eps": "x"}), "setting eps"),
        (lambda header: header.update(settings={"units": ["a"]}), "setting units"),
        (lambda header: header.update(settings={"layout": {"features": 5}}), "cannot load"),
        (
            lambda h: h.update(
                input_shape=[16384, 1, 3],
                layers=[*h["layers"], {"type": "AdaptiveAvgPool2d", "output_size": 1024}],
            ),
            "values a sample",
        ),
        (lambda header: header.update(settings=[]), "cannot load"),
        (lambda header: header.update(domain=[1, 0]), "low end"),
        (
            lambda h: h["layers"].append({"type": "AdaptiveAvgPool2d", "output_size": 10**6}),
            "output_size is past",
        ),
    ],
)
def test_a_bad_header(tmp_path, edit, cause):
    lipsense.save(nn.Linear(3, 2), path := tmp_path / "m")
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["lipsense"])
    edit(header)
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(tensors, path, {"lipsense": json.dumps(header)})
    with pytest.raises(InputError, match=cause):
        lipsense.load(path)


def test_settings_survive_a_load_and_a_save(tmp_path):
    settings = {"mine": [1, {"a": None}], "eps": 0.0, "units": None, "seed": "any"}
    settings["layout"] = {"pixels": False, "label": None, "camera": "left"}
    lipsense.save(lipsense.Classifier(nn.Linear(3, 2), settings=settings), tmp_path / "a")
    lipsense.save(lipsense.load(tmp_path / "a"), tmp_path / "b")
    model = lipsense.load(tmp_path / "b")
    assert model.settings == settings
    assert (model.metadata.eps, model.metadata.layout.pixels) == (0, False)
    with pytest.raises(TypeError):
        model.settings["eps"] = 1


def test_truncated_and_foreign_files(tmp_path):
    lipsense.save(nn.Linear(3, 2), path := tmp_path / "m")
    for content in path.read_bytes()[:-4], safetensors.torch.save({"w": torch.ones(1)}), b"":
        path.write_bytes(content)
        with pytest.raises(InputError, match="cannot load"):
            lipsense.load(path)


def test_a_failed_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    lipsense.save(nn.Linear(3, 2), path := tmp_path / "m")
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        lipsense.save(nn.Linear(3, 2), path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_sizes_that_are_numpy_integers(tmp_path):
    lipsense.save(nn.Linear(np.prod((2, 2)), 3), tmp_path / "m")
    assert lipsense.load(tmp_path / "m")(torch.rand(1, 4)).shape == (1, 3)


@pytest.mark.parametrize(("name", "least"), [("dist-0.1", 0.96), ("0.1", 0.97), ("0.3", 0.92)])
def test_the_committed_checkpoints_certify(digits, name, least):
    """These digits were among their training images, so this checks the files, not the figures."""
    folder = Path(__file__).parents[2] / "experiments" / "checkpoints"
    model = lipsense.load(folder / f"mnist-linf-{name}.safetensors")
    cert = lipsense.certify(model, digits.test.x, "linf", model.settings["eps"], search=False)
    assert (cert.certifier, cert.reasoning) == ("interval", "exact")
    assert (cert.certified & (cert.prediction == digits.test.y)).float().mean() > least
