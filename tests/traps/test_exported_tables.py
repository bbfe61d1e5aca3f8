"""Tables with text, missing cells and bad rows, as CSV, Excel and Parquet."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import lipsense
from commands import refused
from lipsense import InputError, cli
from lipsense.data import load_dataset, read_rows

FEATURES = ["site(east)", "site(north)", "site(west)", "mass", "tagged", "wet"]


def birds(count=90):
    random, kind = np.random.default_rng(0), np.arange(count) % 2
    frame = pd.DataFrame({"kind": np.where(kind, "gull", "tern")})
    frame["site"] = random.choice(["east", "north", "west"], count)
    frame["mass"] = random.normal(kind * 8.0)
    frame["tagged"], frame["wet"] = random.choice(["yes", "no"], count), random.random(count) < 0.3
    frame.loc[[4, 70], "site"], frame.loc[[5, 71], "mass"] = None, None
    return frame


TEXT = birds().to_csv(index=False, lineterminator="\n")


@pytest.fixture
def table(tmp_path):
    def read(text, **options):
        (tmp_path / "t.csv").write_text(text)
        return load_dataset(tmp_path / "t.csv", label="kind", **options)

    return read


def assert_same(one, other):
    torch.testing.assert_close(one.whole.x, other.whole.x, equal_nan=True, rtol=1e-15, atol=0)
    assert one.layout.features == other.layout.features and one.classes == other.classes


def test_text_and_0_1_columns_are_fixed_categories(table):
    data, frame = table(TEXT), birds()
    assert data.layout.features == FEATURES and list(data.layout.categories) == [
        "site",
        *FEATURES[4:],
    ]
    hot = pd.get_dummies(frame.site).astype(float).mask(frame.site.isna())
    expected = np.column_stack([hot, frame.mass, frame.tagged == "yes", frame.wet])
    np.testing.assert_array_equal(data.whole.x, expected)
    mass = data.train.x[:, 3].numpy()
    assert data.units == pytest.approx([0, 0, 0, np.nanstd(mass), 0, 0])
    for each in data, data.for_validation():
        mass = each.train.x[:, 3].numpy()
        assert each.layout.ranges[3][::2] == [np.nanmin(mass), np.nanmax(mass)]


@pytest.mark.parametrize(
    "text",
    [
        birds().to_csv(index=False, na_rep="NA"),
        birds().to_csv(na_rep="#N/A", sep=";", decimal=","),
        TEXT.replace(",east,", ", EAST ,", 3).replace("yes", "Yes").replace("True", "1"),
        birds().assign(note=[f"bird {n}" for n in range(90)], blank=None).to_csv(index=False),
    ],
    ids=range(4),
)
def test_other_spellings(table, text):
    assert_same(table(text), table(TEXT))


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_excel_and_parquet(table, tmp_path, name):
    frame = birds().astype({"site": "category"}).set_axis([f"b{n}" for n in range(90)])
    if name == "t.xlsx":
        with pd.ExcelWriter(tmp_path / name) as book:
            pd.DataFrame({"notes": ["counted in May"]}).to_excel(book, index=False)
            frame.to_excel(book, startrow=2, sheet_name="birds")
    else:
        frame.to_parquet(tmp_path / name)
    assert_same(data := load_dataset(tmp_path / name, label="kind"), table(TEXT))
    assert data.whole.names[3] == "b3"
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:500])
    with pytest.raises(InputError, match="cannot read"):
        load_dataset(tmp_path / name, label="kind")


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "2"] * 44 + ["2", "l"],
        ["l"] + ["1", "2"] * 44 + ["2"],
        ["1.5", "low"] * 45,
        [f"{n}%" for n in range(90)],
        [f"${n},200" for n in range(90)],
        [f"2024-01-{n % 28 + 1:02}" for n in range(90)],
    ],
    ids=range(6),
)
def test_a_typing_error_or_a_quantity_is_no_category(table, cells):
    with pytest.raises(InputError, match=r"line \d+: size is .* --categories"):
        table(birds().assign(size=cells).to_csv(index=False))


def test_numbers_may_be_names(table):
    text = birds().assign(rooms=["1", "2", "3+"] * 30, zone=[10, 2.0, 7] * 30).to_csv(index=False)
    found = table(text, categories=["Zone"]).layout.categories
    assert (found["rooms"], found["zone"]) == (["1", "2", "3+"], ["2", "7", "10"])


def test_a_line_that_lost_a_cell_is_not_read_as_a_missing_last_one(table):
    with pytest.raises(InputError, match="line 4: the line has too few cells"):
        table("kind,u,v\n" + "a,1,2\nb,3,\n" + "a,4\n" + "b,5,6\n")


@pytest.mark.parametrize(
    ("text", "wet"), [("mass\n2", 0), ("feature,budget\nmass,2", 0), ("wet,Mass,site\n1,2,0", 1)]
)
def test_categories_need_no_budget(table, tmp_path, text, wet):
    (budgets := tmp_path / "b.csv").write_text(text)
    assert table(TEXT, budgets=str(budgets)).units == [0, 0, 0, 2, 0, wet]
    budgets.write_text("mass,site\n2,1")
    with pytest.raises(InputError, match="--category-changes"):
        table(TEXT, budgets=str(budgets))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    (folder / "t.csv").write_text(TEXT)
    options = "--label", "kind", "--epochs", 40, "--category-changes", 1, "--out", folder / "out"
    cli.main(list(map(str, ["train", folder / "t.csv", *options])))
    return folder


def test_a_run_says_what_it_covers(home, monkeypatch):
    monkeypatch.chdir(home)
    cli.main(["certify", "out/model.safetensors", "t.csv", "--category-changes", "0", "--out", "c"])
    rows = [json.loads(Path(run, "results.json").read_text())["rows"][0] for run in ("out", "c")]
    assert [row["category_changes"] for row in rows] == [1, 0]
    assert "any 1 of the categories" in rows[0]["covers"] and "fixed" in rows[1]["covers"]
    assert 0.7 < rows[0]["certified"] <= rows[1]["certified"]


def test_bad_rows_are_reported_and_the_rest_answered(home, monkeypatch, capsys):
    monkeypatch.chdir(home)
    good = ["a,0.1,east,no,0", "b,NA,West,yes,1", "c,8,,,"]
    bad = ["d,heavy,east,no,0", "e,1,south,no,0", "f,1,5,east,no,0,,7", "g,1,east", "h,inf,,,"]
    lines = ["id,mass,site,tagged,wet", bad[0], *good[:2], *bad[1:], good[2], "Total,9,,,"]
    Path("good.csv").write_text("\n".join([lines[0], *good]))
    Path("new.csv").write_text("\n".join(lines))
    capsys.readouterr()
    cli.main(["predict", "out/model.safetensors", "good.csv", "--csv"])
    expected = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    with pytest.raises(SystemExit, match="2"):
        cli.main(["predict", "out/model.safetensors", "new.csv", "--csv"])
    out, err = capsys.readouterr()
    found = list(csv.DictReader(io.StringIO(out)))
    assert [row for row in found if not row["error"]] == expected and "6 rows" in err
    causes = ["2: mass is 'heavy'", "5: site is 'south'", "6: a cell has no", "7: the line", "8: m"]
    causes += ["10: 'Total'"]
    for row, cause in zip((row for row in found if row["error"]), causes, strict=True):
        assert f"new.csv, line {cause}" in row["error"] and not row["class"]
    said = [(row["class"], row["certified"], row["missing"]) for row in expected]
    assert said[::2] == [("tern", "1", ""), ("gull", "1", "site; tagged; wet")]
    assert said[1][1:] == ("0", "mass") and "categories: 1 may change" in expected[0]["budget"]
    model = lipsense.load("out/model.safetensors")
    radii = lipsense.certify(model, read_rows("good.csv", model)).radius
    assert radii.tolist() == [float(row["radius"]) for row in expected]


def test_a_row_that_the_rules_forbid_is_a_bad_row(home, monkeypatch, capsys):
    monkeypatch.chdir(home)
    Path("r.mln").write_text("k = {Gull, Tern}\nClass(k!)\nWet\nTagged\nWet => Tagged.")
    Path("two.csv").write_text("mass,site,tagged,wet\n0,east,no,1\n0,east,yes,1")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["predict", "out/model.safetensors", "two.csv", "--rules", "r.mln"])
    first, second = capsys.readouterr().out.splitlines()[-2:]
    assert "hard rules forbid" in first and "tern" in second


def test_an_older_model_covers_no_missing_cell(tmp_path, capsys):
    released = Path(__file__).parents[1] / "released"
    frame = pd.read_csv(released / "soil.csv").head(1)
    model = released / "results/model.safetensors"
    frame[lipsense.load(model).metadata.layout.features[0]] = None
    frame.to_csv(tmp_path / "t.csv", index=False)
    command = ["predict", str(model), str(tmp_path / "t.csv")]
    assert "not a plain number" in refused(capsys, cli.main, command)
