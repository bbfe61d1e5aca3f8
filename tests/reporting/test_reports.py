"""The table of models and radii, merged runs, and counter-examples."""

import csv
import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import lipsense
from commands import refused
from lipsense import cli
from lipsense.experiment.reports import read_run
from lipsense.reporting.comparison import comparisons, labels
from lipsense.reporting.counterexamples import Counterexamples
from lipsense.reporting.overview import overview, wilson_interval
from lipsense.reporting.styles import COLOURS, line_style

RELEASED = Path(__file__).parents[1] / "released/results"


def main(command):
    cli.main(command.split())


def made_up(*models, checkpoint=None, epochs=1, **inputs):
    """A run from (fields, radii) pairs. A negative radius stands for a wrong answer."""
    rows, samples = [], {}
    for fields, radii in models:
        radii, name = np.array(radii, float), str(len(rows))
        row = {"backend": "net", "certifier": "interval", "reasoning": None, "norm": "linf"}
        row |= {"eps": 0.1, "seed": 0, "unit": None, "confidence": None} | fields
        clean, certified = np.mean(radii >= 0), np.mean(radii >= row["eps"])
        row |= {"clean": clean, "attacked": clean, "certified": certified}
        rows.append(row | {"samples": len(radii), "certificates": name})
        columns = [np.abs(radii), radii >= 0, np.arange(len(radii))]
        samples[name] = np.rec.fromarrays(columns, names="radius,clean,label")
    run = {"data": "d", "settings": {"checkpoint": checkpoint, "epochs": epochs}, "inputs": inputs}
    return SimpleNamespace(run=run, rows=rows, samples=lambda row: samples[row["certificates"]])


def table_of(**runs):
    (comparison,) = comparisons(runs)
    return overview(comparison)


@pytest.mark.parametrize(("hits", "count"), [(0, 10), (3, 4), (973, 1000), (50, 50)])
def test_the_confidence_interval(hits, count):
    expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert wilson_interval(hits / count, count) == pytest.approx(tuple(expected), abs=1e-12)


def test_one_model_at_four_radii_is_one_row_for_each_bound_that_differs():
    radii = {"exact": [0.35, 0.25, 0.15, -9], None: [0.35, 0.05, 0.15, -9]}
    radii["lagrangian"] = [0.34, 0.24, 0.14, -9]
    cells = itertools.product([0.1, 0.2, 0.3, 0.4], radii)
    models = (({"eps": eps, "reasoning": bound}, radii[bound]) for eps, bound in cells)
    table = table_of(a=made_up(*models, checkpoint="first/model.safetensors"))
    exact, plain = table.lines
    assert (exact["model"], exact["reasoning"], plain["reasoning"]) == ("first", "exact", "none")
    means = [exact[f"certified {eps}"].split()[0] for eps in (0.1, 0.2, 0.3, 0.4)]
    assert means == ["75.0", "50.0", "25.0", "0.0"]
    assert (exact["clean"], exact["ACR"]) == ("75.0 ± 44.9", "0.188 ± 0.146")
    assert "row for lagrangian is left out" in table.notes
    assert r"\multicolumn{4}{c}{certified}" in table.latex()


def test_seeds_of_one_recipe_pool_and_nothing_else_does():
    runs = {
        "a": made_up(({"seed": 0}, [0.2, 0.2])),
        "b": made_up(({"seed": 1}, [0.2, 0.0])),
        "longer": made_up(({"seed": 2}, [0.3, 0.3]), epochs=2),
        "copy": made_up(({"seed": 0}, [0.2, 0.2])),
    }
    lines = table_of(**runs).lines
    found = [(line["model"], line["seeds"]) for line in lines]
    assert found == [("net (a)", "2"), ("net (longer)", "1"), ("net (copy)", "1")]
    assert lines[0]["certified 0.1"] == "75.0 ± 35.4"
    seeds = made_up(({"seed": 0}, [0.2, 0.0]), ({"seed": 1}, [0.2, 0.0]), checkpoint="m")
    assert table_of(a=seeds).lines[0]["certified 0.1"] == "50.0 ± 40.5"  # and not ± 0.0
    assert len(comparisons(runs | {"l2": made_up(({"norm": "l2"}, [1]))})) == 2


def test_seeds_do_not_pool_across_attacks_or_timed_training_on_other_hardware():
    one, other = made_up(({}, [0.2])), made_up(({"seed": 1}, [0.0]))
    one.run["hardware"], other.run["hardware"] = "CPU", "GPU"
    assert len(table_of(a=one, b=other).lines) == 1
    other.run["settings"]["attack"] = other.rows[0]["attack"] = "autoattack"
    assert len(table_of(a=one, b=other).lines) == 2
    one.run["settings"] = other.run["settings"] = {"checkpoint": None, "seconds": 60}
    assert len(table_of(a=one, b=other).lines) == 2


def test_models_whose_0_1_columns_move_are_not_compared_with_those_that_fix_them():
    columns = {"categories": {"flag": []}}
    runs = {"moving": made_up(({}, [1])), "fixed": made_up(({}, [1]), columns=columns)}
    runs["changing"] = made_up(({"category_changes": 1}, [1]), columns=columns)
    titles = [each.title for each in comparisons(runs)]
    assert titles == ["d", "d, categories fixed", "d, category changes: 1"]


def test_radii_fill_other_columns_only_where_they_were_searched():
    old = made_up(({"certifier": "crown", "backend": "old"}, [0.1, 0.0]), release="0.1.0")
    new = made_up(({"eps": 0.05}, [0.3, 0.07]), ({"eps": 0.05, "backend": "flat"}, [1e100, -1]))
    first, second, flat = table_of(old=old, new=new).lines
    assert (first["certified 0.05"], first["ACR"], flat["ACR"]) == ("-", "-", "inf")
    assert first["certified 0.1"] == second["certified 0.1"] == "50.0 ± 40.5"
    assert second["PGD 0.1"] == "-"


def test_legends_are_short_and_colours_differ_in_grey():
    long = "a_very_long_package.with_modules.inside:Network"
    run = made_up(({}, [1]), ({"eps": 0.3}, [1]), ({"backend": long}, [1]))
    *short, cut = labels(comparisons({"a": run})[0].results)
    assert (short, len(cut), cut[-7:]) == (["net, ε = 0.1", "net, ε = 0.3"], 32, "Network")
    rgb = np.array([list(bytes.fromhex(colour[1:])) for colour in COLOURS]) / 255
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    lightness = 116 * np.maximum(linear @ [0.2126, 0.7152, 0.0722], 0.0089) ** (1 / 3) - 16
    assert np.diff(np.sort(lightness)).min() > 12
    assert len({(s["color"], s["linestyle"]) for s in map(line_style, range(30))}) == 30


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Two linear models of 3 x 3 images, certified by one command."""
    folder = tmp_path_factory.mktemp("reports")
    torch.manual_seed(0)
    x, net = torch.rand(30, 1, 3, 3), nn.Sequential(nn.Flatten(), nn.Linear(9, 3))
    net[1].bias.data -= net(x).mean(0).detach()
    np.savez(folder / "d.npz", x=x, y=net(x).argmax(1))
    for name in "a_&b", "other":
        lipsense.save(lipsense.Classifier(net, domain=(0, 1)), folder / name)
        net[1].weight.data += 0.05 * torch.randn(3, 9)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # for speed
        main("certify a_&b other d.npz --eps 0.05 --out both")
    return folder


@pytest.fixture
def at_home(home, tmp_path, monkeypatch):
    shutil.copytree(home, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_a_report_merges_several_models_and_a_released_run(at_home, capsys):
    cli.main(["report", "both", "both/other", str(RELEASED), "--out", "all"])
    assert (text := Path("all/table.md").read_text()) in capsys.readouterr().out
    assert [text.count(f"| {name} ") for name in (r"a\_\&b", "other", "write:Tiny")] == [1] * 3
    radii = np.loadtxt(*RELEASED.glob("certificates/*"), delimiter=",", skiprows=1, usecols=3)
    assert f"{radii.mean():.3f} ± " in text
    assert r"a\_\&b" in Path("all/table.tex").read_text()
    rows = list(csv.DictReader(Path("all/table.csv").read_text().splitlines()))
    assert [(row["run"], row["samples"]) for row in rows[1:]] == [
        ("other", "30"),
        ("results", "12"),
    ]
    assert Path("all/certified_accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_other_samples_domains_and_units_are_not_passed_off_as_the_same(at_home, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # for speed
    notes, model = ("different samples", "different ranges"), lipsense.load("other")
    assert not any(note in Path("both/table.md").read_text() for note in notes)
    Path("dim").mkdir()
    np.savez("dim/d.npz", x=np.load("d.npz")["x"] / 2, y=np.load("d.npz")["y"])
    lipsense.save(lipsense.Classifier(model.network), "free")
    main("certify free dim/d.npz --eps 0.05 --out dimmed")
    assert all(note in table_of(**runs_in("both/other", "dimmed")).notes for note in notes)

    np.savez("v.npz", x=np.eye(2), y=[0, 1])
    lipsense.save(lipsense.Classifier(nn.Linear(2, 2), settings={"units": [0.01, 0]}), "scaled")
    main("certify scaled v.npz --out units")
    assert "radius, in budgets" in table_of(**runs_in("units")).notes


def runs_in(*folders):
    return {folder: read_run(Path(folder)) for folder in folders}


def test_counterexamples_are_within_the_budget_and_fool_the_model(at_home):
    (row,) = json.loads(Path("both/other/results.json").read_text())["rows"]
    found, model = np.load(Path("both/other", row["counterexamples"])), lipsense.load("other")
    assert len(found["x"]) == round(30 * (row["clean"] - row["attacked"])) > 0
    assert (found["original"] == np.load("d.npz")["x"][found["index"]]).all()
    assert np.abs(found["x"].astype(float) - found["original"]).max() <= 0.05
    before, after = (model.predict(torch.tensor(found[k])).numpy() for k in ("original", "x"))
    assert ((before == found["y"]) & (after == found["prediction"]) & (before != after)).all()


@pytest.mark.parametrize("shape", [(1, 4, 5), (3, 4, 5), (20,), (2, 9)])
def test_counterexamples_of_each_shape_are_drawn(shape):
    x, one = np.random.default_rng(0).random((1, *shape)), np.array([0])
    drawn = Counterexamples(one, x, x + 0.1, one, one - 1).as_png([r"$\a$"], None, None, None)
    assert drawn.startswith(b"\x89PNG")


def replace_in(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new, 1))


def test_refusals_change_nothing(at_home, capsys):
    for name in "edited", "stopped", "newer":
        shutil.copytree(RELEASED, name)
    replace_in("edited/results.json", '"certified": 1.0', '"certified": 0.5')
    replace_in("stopped/results.json", "    0.1\n", "    0.1, 0.2\n")
    replace_in("newer/results.json", '"format": 1', '"format": 2')
    replace_in(next(Path("both/other/certificates").iterdir()), ",0.", ",9.")
    Path("report.json").write_text("my own")
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    for command, cause in {
        "report edited": "does not agree",
        "report stopped": "not finished",
        "report newer": "format 2",
        "report both": "has changed",
        "report d.npz": "no results.json",
        "report both/a_-b --out edited": "another --out",
        "report both/a_-b --out .": "is not a report",
        "certify other missing.safetensors d.npz": "missing.safetensors",
        "certify other a_&b d.npz --weights w.pt": "--weights goes with one",
    }.items():
        assert cause in refused(capsys, main, command)
    assert before == {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
