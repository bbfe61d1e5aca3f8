"""Data as people keep it: folders, tables, arrays and torch data sets, good and bad."""

import gzip
import shutil
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import lipsense
from lipsense import InputError
from lipsense.data import load_dataset, spool

TABLE = "width,mass,label\n" + "".join(f"{n / 4},{n * 1000},{'ab'[n % 2]}\n" for n in range(10))


def same(one, other):
    pairs = (one.train, other.train), (one.test, other.test)
    equal = all(torch.equal(a.x, b.x) and torch.equal(a.y, b.y) for a, b in pairs)
    return equal and (one.classes, one.units) == (other.classes, other.units)


@pytest.fixture
def table(tmp_path):
    def read(text, **options):
        (tmp_path / "t.csv").write_bytes(text.encode())
        return load_dataset(tmp_path / "t.csv", **options)

    return read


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


def test_mirroring_is_exact(digits):
    image = torch.rand(1, 3, 4, 5)
    found = replace(digits, shift=0, flip=True).augment(image.expand(50, -1, -1, -1))
    assert torch.equal(found.unique(dim=0), torch.cat([image, image.flip(3)]).unique(dim=0))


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


def test_images_of_any_size_depth_and_turn(folder):
    path = min(folder.glob("test/two/*"))
    clean, image = load_dataset(folder), Image.open(path).copy()
    ink = Image.merge("LA", [Image.new("L", image.size), image.point(lambda v: 255 - v)])
    turned = Image.Exif()
    turned[0x0112] = 3
    for save in (
        lambda: image.resize((24, 16), Image.Resampling.NEAREST).save(path),
        lambda: Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(path),
        lambda: ink.save(path),
        lambda: image.rotate(180).save(path, exif=turned),
    ):
        save()
        torch.testing.assert_close(load_dataset(folder).test.x, clean.test.x)
    assert load_dataset(folder, size=(4, 6)).train.shape == (1, 4, 6)


def test_one_folder_of_classes_gives_up_a_fifth_of_each(folder):
    data = load_dataset(folder / "train")
    assert data.test.y.bincount().tolist() == [8, 8, 8]
    assert not set(data.test.names) & set(data.train.names)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace(",", ";").replace(".", ","),
        "sep=|\n" + TABLE.replace(",", "|"),
        "My table\n" + TABLE,
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , ").replace("\n", ",,\n") + ",,,\n\n",
        "".join(f"{n or ''},{line}\n" for n, line in enumerate(TABLE.splitlines())),
        TABLE.replace("label", '"Label"').replace("000,", "e3,"),
    ],
)
def test_tables_as_spreadsheets_save_them(table, text):
    assert same(table(text), table(TABLE))


def test_an_accent_is_one_letter_however_it_is_stored(table):
    text = TABLE.replace(",a\n", ",\u00e9\n").replace("\u00e9", "e\u0301", 1)
    assert table(text).classes == ["b", "\u00e9"]


def test_a_table_keeps_every_digit_and_measures_in_deviations(table):
    data = table(TABLE.replace("9000", "1700000000.5"))
    assert data.whole.x[9].tolist() == [2.25, 1700000000.5]
    assert data.units == pytest.approx(data.train.x.numpy().std(0).tolist())


@pytest.mark.parametrize("text", ["mass,width\n50,0\n", "feature,budget\nMass,50\nwidth,0\n"])
def test_budgets_are_matched_by_name(table, tmp_path, text):
    (tmp_path / "b.csv").write_text(text)
    assert table(TABLE, budgets=str(tmp_path / "b.csv")).units == [0, 50]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE.replace("label", "kind"), "--label"),
        (TABLE.replace("3000", "inf"), "line 5: mass is 'inf'"),
        (TABLE.replace("3000", '"3,000"'), "not a plain number"),
        (TABLE.replace("3000,b", "3000,"), "line 5: label is empty"),
        (TABLE.replace("b\n", "a\n"), "needs 2 to 1000 classes"),
        (TABLE.replace("0,a", "0,Yes").replace("0,b", "0,yes"), "one way"),
        ("", "headings"),
    ],
)
def test_a_bad_table(table, text, cause):
    with pytest.raises(InputError, match=cause):
        table(text)


def test_arrays_in_every_layout_are_the_same_data(tmp_path):
    x, y = (
        np.random.default_rng(0).integers(256, size=(20, 5, 4, 3), dtype=np.uint8),
        np.arange(20) % 2,
    )
    sets = []
    for arrays in (
        {"x": x, "y": y},
        {"images": x.transpose(0, 3, 1, 2), "labels": y[:, None] * 1.0},
        {"X": np.asfortranarray(x), "Y": np.eye(2)[y]},
    ):
        np.savez_compressed(tmp_path / "a.npz", **arrays)
        sets.append(load_dataset(tmp_path / "a.npz"))
    sets.append(load_dataset(torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))))
    assert torch.equal(sets[0].whole.x, torch.tensor(x).permute(0, 3, 1, 2) / 255)
    assert all(same(sets[0], other) and other.domain == (0, 1) for other in sets)


def test_idx_files(tmp_path):
    x, y = np.arange(48, dtype=np.uint8).reshape(4, 3, 4), np.array([0, 1, 1, 0], np.uint8)
    for part in "train", "t10k":
        for kind, array in ("images-idx3", x), ("labels-idx1", y):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            content = gzip.compress(header + array.tobytes())
            (tmp_path / f"{part}-{kind}-ubyte.gz").write_bytes(content)
    test = load_dataset(tmp_path).test
    assert (test.x[:, 0].mul(255).round().tolist(), test.y.tolist()) == (x.tolist(), y.tolist())
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(content[:-12])
    with pytest.raises(InputError, match="cannot read"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": np.ones((4, 2))}, "needs the arrays x and y"),
        ({"x": np.ones((4, 2)), "y": np.arange(3)}, "4 samples and 3 labels"),
        ({"x": np.full((4, 2), np.nan), "y": np.arange(4) % 2}, "sample 0 holds a NaN"),
        ({"x": np.array([print] * 4), "y": np.arange(4) % 2}, "not object"),
        ({"x": np.ones((4, 2)), "y": [0, 1, np.nan, 1]}, "label that is a NaN"),
        ({"x": np.ones((0, 2)), "y": np.ones(0)}, "no samples"),
        ({"x": np.ones((4, 2)), "y": np.arange(4), "classes": ["a", "b"]}, "unknown label"),
    ],
)
def test_bad_arrays(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        load_dataset(tmp_path / "a.npz")


def test_a_torchvision_data_set_brings_its_class_names(folder):
    shutil.rmtree(folder / "test/=zero")  # so each part numbers its classes its own way
    parts = [torchvision.datasets.ImageFolder(folder / part) for part in ("train", "test")]
    data = load_dataset(parts)
    assert data.classes == ["=zero", "one $_", "two"]
    assert torch.equal(data.test.x[:, :1], load_dataset(folder).test.x)
    assert data.test.y.unique().tolist() == [1, 2]


def test_data_on_disk_trains_the_same_model_as_data_in_memory(folder, monkeypatch):
    held = load_dataset(folder / "train")
    monkeypatch.setattr(spool, "IN_MEMORY", 7_000)
    streamed = load_dataset(folder / "train")
    one, other = (lipsense.train(data, epochs=2) for data in (held, streamed))
    assert isinstance(streamed.train, spool.DiskSplit)
    assert "x" not in vars(streamed.train)
    assert streamed.digest == held.digest
    assert torch.equal(one(held.test.x), other(held.test.x))


def test_more_classes_than_rivals_in_the_loss():
    y = torch.arange(600) % 60
    x = 4 * torch.randn(60, 10)[y] + 0.3 * torch.randn(600, 10)
    data = load_dataset(torch.utils.data.TensorDataset(x, y))
    cert = lipsense.certify(lipsense.train(data, epochs=40), data.test.x, eps=0.1)
    assert (cert.certified & (cert.prediction == data.test.y)).float().mean() > 0.9


def test_reading_options_cannot_apply_to_loaded_data(digits):
    with pytest.raises(InputError, match="give shift to load_dataset"):
        lipsense.train(digits, shift=2)
