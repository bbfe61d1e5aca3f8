"""Both jamming scripts, from options to the output folder, at a tiny size."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import rome_bridge
from commands import refused
from lipsense import InputError
from rome_bridge import cli, threat
from rome_bridge.experiment.reference import read_reference
from rome_bridge.experiment.settings import FIGURES
from rome_bridge.presets import PRESETS, BaselineSizes
from rome_bridge.training import context, transmitters

CHECKPOINT = Path(__file__).parents[2] / "experiments/checkpoints/mnist-jamming.safetensors"


@pytest.fixture(autouse=True)
def tiny(monkeypatch, request):
    if "drawn" not in request.fixturenames:
        monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    lengths = dict.fromkeys(["defence_samples", "detector_samples", "generator_samples"], 400)
    small = replace(
        PRESETS["quick"],
        baseline=BaselineSizes(8, ((8, 1, 2), (4, 1, 1)), 8, 6000, 2e-2),
        co_training=6000,
        sensor_samples=4000,
        attack_steps=8,
        subset=4,
        **lengths,
    )
    monkeypatch.setitem(PRESETS, "quick", small)
    monkeypatch.setattr(context, "_LEAST_SIGNALS", 500)


@pytest.fixture
def drawn():
    """Plots are rendered, which is slow, only for the tests that ask for this."""


@pytest.fixture
def run(folder, tmp_path):
    def call(*options, out="out", script=cli.jamming, index="results.json"):
        places = "--dataset", folder, "--out", tmp_path / out, "--stages", tmp_path / "stages"
        script("", list(map(str, [*places, *options])))
        return json.loads((tmp_path / out / index).read_text())["rows"]

    return call


def without_times(rows):
    return [{k: v for k, v in row.items() if "seconds" not in k and k != "model"} for row in rows]


def test_the_default_run_is_a_contest_of_under_30_lines(run, tmp_path, lirpa, capsys, monkeypatch):
    rows = [row for row in run("--psr", -20) if row["receiver"] == "ensemble"]
    found = {(row["backend"], row["certifier"]): row for row in rows if row["samples"] == 30}
    for own in ("orthogonal", "radius"), ("dense-ibp", "ibp"), ("dense-crown", "crown"):
        assert found[own]["certified"] > 0.5
        assert found[own]["searched"]
        assert 0 < found[own]["expert_seconds"] < found[own]["train_seconds"]
    printed = capsys.readouterr().out
    assert (tmp_path / "out/contest.md").read_text() in printed
    assert len(printed.splitlines()) < 30


def test_both_encoders_and_a_checkpoint(drawn, run, tmp_path, lirpa):
    rows, out = run("--backend", "groupsort", "resnet", "--psr", -25, -5), tmp_path / "out"
    assert {(row["backend"], row["encoder"]) for row in rows} == {
        ("groupsort", "frozen"),
        ("groupsort", "co-trained"),
        ("resnet", "frozen"),
        ("linear", "codeword"),
    }
    assert {(row["certifier"], row["samples"]) for row in rows} == {
        *((name, 30) for name in ("radius", "ibp")),
        *((name, 4) for name in ("radius", "ibp", "crown")),
    }
    for row in rows:
        assert row["certified"] <= row["attacked"] <= min(row["clean"], *row["jammers"].values())
        samples = list(csv.DictReader((out / row["certificates"]).read_text().splitlines()))
        proven = [s["clean"] == "1" and float(s["max_psr_db"]) >= row["psr_db"] for s in samples]
        assert sum(proven) / row["samples"] == row["certified"]
    co_trained = [row for row in rows if row["encoder"] in ("co-trained", "codeword")]
    whole = [r for r in co_trained if (r["receiver"], r["certifier"]) == ("ensemble", "radius")]
    assert min(row["certified"] for row in whole if row["samples"] == 30) > 0.7
    assert "expert-3" in (out / "table.md").read_text()
    assert (out / "accuracy_by_psr.png").read_bytes().startswith(b"\x89PNG")
    again = run("--psr", -25, -5, "--checkpoint", out / whole[0]["model"], out="again")
    assert without_times(again) == without_times(co_trained)
    assert {row["expert_seconds"] for row in again if row["receiver"] == "codeword"} == {None}


@pytest.mark.parametrize("backend", ["linf-dist", "sortnet"])
def test_distance_experts_under_a_fading_peak_limited_jammer(run, backend):
    options = "--threat", "peak", "--channel", "rician:20", "--snr", 40, "--noise", "ball"
    rows = run("--backend", backend, "--encoder", "frozen", "--psr", -30, *options)
    whole = {row["certifier"]: row for row in rows if row["receiver"] == "ensemble"}
    assert 0.5 < whole["radius"]["certified"] <= whole["interval"]["certified"]
    assert (whole["radius"]["confidence"], whole["radius"]["norm"]) == (0.999, "linf")


def test_iq_arrays_on_subcarriers_with_an_imperfect_estimate(run, tmp_path, monkeypatch):
    y, rng = np.arange(200) % 2, np.random.default_rng(0)
    symbols = 1j ** (rng.integers(4, size=(200, 31)) * (2 - y[:, None]))  # BPSK and QPSK
    np.savez(tmp_path / "iq.npz", x=np.stack([symbols.real, symbols.imag], 1), y=y)
    options = "--dataset", tmp_path / "iq.npz", "--certifier", "radius", "--threat", "peak"
    options += "--channel", "rician:20", "--subcarriers", 8, "--estimate-mse", 0.01
    rows = run("--backend", "conv1d", "--psr", -25, *options)
    assert {(r["symbols"], r["subcarriers"], r["estimate_mse"]) for r in rows} == {(31, 8, 0.01)}
    assert rows[0]["certified"] > 0.6
    saved = rome_bridge.load(tmp_path / "out/model.safetensors").metadata
    assert (saved.subcarriers, saved.estimate_mse) == (8, 0.01)


def test_experts_with_rules_and_a_stopped_run(run, tmp_path, monkeypatch, capsys):
    rules = tmp_path / "soft.mln"
    rules.write_text('c = {"=zero", "one $_", Two}\nClass(c!)\nRound\n3 Round <=> Class("=zero")')
    options = "--backend", "groupsort", "--encoder", "frozen", "--certifier", "radius"
    options += "--psr", -20, "--rules", rules
    with monkeypatch.context() as patch:
        patch.setattr("rome_bridge.training.system.balance", _interrupt)
        refused(capsys, run, *options, code=130)
    with monkeypatch.context() as patch:
        patch.setattr(transmitters, "optimise", _interrupt)
        resumed = run(*options)
    assert resumed[0]["reasoning"] == "exact"
    assert resumed[0]["certified"] > 0.5
    unbroken = run(*options, "--stages", tmp_path / "fresh", out="unbroken")
    assert without_times(unbroken) == without_times(resumed)


def _interrupt(*args, **named):
    raise KeyboardInterrupt


def test_a_jammer_that_breaks_a_certificate_stops_the_run(run, monkeypatch, capsys):
    monkeypatch.setattr(
        "rome_bridge.certification.ReceiverCertifier.radii",
        lambda self, reception, psr_db: {threat.ENERGY: reception.deviation * 0},
    )
    options = "--backend", "groupsort", "--encoder", "frozen", "--certifier", "radius"
    assert "an attack broke sample" in refused(capsys, run, *options, "--psr", 0, code=3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--backend", "linf-dist", "--certifier", "crown"], "crown does not apply"),
        (["--backend", "cnn-smoothing"], "Smoothed"),
        (["--backend", "resnet", "--encoder", "co-trained"], "no certified margin"),
        (["--backend", "lstm"], "unknown backend"),
        (["--channel", "rician:x"], "rician:K"),
        (["--estimate-mse", "-20"], "0.01 for -20 dB"),
        (["--scramble", "--subcarriers", "4"], "one fade a sample"),
        (["--checkpoint", CHECKPOINT, "--seconds", 1], "--seconds does not apply"),
        (["--psr", "nan"], "not from -100"),
        (["--checkpoint", CHECKPOINT.with_name("mnist-linf-0.1.safetensors")], "lipsense.load"),
    ],
)
def test_bad_options_stop_before_any_training(run, capsys, tmp_path, options, cause):
    assert cause in refused(capsys, run, *options)
    assert not (tmp_path / "out").exists()
    assert not (tmp_path / "stages").exists()


def test_every_figure_is_drawn_once(drawn, run, tmp_path, lirpa, monkeypatch):
    published = tmp_path / "published.csv"
    published.write_text("\ufeffPSR_dB, rome_under_apg\r\nclean, 0.9\r\n-15, 0.8\r\n\r\n")
    options = {"script": cli.figures, "index": "figures.json"}
    rows = run("--reference", published, **options)
    assert {row["figure"] for row in rows} == set(FIGURES)
    assert len(list((tmp_path / "out").glob("*.png"))) == 9
    gaussian, pgd = ([r["y"] for r in rows if r.get("series") == n] for n in ("Gaussian", "PGD"))
    assert pgd[-1] < 20 < 70 < gaussian[0]
    diagnosed = [row for row in rows if row["figure"] == "section4"]
    assert all(0 < r["B (diagnostic)"] <= r["largest B (diagnostic)"] for r in diagnosed)
    monkeypatch.setattr("rome_bridge.experiment.paper_figures.FigureSetup", _interrupt)
    assert run("--figure", 9, **options) == rows


def test_a_noise_trained_encoder_is_another_encoder(run, tmp_path):
    options = "--backend", "orthogonal", "--certifier", "radius", "--psr", -20
    rows = run(*options, "--encoder", "frozen", "noise-trained", "--seconds", 0.1)
    whole = [row for row in rows if row["receiver"] == "ensemble"]
    assert [row["encoder"] for row in whole] == ["frozen", "noise-trained"]
    links = [rome_bridge.load(tmp_path / "out" / row["model"]) for row in whole]
    frozen, noisy = (link.encode(torch.ones(1, *link.input_shape)) for link in links)
    assert 0.5 < torch.cosine_similarity(frozen.flatten(), noisy.flatten(), 0) < 0.9999


def test_stopped_figures_find_their_folder(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["--dataset", str(folder), "--figure", "9"]
    with monkeypatch.context() as patch:
        patch.setattr("rome_bridge.experiment.paper_figures.FigureSetup", _interrupt)
        with pytest.raises(SystemExit):
            cli.figures("", command)
    cli.figures("", command)
    (resumed,) = Path("runs").iterdir()
    assert (resumed / "figure9.png").exists()
    assert not (resumed / "unfinished").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [("psr,rome\n-1,0.5", "needs the column"), ("psr_db,rome_under_apg\n-1,50", "line 2")],
)
def test_a_bad_reference_file_is_named(tmp_path, text, cause):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_reference(tmp_path / "bad.csv")


def test_the_committed_format_1_checkpoint_still_certifies(digits):
    """These digits were among its training images, so this checks the file, not the figure."""
    link, test = rome_bridge.load(CHECKPOINT), digits.test[::4]
    reception = rome_bridge.Channel()(link.encode(test.x))
    cert = rome_bridge.certify(link.receiver, reception, -4)
    assert (cert.certified & (cert.prediction == test.y)).float().mean() > 0.96
    ceiling = rome_bridge.Channel("awgn", torch.inf)(reception.sent)
    beyond = rome_bridge.certify(link.receiver, ceiling, -2, search=False)
    assert (beyond.certified & (beyond.prediction == test.y)).float().mean() <= 0.4


def test_recorded_symbols(run, tmp_path):
    y = np.arange(300) % 3
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(300, 12)) + 1j * rng.normal(size=(300, 12))
    symbols = 5 * np.exp(2j * np.pi * y[:, None] * np.arange(12) / 3) + noise
    np.savez(tmp_path / "iq.npz", x=symbols, y=y)
    options = "--backend", "groupsort", "--certifier", "radius", "--psr", -15
    row = run("--dataset", tmp_path / "iq.npz", *options)[0]
    assert (row["symbols"], row["samples"]) == (12, 60)
    assert row["certified"] > 0.9
    link = rome_bridge.load(tmp_path / "out" / row["model"])
    sent = link.encode(torch.from_numpy(symbols))
    heard = rome_bridge.Reception.recorded(symbols / np.sqrt(27), sent.shape[1:])
    cert = rome_bridge.certify(link.receiver, heard, psr_db=-15)
    assert (cert.certified & (cert.prediction == torch.from_numpy(y))).float().mean() > 0.9
    with pytest.raises(InputError, match="unknown"):
        rome_bridge.certify(link.receiver, heard, psr_db=-15, noise="ball")


def test_the_users_own_encoder(run, tmp_path, monkeypatch):
    (tmp_path / "radio.py").write_text(
        "import torch\nclass Pairs(torch.nn.Module):\n"
        "    def forward(self, x): return torch.complex(*x.flatten(1).chunk(2, 1))\n"
        "encoder = Pairs()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    options = "--backend", "groupsort", "--certifier", "radius", "--psr", -20
    row = run("--own-encoder", "radio:encoder", *options)[0]
    assert row["symbols"] == 32
    assert row["certified"] > 0.7


def test_scrambled_rows_stand_beside_the_deterministic_ones(drawn, run, tmp_path):
    options = "--backend", "groupsort", "--encoder", "frozen", "--certifier", "radius"
    rows = run(*options, "--psr", -15, -2, "--scramble")
    found = {(row["receiver"], row["scrambled"], row["psr_db"]): row for row in rows}
    assert {key[0] for key in found if key[1]} == {"ensemble", "undefended", "codeword"}
    plain, scrambled = (found["ensemble", each, -2] for each in (False, True))
    assert scrambled["certified"] > plain["certified"] + 0.3
    assert (plain["confidence"], scrambled["confidence"]) == (None, 0.999)
    assert scrambled["flip_rate"] <= scrambled["flip_bound"]
    assert {"apg", "one-symbol"} <= scrambled["jammers"].keys()
    assert len({row["certificates"] for row in rows}) == len(rows)
    assert (tmp_path / "out/model.safetensors").exists()
