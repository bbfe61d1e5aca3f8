"""`lipsense predict`, `certify` and `export` on a saved link."""

import csv
import json
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import nn
from torch.testing import assert_close

import rome_bridge
from commands import refused
from lipsense.cli import main
from rome_bridge import Channel, Ensemble, Link
from rome_bridge.models.detector import PowerDetector
from rome_bridge.models.networks import Encoder

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """The entry point as this tree declares it, whatever an earlier install registered."""
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (folder := tmp_path / "site/bridge-1.dist-info").mkdir(parents=True)
    lines = [f"{name} = {value}" for name, value in points["lipsense.models"].items()]
    (folder / "METADATA").write_text("Name: bridge\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("\n".join(["[lipsense.models]", *lines]))
    monkeypatch.syspath_prepend(folder.parent)


def command(*words):
    main(list(map(str, words)))


def predicted(capsys, *words):
    command("predict", "--csv", *words)
    return list(csv.DictReader(capsys.readouterr().out.splitlines()))


def test_predict_gives_pythons_certificates_for_either_form_of_symbols(bpsk, tmp_path, capsys):
    link, x = rome_bridge.load(bpsk[0]), np.load(bpsk[1])["x"]
    channel = Channel("rician:9", 20, 2, 0.01)
    reception = channel(link.encode(torch.from_numpy(x)), torch.Generator().manual_seed(3))
    cert = rome_bridge.certify(link.receiver, reception, -3, threat="peak")
    assert 0 < cert.certified.sum() < len(x)
    np.save(tmp_path / "iq.npy", np.stack([x.real, x.imag], 1))
    options = "--psr", -3, "--threat", "peak", "--channel", "rician:9", "--snr", 20, "--seed", 3
    for file in bpsk[1], tmp_path / "iq.npy":
        rows = predicted(capsys, *options, bpsk[0], file, "--subcarriers=2", "--estimate-mse=0.01")
        assert [int(row["class"]) for row in rows] == cert.prediction.tolist()
        assert [float(row["max_psr_db"]) for row in rows] == cert.max_psr_db.tolist()
        assert [row["certified"] == "1" for row in rows] == cert.certified.tolist()


def test_predict_gives_the_class_that_was_heard_and_a_number_where_nothing_holds(bpsk, capsys):
    heard, ball = (predicted(capsys, *bpsk, "--snr", -20, *e) for e in ([], ["--noise", "ball"]))
    assert [row["class"] for row in ball] == [row["class"] for row in heard] != ["0", "1"] * 20
    assert {row["max_psr_db"] for row in ball} == {"-inf"}


def test_predict_sends_an_image_file(digits, tmp_path, capsys):
    Image.fromarray((digits.test.x[0, 0] * 255).byte().numpy()).save(tmp_path / "digit.png")
    link = ROOT / "experiments/checkpoints/mnist-jamming.safetensors"
    command("predict", link, tmp_path / "digit.png", "--psr", -6)
    cells = [cell.strip() for cell in capsys.readouterr().out.splitlines()[2].split("|")]
    assert (cells[2], cells[5]) == (str(digits.test.y[0].item()), "yes")


def test_certify_finds_the_link_in_a_settings_file(bpsk, tmp_path, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    text = 'checkpoint = "link.safetensors"\ndataset = "bpsk.npz"\ncertifier = "radius"\nsnr = 20'
    (tmp_path / "s.toml").write_text(text)
    command("certify", "--config", tmp_path / "s.toml", "--psr", -10, "--out", tmp_path / "out")
    row = json.loads((tmp_path / "out/results.json").read_text())["rows"][0]
    assert (row["psr_db"], row["snr_db"], row["certified"]) == (-10, 20, 1)


def test_both_ends_are_exported_for_any_batch_size(tmp_path):
    experts = [nn.Sequential(nn.Flatten(), nn.Linear(8, 3)) for _ in range(2)]
    receiver = Ensemble(experts, PowerDetector(2, 2, 1, 2), [0.2, 0], [2, 5], focus=3)
    link = Link(Encoder(1, 0.5, 0.3, 2, [(2, 1, 2)]), receiver, (1, 4, 4), "abc", {})
    rome_bridge.save(link, tmp_path / "link")
    command("export", tmp_path / "link", tmp_path / "receiver.pt2")
    command("export", tmp_path / "link", tmp_path / "encoder.pt2", "--part", "encoder")
    paths = tmp_path / "encoder.pt2", tmp_path / "receiver.pt2"
    encode, receive = (torch.export.load(path).module() for path in paths)
    for batch in 1, 1100:
        sent = link.encode(images := torch.rand(batch, 1, 4, 4))
        assert_close(encode(images), sent)
        assert_close(receive(sent), receiver(sent), atol=1e-5, rtol=0)
    with zipfile.ZipFile(paths[1]) as archive:
        assert not any(str(ROOT).encode() in archive.read(name) for name in archive.namelist())


def test_bad_input_is_named(bpsk, tmp_path, capsys):
    link, data = bpsk
    rome_bridge.save(rome_bridge.load(link).receiver, tmp_path / "part")
    np.save(tmp_path / "long.npy", np.ones((3, 2, 9)))
    np.save(tmp_path / "faint.npy", np.full((3, 2, 4), -1e-60))
    for cause, words in {
        "faint.npy: a link computes in float32": ("predict", link, tmp_path / "faint.npy"),
        "at least one FILE": ("predict", link),
        "--eps": ("predict", link, data, "--eps", 0.1),
        "long.npy: expected inputs": ("predict", link, data, tmp_path / "long.npy"),
        "not a whole link": ("certify", tmp_path / "part", data),
        "in .pt2": ("export", link, tmp_path / "link.onnx"),
        "exists already": ("export", link, data),
    }.items():
        assert cause in refused(capsys, command, *words)
