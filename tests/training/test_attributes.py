"""Attribute labels, sensors that mean their names, and classes that attributes define."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import lipsense
from lipsense import InputError, KnowledgeBase, Reasoner, cli, rules
from lipsense.data import load_dataset
from lipsense.reasoning.attributes import Attributes
from lipsense.training.objective import Objective

CHECKPOINTS = Path(__file__).parents[2] / "experiments/checkpoints"
ANIMALS = {"Cat": [], "Horse": ["Hooves"], "Tiger": ["Stripes"], "Zebra": ["Hooves", "Stripes"]}
ZOO = {"Wasp": ["Stripes"], "Bongo": ["Hooves", "Stripes", "Horns"], "Cow": ["Hooves", "Horns"]}
ZOO |= {"Snail": ["Stripes", "Horns"], "Rhino": ["Horns"]} | ANIMALS


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predicted(capsys, *options):
    capsys.readouterr()
    cli.main(["predict", *map(str, options), "--csv"])
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_a_table_has_truth_values_names_and_gaps():
    lines = ["1,yes,Red; white,a", "2,FALSE,blue,a", "3,,red|blue,b", "4,1.0,NA,b"]
    Path("t.csv").write_text("\n".join(["u,fur,colour,label", *lines]))
    data = load_dataset("t.csv", attributes=["FUR", "colour"])
    assert data.layout.features == ["u"]
    assert data.attributes == ["fur", "colour(blue)", "colour(red)", "colour(white)"]
    expected = [[1, -1, 1, 1], [-1, 1, -1, -1], [0, 1, 1, -1], [1, 0, 0, 0]]
    for split in data.train, data.test:
        assert split.attributes.tolist() == [expected[int(u) - 1] for u in split.x[:, 0]]
    with pytest.raises(InputError, match="is the label or a feature"):
        load_dataset("t.csv", attributes=["label", "colour"])
    Path("t.csv").write_text("u,fur,label\n1,0.5,a\n2,1,b")
    with pytest.raises(InputError, match="must be TRUE, FALSE or a name"):
        load_dataset("t.csv", attributes=["fur"])


def test_arrays_and_torch_data_sets():
    x, y = np.arange(4.0)[:, None], np.array([0, 0, 1, 1])
    values = np.array([[1, 0], [0, 1], [1, 1], [np.nan, 0]])
    np.savez("d.npz", x=x, y=y, attributes=values, attribute_names=["a", "b"])
    triples = torch.utils.data.TensorDataset(*map(torch.tensor, (x, y, values)))
    triples.attribute_names = ["a", "b"]
    for data in map(load_dataset, ["d.npz", triples]):
        assert data.attributes == ["a", "b"]
        assert data.whole.attributes.tolist() == [[1, -1], [-1, 1], [1, 1], [0, -1]]
    for bad, cause in (2 * values, "1, 0, or NaN"), (values[:3], "3 rows"), (x, "its 2 attribute"):
        np.savez("d.npz", x=x, y=y, attributes=bad, attribute_names=["a", "b"])
        with pytest.raises(InputError, match=cause):
            load_dataset("d.npz")


def test_images_take_theirs_from_a_table():
    for shade, name in enumerate(["a/1.png", "a/2.png", "b/1.png", "b/2.png"]):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), shade).save(Path("set", name))
    Path("t.csv").write_text("file,dark\nb\\1.png,0\na/1.png,1\n./a/2.png,TRUE\n")
    data = load_dataset("set", attributes=["t.csv"])
    assert data.whole.attributes[:, 0].tolist() == [1, 1, -1, 0]
    Path("t.csv").write_text("file,dark\na/1.png,1\na/3.png,1\n")
    with pytest.raises(InputError, match=r"line 3.*no file 'a/3.png'"):
        load_dataset("set", attributes=["t.csv"])


def test_what_a_class_implies():
    text = rules.one_of(["A", "B"]) + "c = {X, Y, Z}\nColour(c!)\nFur\nWet\n"
    kb = KnowledgeBase.parse(text + "Class(A) => Fur.\n2 Wet <=> Class(B)")
    attributes = Attributes(Reasoner.for_classes(kb, "AB"), ["fur"])
    assert attributes.atoms == ["Colour(X)", "Colour(Y)", "Colour(Z)", "Fur", "Wet"]
    assert attributes.implied.tolist() == [[0, 0, 0, 1, -1], [0, 0, 0, 0, 1]]
    values = attributes.values(torch.tensor([0, 0, 1, 1]), np.array([[0], [-1], [1], [1]], np.int8))
    assert values[:, 3].tolist() == [1, -1, 1, 1]
    found = attributes.accuracies(torch.ones(4, 7), values)
    assert found.keys() == {"Fur", "Wet"}
    assert found["Fur"] == {"accuracy": 0.75, "balanced": 0.5, "majority": 0.75}


def test_a_fixed_weight_gets_no_gradient():
    kb = KnowledgeBase.parse(rules.one_of(["A", "B"]) + "@1 Class(A)\n1 Class(B)")
    objective = Objective(Reasoner.for_classes(kb, "AB"), torch.device("cpu"), learn=True)
    objective(torch.tensor([0]), torch.zeros(1, 2)).offset.sum().backward()
    assert objective.weights.grad.tolist() == [0, -1]


def test_sensors_learn_labels_that_the_class_does_not_give(capsys):
    x = np.random.default_rng(0).normal(size=(500, 3))
    values = np.stack([x[:, 1] > 0, x[:, 2] > 0.8], 1)
    np.savez("d.npz", x=x, y=x[:, 0] > 0, attributes=values, attribute_names=["Up", "far out"])
    cli.main(["train", "d.npz", "--epochs", "40", "--eps", "0.02", "--out", "out"])
    assert 'Has("far out")' in capsys.readouterr().out
    (row,) = json.loads(Path("out/results.json").read_text())["rows"]
    assert row["certified"] > 0.85
    table = list(csv.DictReader(Path("out/attribute_accuracy.csv").read_text().splitlines()))
    assert {line["attribute"]: float(line["accuracy"]) for line in table} == row[
        "attribute_accuracy"
    ]
    lines = predicted(capsys, "out/model.safetensors", "d.npz")
    said = [[atom in line["attributes"] for atom in ("Has(Up)", "far out")] for line in lines]
    assert (said == values).mean(0).min() > 0.93
    assert min(row["attribute_balanced"].values()) > 0.9


def animals(kinds, count):
    y = np.resize(kinds, count)
    traits = np.array([[t in ZOO[name] for t in ("Hooves", "Stripes", "Horns")] for name in y])
    return traits + 0.12 * np.random.default_rng(count).normal(size=traits.shape), y


@pytest.mark.parametrize("tested", [8, 9], ids=["in the rules alone", "in the test set"])
def test_a_class_without_samples(capsys, tested):
    parts = *animals(list(ZOO)[:8], 300), *animals(list(ZOO)[:tested], 60)
    np.savez("d.npz", **dict(zip(["x_train", "y_train", "x_test", "y_test"], parts, strict=True)))
    Path("r.mln").write_text(rules.class_attributes(ZOO))
    model = lipsense.train("d.npz", rules="r.mln", eps=0.05, epochs=50)
    assert [atom for atom in model.reasoner.kb.sensors if "Class" in atom] == [
        "Class(Wasp)",  # its attributes are a tiger's
        "Class(Tiger)",
    ]
    lipsense.save(model, "m")
    np.save("zebras.npy", animals(["Zebra"], 200)[0])
    lines = predicted(capsys, "m", "zebras.npy")
    found = [line["certified"] for line in lines if line["class"] == "Zebra"]
    assert len(found) > 150
    assert found.count("1") > 80
    assert "Has(" in lines[0]["rules"]


def test_a_distance_network_finds_the_threshold_of_a_rare_attribute():
    x = np.random.default_rng(0).uniform(size=(600, 2))
    np.savez("d.npz", x=x, y=x[:, 0] > 0.5, attributes=x[:, 1:] > 0.85, attribute_names=["Top"])
    model = lipsense.train("d.npz", backend="linf-dist", eps=0.02, epochs=25)
    assert np.mean((model.logits(torch.tensor(x))[:, 2] > 0).numpy() == (x[:, 1] > 0.85)) > 0.93


def test_an_older_checkpoint_cites_no_sensor_that_was_never_measured(capsys, digits):
    np.save("x.npy", digits.test.x[::100].numpy())
    lines = predicted(capsys, CHECKPOINTS / "mnist-l2-1.58.safetensors", "x.npy")
    assert [line["class"] for line in lines] == list(map(str, range(10)))
    assert {line["rules"] + line["attributes"] for line in lines} == {""}


def test_only_accurate_sensors_are_cited(capsys):
    reasoner = Reasoner.for_classes(
        KnowledgeBase.parse(rules.class_attributes(ANIMALS)), [*ANIMALS]
    )
    measured = {"dataset": "zoo", "attribute_accuracy": {"Has(Hooves)": 0.6, "Has(Stripes)": 0.95}}
    model = lipsense.Classifier(torch.nn.Identity(), reasoner, classes=ANIMALS, settings=measured)
    lipsense.save(model, "m")
    np.save("x.npy", [[0.0, 0, 0, 0, 1, 3], [0, 0, 0, 0, 3, 1]])
    by_hooves, by_stripes = predicted(capsys, "m", "x.npy")
    assert (by_hooves["rules"], by_hooves["attributes"]) == ("", "Has(Stripes)")
    assert "(+1.0): Has(Stripes) <=>" in by_stripes["rules"]
