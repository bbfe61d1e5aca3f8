"""The studies of reasoning, and the options that shape it, from the command line."""

import json

import pytest

import lipsense
from commands import refused
from lipsense import cli
from lipsense.experiment.studies import attacked, controls

CLASSES = 'c = {"=zero", "one $_", Two}\nClass(c!)\nRound\nThin\n'
HARD = CLASSES + 'Round <=> Class("=zero").\nThin <=> Class("one $_").\n'


@pytest.fixture
def run(tmp_path, folder):
    def call(name, *options, rules=HARD):
        (tmp_path / "rules.mln").write_text(rules)
        if name != "codes":
            options += "--dataset", folder, "--rules", tmp_path / "rules.mln"
        script = cli.experiment if name in ("linf", "l2") else cli.study
        script(name, "", list(map(str, [*options, "--out", tmp_path / "out"])))
        return json.loads((tmp_path / "out/results.json").read_text())["rows"]

    return call


def test_a_check_digit_raises_certified_accuracy(run):
    options = "--backend", "groupsort", "--norm", "l2", "--eps", 0.3, "--epochs", 10
    none, luhn = run("codes", *options, "--length", 8, "--strings", 200, "--limit", 300)
    assert (none["rule"], luhn["rule"], luhn["samples"]) == ("none", "Luhn", 200)
    assert 0.1 < none["certified"] < luhn["certified"] - 0.1
    assert luhn["certified"] <= luhn["attacked"] <= luhn["clean"]


def test_poison_costs_accuracy_and_never_beats_the_guarantee(run, monkeypatch, tmp_path):
    monkeypatch.setattr(attacked, "_POOL", 1000)
    rows = run(
        "attacked", "--backend", "groupsort", "--epochs", 60, "--code", "hadamard", "--poison", 1
    )
    assert [(r["poisoned"], r["masking"]) for r in rows[:3]] == [(0, "off"), (0, "on"), (1, "off")]
    assert rows[0]["defence"] > 1.6 > 1 > rows[-1]["defence"]
    assert rows[0]["guaranteed"] == rows[0]["certified"] > 0.7
    assert rows[2]["flagged"] > rows[0]["flagged"]
    assert (tmp_path / "out/figure2.png").exists()


@pytest.mark.parametrize(("backend", "norm"), [("linf-dist", "linf"), ("groupsort", "l2")])
def test_every_control_learns(run, backend, norm):
    rows = run("controls", "--backend", backend, "--norm", norm, "--epochs", 60, "--eps", 0.05)
    assert tuple(row["control"] for row in rows) == controls.CONTROLS
    assert min(row["certified"] for row in rows) > 0.6


def test_a_study_without_attributes_is_refused(run, capsys):
    assert "attributes" in refused(capsys, run, "controls", rules=CLASSES)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_regions_and_the_most_probable_world(run, norm, tmp_path):
    rows = run(norm, "--regions", "2x1", "--decision", "world", "--epochs", 60, "--eps", 0.05)
    assert min(row["certified"] for row in rows) > 0.6
    model = lipsense.load(tmp_path / "out/model.safetensors")
    assert (len(model.network[0].windows), model.reasoner.decision) == (2, "world")


def test_joint_training_undoes_a_harmful_weight(run, tmp_path):
    options = "--learn-weights", "--epochs", 100, "--eps", 0.05, "--reasoning", "exact"
    (row,) = run("linf", *options, rules=CLASSES + '4 Class(Two)\n1 Round <=> Class("=zero")')
    assert lipsense.load(tmp_path / "out/model.safetensors").reasoner.kb.weights[0] < 3.8
    assert row["certified"] > 0.6
