"""One model at several budgets, and the sensing-reasoning paper's tables that are built on it."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lipsense
from commands import refused
from lipsense import cli
from lipsense.experiment import runner
from lipsense.experiment.reports import write_report
from lipsense.experiment.studies import paper_tables
from lipsense.experiment.studies.settings import TableSettings
from lipsense.training import trainer

L2 = "--norm", "l2", "--epochs", 10, "--eps", 0.2, 1.5


@pytest.fixture
def train(folder, tmp_path):
    def call(out, *options):
        cli.main(list(map(str, ["train", folder, *options, "--out", tmp_path / out])))
        return json.loads((tmp_path / out / "results.json").read_text())["rows"]

    return call


def radii(folder, row):
    lines = csv.DictReader((folder / row["certificates"]).read_text().splitlines())
    return [float(line["radius"]) for line in lines]


def test_each_backend_has_one_model_and_its_own_radii(train, tmp_path):
    options = "--backend", "groupsort", "orthogonal", "--train-eps", 0.5
    rows, out = train("out", *L2, *options), tmp_path / "out"
    assert (len(rows), len(list(out.glob("model*")))) == (4, 2)
    assert len({tuple(radii(out, row)) for row in rows}) == 2
    for row in rows:
        assert lipsense.load(out / row["model"]).settings["eps"] == 0.5
    assert (out / "table.md").read_text().count("groupsort") == 1


def test_eps_only_certifies_the_same_samples_and_claims_no_radii(train, tmp_path):
    whole = train("whole", *L2, "--train-eps", 0.5)
    only = train("only", *L2, "--train-eps", 0.5, "--eps-only")
    assert only[0]["certified"] > only[1]["certified"]
    for first, second in zip(whole, only, strict=True):
        eps = first["eps"]
        expected = [eps * (radius >= eps) for radius in radii(tmp_path / "whole", first)]
        assert radii(tmp_path / "only", second) == pytest.approx(expected, rel=1e-4)
        assert second["average_radius"] is None
    assert "| ACR" not in " ".join((tmp_path / "only/table.md").read_text().split())


def test_eps_only_covers_files_that_are_enlarged(train):
    options = "--norm", "l2", "--epochs", 10, "--eps", 0.05, "--size", 16
    (whole,), (only,) = train("whole", *options), train("only", *options, "--eps-only")
    assert only["certified"] == whole["certified"] > 0.5


def test_a_report_keeps_two_trainings_apart(train, tmp_path):
    for out, eps in ("first", 0.1), ("second", 0.3):
        train(out, "--norm", "l2", "--epochs", 1, "--train-eps", 0.5, "--eps", eps)
    text = write_report([tmp_path / "first", tmp_path / "second"], tmp_path / "both")
    assert "groupsort (first)" in text
    assert "groupsort (second)" in text


def test_timed_training_resumes_only_on_its_own_hardware(train, monkeypatch, capsys):
    train("out", "--norm", "l2", "--seconds", 0.05)
    monkeypatch.setattr(runner, "describe", lambda device: "a quicker machine")
    assert "hardware" in refused(capsys, train, "out", "--norm", "l2", "--seconds", 0.05)


def test_a_checkpoint_has_no_training_budget(train, folder, tmp_path, capsys):
    train("out", "--norm", "l2", "--epochs", 1)
    options = ["--checkpoint", str(tmp_path / "out/model.safetensors"), "--train-eps", "0.1"]
    options += ["--dataset", str(folder)]
    assert "--train-eps" in refused(capsys, cli.experiment, "l2", "", options)


def test_the_tables_compare_on_the_same_images_and_resume(lirpa, digits, tmp_path, monkeypatch):
    train, test = digits.train[::10], digits.test[::25]
    parts = {"x_train": train.x, "y_train": train.y, "x_test": test.x, "y_test": test.y}
    np.savez(tmp_path / "few.npz", **{name: part.numpy() for name, part in parts.items()})
    monkeypatch.setattr(paper_tables, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(paper_tables, "_SLOW_IMAGES", 10)
    monkeypatch.setattr(paper_tables, "_WARM_UP_SAMPLES", 100)
    options = TableSettings(
        mnist=str(tmp_path / "few.npz"),
        tables=[1],
        figure=False,
        backend=["cnn-crown-ibp", "groupsort"],
        seconds=0.3,
        out=tmp_path / "out",
    )
    text = paper_tables.run(options)
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    head, _, *lines = filter(None, lines)
    assert [line[:2] for line in lines] == [
        ["cnn-crown-ibp", "10"],
        ["groupsort", "10"],
        ["groupsort", "40"],
    ]
    model = lipsense.load(tmp_path / "out/table1/groupsort_0.25/model.safetensors")
    cert = lipsense.certify(model, test.x, "l2", 0.25)
    proven = (cert.certified & (cert.prediction == test.y)).double()
    for line, rows in zip(lines[1:], (test.spread_sample(10), torch.arange(40)), strict=True):
        assert line[head.index("certified 0.25")] == f"{100 * proven[rows].mean():.1f}"

    monkeypatch.setattr(trainer, "train", lambda *_, **__: pytest.fail("trained again"))
    assert paper_tables.run(options) == text


def test_more_jobs_than_cores_are_refused():
    with pytest.raises(lipsense.InputError, match="would share"):
        paper_tables.run(TableSettings(jobs=torch.get_num_threads() + 1))
