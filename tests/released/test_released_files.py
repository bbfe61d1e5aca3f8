"""Files that commit 74ccdc0 wrote give the scores that it gave. `write.py` made them."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import lipsense
import rome_bridge
from commands import refused
from lipsense import cli

HERE = Path(__file__).parent
EXPECTED = load_file(HERE / "expected.safetensors")
CLOSE = {"rtol": 1e-5, "atol": 1e-5}  # processors round float32 layers differently


@pytest.mark.parametrize("name", ["chain", "distance", "masked", "world"])
def test_models(name, tmp_path):
    model = lipsense.load(HERE / f"{name}.safetensors")
    assert (model.classes, model.domain) == (list("ABC"), (0, 1))
    lipsense.save(model, tmp_path / "again")
    for each in model, lipsense.load(tmp_path / "again"):
        assert_close(each(EXPECTED["images"]), EXPECTED[name], **CLOSE)


def test_a_smoothed_model_keeps_its_settings():
    (layer,) = lipsense.load(HERE / "smoothed.safetensors").network
    assert (layer.sigma, layer.votes, layer.samples, layer.confidence) == (0.25, 30, 200, 0.99)


@pytest.mark.parametrize("name", ["link-paper", "link-deciding", "link-recorded"])
def test_links(name):
    link = rome_bridge.load(HERE / f"{name}.safetensors")
    sent = link.encode(EXPECTED["images"])
    assert_close(sent, EXPECTED[f"{name}.sent"], **CLOSE)
    assert_close(link.receiver(sent), EXPECTED[name], **CLOSE)
    assert (link.classes, link.settings["snr_db"]) == (list("ABC"), 13)


def test_a_generator():
    generator = rome_bridge.load(HERE / "jammer.safetensors")
    torch.manual_seed(0)
    assert_close(generator(torch.tensor([0.2, 0.7])), EXPECTED["jammer"], **CLOSE)


def test_a_table_model_keeps_its_units_and_its_certificates():
    model = lipsense.load(HERE / "results/model.safetensors")
    assert_close(model(EXPECTED["rows"]), EXPECTED["table"], **CLOSE)
    (row,) = json.loads((HERE / "results/results.json").read_text())["rows"]
    samples = list(csv.DictReader((HERE / "results" / row["certificates"]).read_text().split("\n")))
    x = EXPECTED["rows"][[int(sample["sample"].split()[-1]) - 2 for sample in samples]]
    found = lipsense.certify(model, x, "linf", row["eps"], units=model.settings["units"])
    assert found.prediction.tolist() == [int(sample["prediction"]) for sample in samples]
    assert found.radius.tolist() == pytest.approx([float(s["radius"]) for s in samples], rel=1e-3)


def test_a_finished_folder_is_left_as_it_is(tmp_path, monkeypatch, capsys):
    def content():
        return {path: path.is_file() and path.read_bytes() for path in Path("results").rglob("*")}

    shutil.copytree(HERE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    before = content()
    assert "another --out" in refused(capsys, cli.main, ["train", "soil.csv", "--out", "results"])
    assert content() == before
