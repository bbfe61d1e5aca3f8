"""The classes that remain possible, and the statements that follow."""

import csv
import io
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import lipsense
from commands import refused
from lipsense import Classifier, KnowledgeBase, Reasoner, cli, rules
from lipsense.certification import PreparedBatch
from lipsense.data import Split, named
from lipsense.reasoning.hierarchy import Hierarchy

CLASSES = ["Cat", "Dog", "Hen", "Car", "Bus"]
TREE = {"Mammal": ["Cat", "Dog"], "Animal": ["Mammal", "Hen"], "Vehicle": ["Car", "Bus"]}
SOFT = "Loud\n1.2 Loud <=> Class(Dog) v Class(Bus)\n"
MEMBERS = {"Kind(Mammal)": {0, 1}, "Kind(Animal)": {0, 1, 2}, "Kind(Vehicle)": {3, 4}}


def model_with(text, hidden=True):
    reasoner = text and Reasoner.for_classes(KnowledgeBase.parse(text), CLASSES)
    outputs = len(reasoner.kb.sensors) if reasoner else 5
    body = [nn.Linear(2, 8), nn.ReLU()] * hidden
    network = nn.Sequential(*body, nn.Linear(8 if hidden else 2, outputs)).double()
    network[-1].weight.data *= 6
    return Classifier(network, reasoner or None, classes=CLASSES)


def reached(model, x, norm, eps):
    """Boolean [batch, classes]: the predictions on a grid over each ball."""
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 15).double()] * 2)
    grid = grid if norm == "linf" else grid / grid.norm(dim=1, keepdim=True).clamp_min(1)
    answers = model.predict((x[:, None] + eps * grid).flatten(0, 1)).view(len(x), -1)
    return nn.functional.one_hot(answers, 5).any(1)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("text", [None, rules.hierarchy(TREE), rules.hierarchy(TREE) + SOFT])
def test_no_input_leaves_the_set(text, norm):
    model, x = model_with(text), 2 * torch.randn(80, 2).double()
    found = lipsense.possible_classes(model, x, norm, 0.3)
    assert not (reached(model, x, norm, 0.3) & ~found.possible).any()
    assert not lipsense.pgd(model, x, found.possible, norm, 0.3, restarts=2, steps=10)[1].any()
    sizes = found.possible.sum(1)
    assert ((sizes > 1) & (sizes < 5)).sum() > 5
    assert torch.equal(sizes == 1, lipsense.certify(model, x, norm, 0.3, search=False).certified)


def test_the_grid_and_the_attack_both_catch_a_set_that_is_too_small():
    model, x = model_with(rules.hierarchy(TREE), hidden=False), torch.randn(200, 2).double()
    small = lipsense.possible_classes(model, x, eps=0.15).possible
    escapes = (reached(model, x, "linf", 0.3) & ~small).any(1)
    points, fooled = lipsense.pgd(model, x, small, eps=0.3)
    assert (escapes & (small.sum(1) > 1)).any()
    assert (fooled & escapes).sum() >= 0.95 * escapes.sum()
    assert not small.gather(1, model.predict(points)[:, None])[fooled].any()


def test_a_class_is_ruled_out_by_one_that_is_not_predicted():
    network = nn.Linear(1, 3).double()
    network.weight.data[:, 0], network.bias.data[:] = (
        torch.tensor([0, 1, 1]),
        torch.tensor([1, 0, -1]),
    )
    found = lipsense.possible_classes(Classifier(network), torch.zeros(1, 1).double(), eps=10)
    assert (found.possible.tolist(), found.statement) == ([[True, True, False]], [None])


def test_a_tie_rules_nothing_out():
    found = lipsense.possible_classes(Classifier(nn.Identity()), torch.tensor([[1.0, 1, 0]]))
    assert found.possible.tolist() == [[True, True, False]]


def test_statements_for_every_set():
    hierarchy = model_with(rules.hierarchy(TREE) + SOFT).hierarchy(5)
    sets = torch.tensor(list(itertools.product([False, True], repeat=5))[1:])
    found = zip(sets, hierarchy.holding(sets), hierarchy.finest(sets), strict=True)
    for row, holds, finest in found:
        classes = set(row.nonzero()[:, 0].tolist())
        true = [atom for atom, members in MEMBERS.items() if classes <= members]
        assert set(itertools.compress(hierarchy.atoms, holds)) == set(true)
        assert finest == (CLASSES[min(classes)] if len(classes) == 1 else next(iter(true), None))
    families = [set(row.nonzero()[:, 0].tolist()) for row in hierarchy.families]
    assert families == [{0, 1}, {0, 1}, {0, 1, 2}, {3, 4}, {3, 4}]


def test_the_shipped_road_signs():
    images = Split(torch.zeros(1, 3, 4, 4), torch.zeros(1).long())
    data = named.with_known_defaults("signs", images, images, sorted(named._GTSRB))
    reasoner = rules.reasoner_for(data.classes, data.rules)
    hierarchy = Hierarchy(reasoner, data.classes)
    assert reasoner.linear and len(reasoner.kb.sensors) == 43 + 5 + 4
    assert sorted(hierarchy.families.unique(dim=0).sum(1).tolist()) == [3, 4, 5, 8, 8, 15]
    for predicate in "Shape", "Colour":  # each sign has exactly one
        own = [atom.startswith(predicate) for atom in hierarchy.atoms]
        assert (hierarchy.members[own].sum(0) == 1).all()
    unsure = torch.tensor([[name in ("speed limit 30", "speed limit 80") for name in data.classes]])
    assert hierarchy.finest(unsure) == ["Kind(SpeedLimit)"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = model_with(rules.hierarchy(TREE), hidden=False), torch.randn(60, 2).double()
    y = model.predict(x + 0.3 * torch.randn_like(x))
    lipsense.save(model, "m")
    np.savez("d.npz", x=x.numpy(), y=y.numpy(), classes=CLASSES)
    return lipsense.possible_classes(model, x, eps=0.4), y


def test_predict_and_the_report_agree_with_python(stored, capsys):
    found, y = stored
    cli.main(["predict", "m", "d.npz", "--eps", "0.4", "--csv"])
    lines = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    listed = ["; ".join(itertools.compress(CLASSES, row)) for row in found.possible]
    assert [line["possible"] for line in lines] == listed
    assert [line["statement"] or None for line in lines] == found.statement
    assert set(found.statement) & set(MEMBERS)

    cli.main(["certify", "m", "d.npz", "--eps", "0.4", "--reasoning", "exact", "--out", "out"])
    assert "family certified 0.4" in capsys.readouterr().out
    (row,) = json.loads(Path("out/results.json").read_text())["rows"]
    families = [{0, 1}, {0, 1}, {0, 1, 2}, {3, 4}, {3, 4}]
    sets = [set(each.nonzero()[:, 0].tolist()) for each in found.possible]
    within = [each <= families[label] for each, label in zip(sets, y, strict=True)]
    assert row["certified"] < row["family_certified"] == np.mean(within)
    assert row["family_certified"] <= row["family_attacked"] < row["family_clean"]
    assert row["possible_classes"] == np.mean(list(map(len, sets)))
    samples = csv.DictReader(Path("out", row["certificates"]).read_text().splitlines())
    assert [set(map(int, line["possible"].split())) for line in samples] == sets


def test_a_run_stops_if_an_attack_leaves_the_set(stored, capsys, monkeypatch):
    honest = PreparedBatch.possible
    monkeypatch.setattr(PreparedBatch, "possible", lambda self, eps, _: honest(self, eps / 3))
    command = ["certify", "m", "d.npz", "--eps", "0.4", "--reasoning", "exact"]
    assert "proven impossible" in refused(capsys, cli.main, command, code=3)
