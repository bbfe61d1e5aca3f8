"""The `lipsense` command, as someone with their own files uses it."""

import csv
import json
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lipsense
from commands import refused
from lipsense import cli

OWN = """
import torch
class Net(torch.nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.one, self.two = torch.nn.Linear(3, 8), torch.nn.Linear(8, outputs)
    def forward(self, x):
        return self.two(self.one(x).relu()).softmax(1)
def wider():
    return Net(3)
def distances():
    from lipsense.layers import LinfDistance
    return torch.nn.Sequential(LinfDistance(3, 8), Net().two)
"""


def write_table(path, count=300, seed=0):
    """A rare class that one feature gives away, beside two in other units that say nothing."""
    rng = np.random.default_rng(seed)
    rare = np.arange(count) % 15 == 0
    columns = rng.normal(rare * 12, 1) * 1e-3, rng.normal(0, 1e4, count), rng.normal(5, 1, count)
    lines = zip(*columns, np.where(rare, "=1+1", "[a]_&"), strict=True)
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([["dose", "income", "age", "kind"], *lines])


def main(*options):
    cli.main(list(map(str, options)))


def rows_in(folder):
    return json.loads(Path(folder, "results.json").read_text())["rows"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    write_table(folder / "t.csv")
    write_table(folder / "new.csv", 45, seed=1)
    (folder / "own_models.py").write_text(OWN)
    main("train", folder / "t.csv", "--label", "kind", "--out", folder / "run")
    return folder


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.syspath_prepend(home)


def predicted(capsys, *options):
    capsys.readouterr()
    main("predict", *options, "--csv")
    return list(csv.DictReader(capsys.readouterr().out.splitlines()))


def test_the_rare_class_is_learned_and_names_stay_text():
    (row,) = rows_in("run")
    assert (row["samples"], row["unit"]) == (60, "std")
    rare, common, _ = csv.DictReader(Path("run/classes.csv").read_text().splitlines())
    assert (rare["class"], common["class"]) == ("'=1+1", "[a]_&")
    assert min(float(rare["certified"]), float(common["certified"])) > 0.7
    assert r"{}[a]\_\&" in Path("run/classes.tex").read_text()


def test_certify_keeps_to_held_out_rows_of_the_training_file(tmp_path, capsys):
    for data, samples in ("t.csv", 60), ("new.csv", 45):
        main("certify", "run/model.safetensors", data, "--out", tmp_path / data)
        assert rows_in(tmp_path / data)[0]["samples"] == samples
    assert rows_in(tmp_path / "t.csv")[0]["certified"] == rows_in("run")[0]["certified"]
    (tmp_path / "grown").mkdir()
    write_table(tmp_path / "grown/t.csv", 301)
    assert "has changed" in refused(
        capsys, main, "certify", "run/model.safetensors", tmp_path / "grown/t.csv"
    )


def test_predictions_hold_within_their_radius_whatever_the_column_order(capsys, tmp_path):
    lines = predicted(capsys, "run/model.safetensors", "new.csv")
    cells = list(csv.reader(Path("new.csv").read_text().splitlines()))
    (tmp_path / "turned.csv").write_text("\n".join(",".join(line[2::-1]) for line in cells))
    assert predicted(capsys, "run/model.safetensors", tmp_path / "turned.csv") == lines
    model = lipsense.load("run/model.safetensors")
    x = torch.tensor(np.array(cells)[1:, :3].astype(float))
    reach = torch.tensor([[float(line["radius"])] for line in lines]) * torch.tensor(
        model.settings["units"]
    )
    for corner in torch.cartesian_prod(*[torch.tensor([-0.9999, 0.9999])] * 3):
        names = [model.classes[y] for y in model(x + corner * reach).argmax(1)]
        assert names == [line["class"].lstrip("'") for line in lines]


def test_budgets_in_the_features_own_units(capsys, tmp_path):
    (tmp_path / "b.csv").write_text("dose,income,age\n0.0002,0,0.5\n")
    main(
        "certify",
        "run/model.safetensors",
        "new.csv",
        "--budgets",
        tmp_path / "b.csv",
        "--out",
        tmp_path,
    )
    (row,) = rows_in(tmp_path)
    assert (row["eps"], row["unit"]) == (1, "budgets")
    assert row["certified"] > 0.7


def test_predict_names_the_rule_that_decided(capsys, tmp_path):
    rules = "c = {A, B}\nClass(c!)\nWet\nLoud\nWet <=> Class(B).\n1.5 Class(A)\n0.5 Loud"
    reasoner = lipsense.Reasoner.for_classes(lipsense.KnowledgeBase.parse(rules), ["A", "B"])
    model = lipsense.Classifier(torch.nn.Identity(), reasoner, classes=["A", "B"])
    lipsense.save(model, tmp_path / "m")
    np.save(tmp_path / "x.npy", [[1.0, 0, 4, 0], [0, 1, 0, 0]])
    wet, prior = predicted(capsys, tmp_path / "m", tmp_path / "x.npy")
    assert (wet["class"], wet["rules"]) == ("B", "line 5 (+4.0): Wet <=> Class(B).")
    assert (prior["class"], prior["rules"]) == ("A", "line 6 (+1.5): 1.5 Class(A)")


def test_predict_reads_images_and_folders(folder, capsys, tmp_path):
    main("train", folder, "--epochs", 10, "--out", tmp_path / "out")
    files = folder / "test/two", min(folder.glob("test/=zero/*"))
    lines = predicted(capsys, tmp_path / "out/model.safetensors", *files)
    assert [line["class"] for line in lines].count("two") >= 8
    assert (len(lines), lines[-1]["class"]) == (11, "'=zero")


def test_a_plain_module_under_lirpa_and_as_a_sensor(lirpa, tmp_path):
    import own_models

    net, x = own_models.Net(), torch.randn(200, 3)
    net.two.bias.data -= net.two(net.one(x).relu()).mean(0)
    torch.save(net.state_dict(), tmp_path / "w.pt")
    np.savez(tmp_path / "d.npz", x=x, y=net(x).argmax(1))
    options = tmp_path / "d.npz", "--eps", 0.05, "--out"
    main("certify", "own_models:Net", "--weights", tmp_path / "w.pt", *options, tmp_path / "a")
    (row,) = rows_in(tmp_path / "a")
    assert (row["certifier"], row["samples"], row["clean"]) == ("interval+crown", 200, 1)
    assert 0.5 < row["certified"] <= row["attacked"] < 1
    (tmp_path / "r.mln").write_text("c = {0, 1}\nClass(c!)\nOdd\n2 Odd <=> Class(1)")
    main("certify", "own_models:wider", "--rules", tmp_path / "r.mln", *options, tmp_path / "b")
    assert [row["reasoning"] for row in rows_in(tmp_path / "b")] == [None, "lagrangian", "exact"]
    torch.save(own_models.distances().state_dict(), tmp_path / "w.pt")
    main(
        "certify", "own_models:distances", "--weights", tmp_path / "w.pt", *options, tmp_path / "c"
    )
    assert rows_in(tmp_path / "c")[0]["certifier"] == "interval"


def test_a_settings_file_with_paths_of_its_own(tmp_path, home, monkeypatch):
    text = 'dataset = "t.csv"\nlabel = "kind"\neps = ["8/255", 0.2]\nepochs = 9\nvalidation = true'
    (home / "s.toml").write_text(text)
    monkeypatch.chdir(tmp_path)
    main("train", "--config", home / "s.toml", "--epochs", 2, "--out", "out")
    assert [(row["eps"], round(row["epochs"])) for row in rows_in("out")] == [
        (8 / 255, 2),
        (0.2, 2),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("esp = 1", "esp is not one of"),
        ("eps = -1", "not a budget"),
        ("eps = ", "line 1|end of document"),
        ("validation = 'no'", "cannot be 'no'"),
        ("preset = 'huge'", "invalid choice"),
        ("epochs = [1, 2]", "2 values"),
    ],
)
def test_a_bad_settings_file(tmp_path, capsys, text, cause):
    (tmp_path / "s.toml").write_text(text)
    message = refused(capsys, main, "train", "--config", tmp_path / "s.toml")
    assert any(part in message for part in cause.split("|"))


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("certify run/model.safetensors new.csv --eps -1", "not a budget"),
        ("certify run/model.safetensors unknown.csv", "unknown label 'c'"),
        ("certify run/model.safetensors", "name the data"),
        ("certify t.csv new.csv", "cannot load t.csv"),
        ("certify own_models:Net new.csv --label kind", "--weights"),
        ("certify own_models:Net new.csv --label kind --weights trap.pt", "only tensors"),
        ("predict run/model.safetensors narrow.csv", "no column 'income'"),
        ("predict run/model.safetensors wide.npy", "shape [batch, 3]"),
        ("train empty", "no images"),
        ("train t.csv --label dose --ignore kind", "one sample a class"),
        ("train t.csv --label kind --domain 0 1", "outside the model's range"),
        ("export run/model.safetensors t.csv", "exists already"),
        ("fit", "not one of the commands"),
    ],
)
def test_bad_input_gets_one_line(capsys, options, cause):
    Path("empty").mkdir(exist_ok=True)
    Path("unknown.csv").write_text("dose,income,age,kind\n1,2,3,c")
    Path("narrow.csv").write_text("dose,age\n1,2")
    np.save("wide.npy", np.ones((2, 4)))
    torch.save(Trap(), "trap.pt")
    message = refused(capsys, main, *options.split())
    assert cause in message
    assert message.count("\n") == 1
    assert not Path("sprung").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA is a cap only on Linux")
@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("A\n1 " + "!(" * 10_000 + "A" + ")" * 10_000, "nested"),
        ("t = {1, ..., 100}\nP(t)\n1 P(a) ^ P(b) ^ P(c) ^ P(d) ^ P(e) => P(f)", "10^13 literals"),
    ],
    ids=["deep", "wide"],
)
def test_absurd_rules_are_refused_under_a_memory_cap(tmp_path, rules, cause):
    (tmp_path / "r.mln").write_text(rules)
    done = subprocess.run(
        [sys.executable, "-m", "lipsense", "reason", tmp_path / "r.mln"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (4 << 30,) * 2),
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert cause in done.stderr


def test_help_never_waits_for_torch():
    code = """if True:
        import contextlib, sys
        from lipsense import cli
        for command in cli._COMMANDS:
            with contextlib.suppress(SystemExit):
                cli.main([command, "--help"])
        assert not {"torch", "numpy"} & set(sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).count("usage:") == 7


def test_the_training_table_cannot_come_back_in_disguise(tmp_path, capsys):
    (copy := tmp_path / "copy.csv").write_bytes(Path("t.csv").read_bytes())
    assert "trained on" in refused(
        capsys, main, "certify", "run/model.safetensors", copy, "--validation"
    )
    options = "train", copy, "--label", "kind", "--epochs", 1, "--out", tmp_path / "out"
    main(*options)
    copy.write_text(copy.read_text().replace("dose,income", "income,dose"))
    assert "differs in its columns" in refused(capsys, main, *options)


def test_a_models_standard_deviations_are_its_own(tmp_path):
    main("certify", "run/model.safetensors", "new.csv", "--budgets", "std", "--out", tmp_path)
    used = json.loads((tmp_path / "results.json").read_text())["run"]["inputs"]["units"]
    assert used == lipsense.load("run/model.safetensors").settings["units"]


def test_images_are_refused_where_their_radius_would_mislead(folder, tmp_path, capsys):
    image = min(folder.glob("test/two/*"))
    for settings, shape, cause in (
        ({"layout": {"pixels": False}}, (1, 16, 16), "own scale"),
        ({"norm": "l2"}, (1, 16, 16), "16 x 16"),
        ({"norm": "l2"}, (3, 8, 8), "one is grey"),
    ):
        net = torch.nn.Flatten(), torch.nn.Linear(torch.Size(shape).numel(), 2)
        model = lipsense.Classifier(torch.nn.Sequential(*net), input_shape=shape, settings=settings)
        lipsense.save(model, tmp_path / "m")
        assert cause in refused(capsys, main, "predict", tmp_path / "m", image)
