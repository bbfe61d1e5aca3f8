"""The scripts' path from options to the output folder."""

import csv
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lipsense
from commands import refused
from lipsense import cli
from lipsense.bounds.interval import Interval
from lipsense.reporting import tables
from lipsense.training import trainer

ROOT = Path(__file__).parents[2]
METHODS = "none", "lagrangian", "exact"


@pytest.fixture
def run(folder, tmp_path):
    def call(*options, out="out", norm="linf"):
        cli.experiment(
            norm, "", ["--dataset", str(folder), "--out", str(tmp_path / out), *map(str, options)]
        )
        return json.loads((tmp_path / out / "results.json").read_text())

    return call


def test_the_output_folder(run, tmp_path, capsys):
    results = run("--epochs", 20, "--eps", "8/255", "--seed", 1, 2, "--reasoning", *METHODS)
    rows, out = results["rows"], tmp_path / "out"
    assert results["format"] == 1
    assert {"settings", "versions", "hardware"} <= set(results["run"])
    assert [row["reasoning"] for row in rows] == [None, "lagrangian", "exact"] * 2
    for row in rows:
        assert 0.7 < row["certified"] <= row["attacked"] <= row["clean"]
        assert (row["eps"], row["samples"], row["confidence"]) == (8 / 255, 30, None)
        samples = list(csv.DictReader((out / row["certificates"]).read_text().splitlines()))
        assert all(s["certified"] <= s["attacked"] <= s["clean"] for s in samples)
        proven = [s["clean"] == "1" and float(s["radius"]) >= row["eps"] for s in samples]
        assert sum(proven) / 30 == row["certified"]
        assert lipsense.load(out / row["model"]).classes == ["=zero", "one $_", "two"]
    assert (out / "table.md").read_text() in capsys.readouterr().out
    assert " ± " in (out / "table.md").read_text()
    assert r"8/255" in (out / "table.tex").read_text()
    assert len((out / "table.csv").read_text().splitlines()) == 7
    assert (out / "certified_accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_a_checkpoint_gives_the_same_table_and_a_seed_the_same_model(run, tmp_path):
    first = run("--epochs", 3, "--eps", 0.05)["rows"]
    for again in (
        run("--checkpoint", tmp_path / "out" / "model.safetensors", out="loaded"),
        run("--epochs", 3, "--eps", 0.05, out="retrained"),
    ):
        for row, same in zip(first, again["rows"], strict=True):
            assert {k for k in row if row[k] != same[k]} <= {"certify_seconds", "train_seconds"}


def test_a_stopped_run_resumes_and_other_settings_never_overwrite_it(
    run, monkeypatch, capsys, folder
):
    train, calls = trainer.train, []

    def stop_once(*args, **named):
        calls.append(args[0].task.eps)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return train(*args, **named)

    monkeypatch.setattr(trainer, "train", stop_once)
    options = "--epochs", 1, "--reasoning", "exact", "--eps", 0.1, 0.2
    refused(capsys, run, *options, code=130)
    assert [row["eps"] for row in run(*options)["rows"]] == [0.1, 0.2]
    assert calls == [0.1, 0.2, 0.2]
    assert "differs in its eps" in refused(capsys, run, *options, 0.3)
    next(folder.glob("test/two/*")).unlink()
    assert "differs in its data content" in refused(capsys, run, *options)


def test_soft_rules_train_and_their_exact_bound_is_the_tightest(run, tmp_path):
    rules = tmp_path / "soft.mln"
    rules.write_text(
        'c = {"=zero", "one $_", Two}\nClass(c!)\nRound\nThin\n'
        '3 Round <=> Class("=zero")\n2 Thin <=> Class("one $_")\n1 Round => !Thin'
    )
    _, lagrangian, exact = run("--epochs", 20, "--rules", rules)["rows"]
    assert 0.5 < lagrangian["certified"] <= exact["certified"]


def test_an_attack_that_breaks_a_certificate_stops_the_run(run, monkeypatch, capsys):
    honest = Interval.bounds
    monkeypatch.setattr(Interval, "bounds", lambda self, x, eps: honest(self, x, eps * 0))
    assert "an attack broke sample" in refused(capsys, run, "--epochs", 1, "--eps", 0.45, code=3)


def test_one_groupsort_model_under_radius_and_lirpa(run, lirpa):
    options = "--epochs", 20, "--certifier", "radius", "CROWN", "--reasoning", "exact"
    radius, crown = run(*options, norm="l2")["rows"]
    assert (radius["certifier"], crown["certifier"]) == ("radius", "crown")
    assert (radius["model"], radius["attacked"]) == (crown["model"], crown["attacked"])
    assert radius["certified"] > 0.9
    assert 0 < crown["certified"] <= crown["attacked"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--backend", "groupsort", "linf-dist", "--certifier", "crown"], "crown does not apply"),
        (["--backend", "cnn-smoothing", "--certifier", "radius"], "MajorityVote"),
        (["--backend", "resnet"], "unknown backend"),
        (["--backend", "no.such:module"], "cannot import"),
        (["--eps", "-0.1"], "not a budget"),
        (["--eps", "1/0"], "not a budget"),
        (["--limit", "0"], "not a positive"),
        (["--rules", "missing.mln"], "missing.mln"),
        (["--rules", ROOT / "lipsense/rules/digits.mln"], "needs exactly one atom"),
        (["--checkpoint", ROOT / "README.md"], "cannot load"),
        (["--device", "cuda:99"], "cannot use the device"),
    ],
)
def test_bad_options_stop_before_any_training(run, monkeypatch, capsys, tmp_path, options, cause):
    monkeypatch.delattr(trainer, "train")
    assert cause in refused(capsys, run, *options)
    assert not (tmp_path / "out").exists()


def test_divergence_stops_with_a_message(run, monkeypatch, capsys):
    monkeypatch.setattr(
        "lipsense.backends.linf_dist.LinfDist.loss",
        lambda *_: torch.tensor(math.nan, requires_grad=True),
    )
    assert "diverged" in refused(capsys, run, code=1)


def test_users_text_stays_text():
    row = dict.fromkeys(["clean", "attacked", "certified", "certify_seconds", "samples", "eps"], 1)
    row |= dict.fromkeys(["reasoning", "confidence", "train_seconds"])
    row |= {"backend": r"=a_b|\input{c}%", "certifier": "radius", "norm": "l2"}
    assert r"=a\_b\|\\input{c}%" in tables.accuracies([row]).markdown()
    assert r"=a\_b\textbar{}\textbackslash{}input\{c\}\%" in tables.accuracies([row]).latex()
    assert tables.as_csv(["backend"], [[row["backend"]]]).splitlines()[1].startswith("'=")


def test_imports_are_lazy_and_change_nothing():
    code = """if True:
        import sys, lipsense.cli
        assert "torch" not in sys.modules
        import torch
        state = torch.get_rng_state()
        import lipkernels, lipsense.experiment.runner
        assert torch.equal(state, torch.get_rng_state())
        print(*{"auto_LiRPA", "cupy", "matplotlib", "numba", "pgmpy"} & set(sys.modules))
    """
    assert not subprocess.check_output([sys.executable, "-c", code]).split()


def test_a_checkpoint_is_not_tested_on_its_training_images(run, capsys, tmp_path):
    run("--epochs", 1, "--reasoning", "none")
    options = "--checkpoint", tmp_path / "out" / "model.safetensors", "--validation"
    assert "trained on the test images" in refused(capsys, run, *options, out="again")
