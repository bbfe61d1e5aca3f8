"""Model files and data folders, good and bad."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
import torchvision
from PIL import Image
from torch import nn

import lipsense
from lipsense import InputError
from lipsense.data import load_dataset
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


def test_the_default_split_is_balanced_and_shares_no_image(digits):
    assert digits.test.y.bincount().tolist() == [100] * 10
    assert len(torch.cat([digits.train.x, digits.test.x]).unique(dim=0)) == 5000
    held = digits.for_validation()
    assert torch.equal(
        torch.cat([held.train.x, held.test.x]).unique(dim=0), digits.train.x.unique(dim=0)
    )


def test_augmentation_only_shifts(digits):
    image = digits.train.x[:1]
    shifts = torch.cat(
        [image.roll((down, right), (2, 3)) for down in (-1, 0, 1) for right in (-1, 0, 1)]
    )
    assert torch.equal(
        digits.augment(image.expand(200, -1, -1, -1)).unique(dim=0), shifts.unique(dim=0)
    )


def test_mnist_from_a_data_folder(reference):
    data = load_dataset("mnist", reference.parent / "data")
    assert (data.train.x.shape, len(data.test), data.rules) == ((60000, 1, 28, 28), 10000, "digits")
    assert data.test.y[:4].tolist() == [7, 2, 1, 0]


def test_with_no_network_it_says_what_to_do(tmp_path, monkeypatch):
    def offline(self):
        raise OSError("no route")

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "download", offline)
    with pytest.raises(InputError, match="--data-dir"):
        load_dataset("cifar10", tmp_path)


def test_a_folder_as_people_save_it(folder):
    clean = load_dataset(str(folder))
    for path, mode in zip(folder.glob("train/two/*"), ["RGB", "RGBA", "P"], strict=False):
        Image.open(path).convert(mode).save(path)
    for stray in (
        "train/two/.DS_Store",
        "train/two/Thumbs.db",
        "train/.cache/0.png",
        "test/notes.txt",
    ):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_text("x")
    assert torch.equal(load_dataset(str(folder)).train.x, clean.train.x)
    assert clean.train.x.shape == (120, 1, 8, 8)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda root: shutil.rmtree(root / "train"), "no train/"),
        (lambda root: (root / "train/empty").mkdir(), "empty has no images"),
        (lambda root: (root / "test/two").rename(root / "test/2"), "unknown label '2'"),
        (lambda root: (root / "test/two/bad.png").write_text("x"), "bad.png"),
        (lambda root: Image.new("F", (8, 8)).save(root / "test/two/z.tif"), "32 bits"),
        (lambda root: (root / "test/two/z.heic").write_text("x"), "z.heic"),
    ],
)
def test_a_bad_folder(folder, spoil, cause):
    spoil(folder)
    with pytest.raises(InputError, match=cause):
        load_dataset(str(folder))


def test_sizes_that_are_numpy_integers(tmp_path):
    lipsense.save(nn.Linear(np.prod((2, 2)), 3), tmp_path / "m")
    assert lipsense.load(tmp_path / "m")(torch.rand(1, 4)).shape == (1, 3)


@pytest.mark.parametrize(("eps", "least"), [(0.1, 0.96), (0.3, 0.90)])
def test_the_committed_format_1_checkpoints_still_certify(digits, eps, least):
    """These digits were among their training images, so this checks the files, not the figures."""
    folder = Path(__file__).parents[2] / "experiments" / "checkpoints"
    model = lipsense.load(folder / f"mnist-linf-{eps}.safetensors")
    cert = lipsense.certify(model, digits.test.x, "linf", eps, search=False)
    assert (cert.certifier, cert.reasoning) == ("interval", "exact")
    assert (cert.certified & (cert.prediction == digits.test.y)).float().mean() > least
