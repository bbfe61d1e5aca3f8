"""A sample that a model was trained on never counts as test accuracy."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import lipsense
from commands import refused
from lipsense import cli
from lipsense.data import load_dataset

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(120, 3)).round(4), np.arange(120) % 2


def main(*options):
    cli.main(list(map(str, options)))


def row_in(folder):
    return json.loads(Path(folder, "results.json").read_text())["rows"][0]


def write(path, x, y, order=(0, 1, 2)):
    headings = ",".join([*("abc"[n] for n in order), "label"])
    np.savetxt(path, np.c_[x[:, order], y], "%.17g", ",", header=headings, comments="")
    return path


def rows(split):
    return set(map(tuple, split.x.tolist()))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    main("train", write(folder / "t.csv", X[:100], Y[:100]), "--epochs", 1, "--out", folder / "out")
    return folder / "out/model.safetensors"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_equal_samples_stay_on_one_side():
    x = np.concatenate([X * [1, 1, zero] for zero in (0.0, -0.0, 0.0)])
    np.savez("a.npz", x=x, y=np.r_[Y, Y, 1 - Y])
    data = load_dataset("a.npz")
    for each, distinct in (data, 24), (data.for_validation(), 16):
        assert not rows(each.train) & rows(each.test)
        assert (len(rows(each.test)), len(each.test)) == (distinct, 3 * distinct)


def test_data_without_repeats_keeps_its_split():
    np.savez("a.npz", x=1.7e9 + np.arange(20.0)[:, None], y=np.arange(20) % 2)
    data = load_dataset("a.npz")
    order = torch.randperm(20, generator=torch.Generator().manual_seed(0))
    expected = sorted([*order[order % 2 == 0][:2].tolist(), *order[order % 2 == 1][:2].tolist()])
    assert (data.test.x[:, 0] - 1.7e9).tolist() == expected


@pytest.mark.parametrize("disguise", ["sorted", "columns", "float32", "grown", "last digit"])
def test_training_samples_are_known_by_content(trained, disguise):
    order = X[:100, 0].argsort()
    x, y, name, fresh = X[order], Y[order], "other.csv", 20
    if disguise == "float32":
        np.savez(name := "other.npz", x=x.astype(np.float32), y=y)
    elif disguise == "grown":
        name, fresh = write("t.csv", X, Y), 40
    else:
        x = np.nextafter(x, 9) if disguise == "last digit" else x
        write(name, x, y, (2, 0, 1) if disguise == "columns" else (0, 1, 2))
    main("certify", trained, name, "--out", "out")
    row = row_in("out")
    assert (row["samples"], row["overlap"]) == (fresh, 80)


def test_only_training_samples_make_no_table(trained, capsys):
    train = load_dataset(trained.parents[1] / "t.csv").train
    write("seen.csv", train.x.numpy(), train.y.numpy())
    assert "all 80 test samples" in refused(capsys, main, "certify", trained, "seen.csv")


def test_the_table_says_how_far_a_users_split_overlaps(trained):
    np.savez("a.npz", x_train=X[:100], y_train=Y[:100], x_test=X[93:], y_test=Y[93:])
    main("train", "a.npz", "--epochs", 1, "--out", "out")
    main("certify", "out/model.safetensors", "a.npz", "--out", "again")
    for folder in "out", "again":
        assert (row_in(folder)["samples"], row_in(folder)["overlap"]) == (20, 7)
        assert "in training set" in Path(folder, "table.md").read_text()
    assert "in training set" not in trained.with_name("table.md").read_text()


def test_a_model_with_only_a_digest_is_still_protected(trained, capsys):
    """Its file has repeats, which its split ignored: every fifth row of each class was held."""
    np.savez("plain.npz", x=X[:100], y=Y[:100])
    plain = load_dataset("plain.npz")
    x = X[:100].copy()
    x[(x == plain.test.x[0].numpy()).all(1)] = plain.train.x[0]
    np.savez("repeats.npz", x=x, y=Y[:100])
    plain.test.x[0] = plain.train.x[0]
    model = lipsense.load(trained)
    settings = model.settings | {"dataset": "first.npz", "layout": {"digest": plain.digest}}
    about = {name: getattr(model, name) for name in ("input_shape", "domain", "classes")}
    model = lipsense.Classifier(model.network, model.reasoner, **about, settings=settings)
    lipsense.save(model, "old")
    main("certify", "old", "repeats.npz", "--out", "out")
    assert row_in("out")["samples"] == 19
    np.savez("first.npz", x=X[1:], y=Y[1:])
    assert "has changed" in refused(capsys, main, "certify", "old", "first.npz")
