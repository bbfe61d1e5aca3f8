"""Every script reports its test set, and its radii, as `lipsense certify` does."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import lipsense
import rome_bridge
from lipsense import certification, cli
from lipsense.data import load_dataset
from rome_bridge import cli as jamming_cli
from rome_bridge.presets import PRESETS

RULES = "c = {Dark, Light}\nClass(c!)\nBright\nBright <=> Class(Light).\n"
STUDY = "--backend", "groupsort", "--norm", "l2", "--rules", "rules.mln", "--out", "out"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rules.mln").write_text(RULES)


def study(name, *options):
    cli.study(name, "", list(map(str, [*STUDY, *options])))
    return rows()


def rows():
    return json.loads(Path("out/results.json").read_text())["rows"]


def write_images(root, mode="L", repeats=0):
    """Four test images a class, of which the first `repeats` are training images."""
    noise = np.random.default_rng(0).integers(0, 60, (12, 4, 4), np.uint8)
    for label, level in ("Dark", 0), ("Light", 190):
        for part, chosen in ("train", range(8)), ("test", range(8 - repeats, 12 - repeats)):
            (folder := Path(root, part, label)).mkdir(parents=True)
            for n in chosen:
                Image.fromarray(noise[n] + level).convert(mode).save(folder / f"{n}.png")
    return root


def assert_left_out(count, samples):
    assert {(row["overlap"], row["samples"]) for row in rows()} == {(count, samples)}
    headings, _, line, *_ = (t.split("|") for t in Path("out/table.md").read_text().splitlines())
    cells = {heading.strip(): cell.strip() for heading, cell in zip(headings, line, strict=True)}
    assert cells["left out (in training set)"] == str(count)


@pytest.mark.parametrize("name", ["controls", "attacked"])
def test_a_study_counts_the_training_samples_that_it_leaves_out(name):
    study(name, "--dataset", write_images("set", repeats=1), "--epochs", 1)
    assert_left_out(2, 6)


def test_jamming_counts_the_training_samples_that_it_leaves_out(monkeypatch):
    try:
        from rome_bridge.models.recorded import Recorded
    except ImportError:
        from rome_bridge.recorded import Recorded
    x, y = np.exp(1j * np.random.default_rng(0).uniform(-3, 3, (30, 4))), np.arange(30) % 2
    np.savez("iq.npz", x_train=x[:20], y_train=y[:20], x_test=x[17:], y_test=y[17:])
    receiver = rome_bridge.Ensemble([nn.Sequential(nn.Flatten(), nn.Linear(8, 2))])
    link = rome_bridge.Link(Recorded((8, 1, 1)), receiver, (8, 1, 1), "01", {"domain": None})
    rome_bridge.save(link, "link")
    monkeypatch.setitem(PRESETS, "quick", replace(PRESETS["quick"], generator_samples=200))
    options = "--checkpoint link --dataset iq.npz --psr -9 --certifier radius --out out"
    jamming_cli.jamming("", options.split())
    assert_left_out(3, 10)


def radii(row):
    lines = Path("out", row["certificates"]).read_text().splitlines()
    return np.array([float(line["radius"]) for line in csv.DictReader(lines)])


def test_a_studys_radii_hold_for_the_files():
    """A change of the alpha channel moves the pixels too, so a file has a smaller radius."""
    row = study("controls", "--dataset", write_images("set", "LA"), "--epochs", 30)[0]
    (stored,) = Path("out").glob("model_groupsort_rules_*")
    of_tensors = lipsense.certify(lipsense.load(stored), load_dataset("set").test.x, "l2").radius
    assert radii(row).min() > 0
    assert (radii(row) < 0.9 * of_tensors.numpy()).all()


def test_a_strings_radius_holds_for_its_files():
    """The same pixels, from files with and without an alpha channel."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(10, 10, bias=False))
    network[1].weight.data = torch.eye(10)
    about = {"input_shape": (1, 1, 10), "domain": (0, 1), "classes": list("0123456789")}
    lipsense.save(lipsense.Classifier(network, **about, settings={"dataset": "other"}), "model")
    found = {}
    for mode in "L", "LA":
        for digit, pixels in enumerate(np.eye(10, dtype=np.uint8) * 100 + 80):
            (folder := Path(mode, "test", str(digit))).mkdir(parents=True)
            Image.fromarray(pixels[None]).convert(mode).save(folder / "a.png")
        options = f"--checkpoint model --dataset {mode} --length 2 --strings 3 --out out"
        cli.study("codes", "", options.split())
        found[mode] = radii(rows()[0])
        Path("out").rename(f"out-{mode}")
    assert found["LA"].min() > 0
    assert (found["LA"] < 0.9 * found["L"]).all()


def test_one_model_is_searched_once_for_all_budgets(monkeypatch):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(40, 3)
    lipsense.save(model, "model")
    np.savez("set.npz", x=x, y=model(x).argmax(1), classes=["0", "1"])
    expected = lipsense.certify(lipsense.load("model"), x).radius
    budgets = expected.quantile(torch.tensor([0.2, 0.5, 0.8]).double()).tolist()
    searches, search = [], certification.largest_radius
    monkeypatch.setattr(
        certification, "largest_radius", lambda *a: searches.append(a) or search(*a)
    )
    cli.main(["certify", "model", "set.npz", "--out", "out", "--eps", *map(str, budgets)])
    assert len(searches) == 1
    assert [row["certified"] for row in rows()] == [0.8, 0.5, 0.2]
    assert all(radii(row).tolist() == expected.tolist() for row in rows())
