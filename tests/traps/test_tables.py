"""Table files give the clean file's result, or a message that names the cause."""

import csv
import itertools
import math

import numpy as np
import pytest
import torch

import lipsense
from commands import refused
from lipsense import InputError, cli
from lipsense.data import load_dataset, read_inputs

ROWS = [[n / 4 - 1, n * 1000 + 950.5] for n in range(100)]
LINES = [f"{width},{mass},{'ab'[n % 2]}" for n, (width, mass) in enumerate(ROWS)]
TABLE = "\n".join(["width,mass,label", *LINES]) + "\n"
EUROPEAN = TABLE.replace(",", ";").replace(".", ",")


@pytest.fixture
def table(tmp_path):
    def read(text, reader=load_dataset, **options):
        (tmp_path / "t.csv").write_bytes(text.encode())
        return reader(tmp_path / "t.csv", **options)

    return read


def with_notes(notes):
    lines = [f"{line},{notes.get(n, 'fine')}" for n, line in enumerate(LINES)]
    return "\n".join(["width,mass,label,note", *lines])


def with_labels(*labels):
    return "u,label\n" + "".join(f"{n},{label}\n" for n, label in enumerate(labels * 5))


@pytest.mark.parametrize(
    "text",
    [
        "Soil samples\n\n" + TABLE,
        "Soil samples,,\nExported,2024-01-31,\n,,\n" + TABLE,
        "Soil, by site; 2024\n" + EUROPEAN,
        '"Soil\nsamples"\r\n' + TABLE.replace("\n", "\r\n"),
        EUROPEAN.replace(";", "\t"),
        EUROPEAN.replace("width", "width, cm").replace("mass", "mass, g"),
        TABLE.replace("width", "width; cm"),
        TABLE.replace(",", "|"),
        TABLE.replace(",a\n", ",a\n\n \t\n,,,,,,\n"),
        "\n".join('"' + line.replace(";", '","') + '"' for line in EUROPEAN.splitlines()),
    ],
    ids=range(10),
)
def test_titles_separators_and_decimal_commas(table, text):
    data = table(text)
    assert data.whole.x.tolist() == ROWS
    assert (data.classes, data.whole.y.tolist()) == (["a", "b"], [0, 1] * 50)


@pytest.mark.parametrize(
    "notes", [{10: '"5 inch'}, {80: '"5 inch'}, {10: '"', 11: '"'}, {70: '"5', 90: '"7 inch'}]
)
def test_a_stray_quote_never_drops_rows(table, notes):
    with pytest.raises(InputError, match=f"line {min(notes) + 2}: a quote"):
        table(with_notes(notes), ignore=["note"])


def test_quotes_that_are_harmless_keep_every_row_and_line(table):
    data = table(with_notes({3: '5" wide', 5: '"dry,\nthen wet"'}), ignore=["note"])
    assert data.whole.x.tolist() == ROWS
    assert data.whole.names[4:7].tolist() == ["line 6", "line 7", "line 9"]


@pytest.mark.parametrize("row", [0, 59, 63, 64, 65, 99])
@pytest.mark.parametrize("extra", ["1", "1,2,3"])
def test_a_surplus_cell_is_found_wherever_a_chunk_starts(table, monkeypatch, row, extra):
    monkeypatch.setattr("lipsense.io.spreadsheet._CHUNK_CELLS", 1, raising=False)
    with pytest.raises(InputError, match=f"line {row + 2}: a cell has no heading"):
        table(with_notes({row: f"fine,{extra}"}), ignore=["note"])


@pytest.mark.parametrize(("separator", "mark"), [";.", ";,", "\t.", "\t,"])
def test_a_mark_that_may_group_thousands(table, separator, mark):
    text = "u;v;y\n1;950;0\n2;1.200;1\n3;12.500;1\n".replace(";", separator).replace(".", mark)
    with pytest.raises(InputError, match=r"line 3: v is '1.200'.*thousands"):
        table(text)
    rest = "".join(f"{n};5;0\n" for n in range(100)) + f"0{mark}5;1;0\n"
    assert table(text + rest.replace(";", separator)).whole.x[:3, 1].tolist() == [950, 1.2, 12.5]


@pytest.mark.parametrize("first", ["0,1", "0.5,NA", "TRUE,2"])
def test_a_file_without_headings_loses_no_sample(table, first):
    with pytest.raises(InputError, match=r"line 1: .* headings"):
        table(first + "\n3,4\n5,6\n", read_inputs)


def test_a_class_is_not_taken_for_a_heading(table):
    with pytest.raises(InputError, match=r"line 1: .* headings"):
        table("\n".join(LINES), label="a")


@pytest.mark.parametrize(("top", "label"), [("400,410.5,label", None), ("0,1,2", "2")])
def test_headings_may_be_numbers(table, top, label):
    assert table("\n".join([top, *LINES]), label=label).whole.x.tolist() == ROWS


def test_a_row_of_totals_is_no_class(table):
    with pytest.raises(InputError, match="line 102: 'Total'"):
        table(TABLE + "1137.5,5045050,Total\n")


@pytest.mark.parametrize(("separator", "mark"), [",.", ";,"])
def test_every_float_is_correctly_rounded(table, separator, mark):
    rng = np.random.default_rng(0)
    values = rng.normal(size=2000) * 10.0 ** rng.integers(-300, 300, 2000)
    cells = [*map(repr, values.tolist()), *(f"{value:.25f}" for value in rng.normal(size=2000))]
    cells += ["9007199254740993.0000000001", "2.2250738585072011e-308", "5e-324"]
    whole = [str(2**53 + n) for n in range(len(cells))]
    pairs = list(zip(cells, whole, strict=True))
    lines = ["u;v;label", *(f"{u};{v};{n % 2}" for n, (u, v) in enumerate(pairs))]
    text = "\n".join(lines).replace(";", separator).replace(".", mark)
    assert table(text).whole.x.tolist() == [list(map(float, pair)) for pair in pairs]


def test_labels_that_are_numbers_compare_as_numbers(table):
    data = table(with_labels("1", "01", "1.0", "1.5", "1.50", "10.5", "2.5", "-0", "0"))
    assert data.classes == ["0", "1", "1.5", "2.5", "10.5"]
    assert data.whole.y[:9].tolist() == [1, 1, 1, 2, 2, 4, 3, 0, 0]


@pytest.mark.parametrize(
    "classes", [["01", "02"], ["10.50", "2.5"], ["1,5", "2,5"], ["01", "1"], ["EU", "NA"]]
)
def test_stored_classes_match_their_files_however_they_are_spelled(table, classes):
    data = table(with_labels(*(f'"{name}"' for name in classes)), classes=classes)
    assert data.whole.y[:2].tolist() == [0, 1]


@pytest.mark.parametrize("missing", ["NA", "nan", "#N/A", "NULL", "?", "None"])
def test_a_missing_label_is_named_with_its_line(table, missing):
    with pytest.raises(InputError, match=r"line 4: label is .* missing"):
        table(with_labels("0", "1", missing))


def test_none_may_name_a_class(table):
    assert table(with_labels("None", "Mild", "Na")).classes == ["Mild", "Na", "None"]


def test_a_perfect_model_on_fractional_labels_scores_full_marks(tmp_path):
    lines = [f"{u},{10.5 if u > 0 else 2.5}" for u in range(-19, 20, 2)]
    (tmp_path / "t.csv").write_text("\n".join(["u,label", *lines]))
    data, model = load_dataset(tmp_path / "t.csv"), torch.nn.Linear(1, 2, bias=False).double()
    model.weight.data = torch.tensor([[-1.0], [1.0]]).double()
    assert torch.equal(lipsense.certify(model, data.whole.x, eps=0.1).prediction, data.whole.y)


@pytest.mark.parametrize("heading", ["index", "ID"])
def test_a_measurement_called_index_is_kept(table, heading):
    assert table(TABLE.replace("width", heading)).whole.x.tolist() == ROWS


def test_an_index_of_whole_numbers_counts_the_rows_or_gets_a_message(table):
    def indexed(step):
        lines = [f"{n * step % 101},{line}" for n, line in enumerate(LINES)]
        return "\n".join(["index,width,mass,label", *lines])

    with pytest.raises(InputError, match="--ignore index"):
        table(indexed(7))
    assert table(indexed(7), ignore=["index"]).whole.names[2] == "14"
    assert table(indexed(1)).whole.x.tolist() == ROWS


def test_a_coordinate_is_not_taken_for_the_label(table):
    text = "x,y,kind\n" + "".join(f"{n},{n % 3},{n % 2}\n" for n in range(30))
    with pytest.raises(InputError, match="--label"):
        table(text)
    assert table(text.replace("kind", "class")).layout.features == ["x", "y"]


@pytest.mark.parametrize(
    "text",
    [
        "Budgets\n\nbudget;feature;remark\n1500,5;Mass;weighed\n0;width;",
        "limit,name\n1500.5,mass\n0,width",
        "Budgets\nmass\twidth\n1500,5\t0",
    ],
)
def test_budget_files_as_people_save_them(table, tmp_path, text):
    (tmp_path / "b.csv").write_text(text)
    assert table(TABLE, budgets=str(tmp_path / "b.csv")).units == [0, 1500.5]


@pytest.fixture
def reason(tmp_path, capsys):
    def call(sensors, *options, rules="Rain\nWet\nCold\n30 Rain\n2 Rain <=> Wet\n1 Wet ^ Cold"):
        (tmp_path / "r.mln").write_text(rules)
        (tmp_path / "s.csv").write_text(sensors)
        files = [str(tmp_path / "r.mln"), "--sensors", str(tmp_path / "s.csv")]
        cli.main(["reason", *files, "--csv", *options])
        return list(csv.DictReader(capsys.readouterr().out.splitlines()))

    return call


def chance_of_wet(rain, cold):
    """By enumeration, from the probability that each sensor gives."""
    mass = [0.0, 0.0]
    for r, w, c in itertools.product((0, 1), repeat=3):
        likelihood = (rain if r else 1 - rain) * (cold if c else 1 - cold)
        mass[w] += likelihood * math.exp(30 * r + 2 * (r == w) + w * c)
    return mass[1] / sum(mass)


@pytest.mark.parametrize(
    "text",
    [
        "Rain,Cold\nFALSE,TRUE\nTRUE,0\nfalse,true\nFALSE,-1.0986122886681098",
        "Rain.probability,Cold Probability\n0,1\n1,0.5\n0,1\n0,0.25",
        "Rain;Cold.probability\nFALSE;TRUE\nTRUE;0,5\nFALSE;1\nFALSE;0,25",
    ],
)
def test_sensors_may_be_certain_or_probabilities(reason, text):
    found = reason(text, "-q", "Wet", "--eps", "0.5")
    expected = [chance_of_wet(*pair) for pair in [(0, 1), (1, 0.5), (0, 1), (0, 0.25)]]
    assert [float(row["probability"]) for row in found] == pytest.approx(expected, rel=1e-12)
    assert float(found[0]["upper"]) - float(found[0]["lower"]) < 1e-9  # --eps moves no evidence
    assert float(found[1]["upper"]) == pytest.approx(chance_of_wet(1, 1 / (1 + math.exp(-0.5))))


def test_an_interval_of_probabilities_may_reach_0_and_1(reason):
    text = "Rain,Cold.probability.lower,Cold.probability.upper\nFALSE,0,1\nFALSE,0.2,0.6"
    found = reason(text, "-q", "Wet", "--eps", "1e-9")
    for row, ends in zip(found, [(0, 1), (0.2, 0.6)], strict=True):
        low, high = (chance_of_wet(0, end) for end in ends)
        assert low - 1e-3 < float(row["lower"]) <= low < high <= float(row["upper"]) < high + 1e-3


def test_certain_evidence_sets_the_most_probable_world(reason):
    found = reason("Rain,Cold\nFALSE,-3\nFALSE,FALSE", "--most-probable")
    assert [(row["true"], row["certified"]) for row in found] == [("0", "1")] * 6
    assert float(found[0]["radius"]) == pytest.approx(3, rel=1e-3)


def test_a_column_that_may_hold_probabilities_must_say(reason, capsys):
    assert "Cold.probability or Cold.logit" in refused(capsys, reason, "Cold\n0.9\n0")
    (row,) = reason("Cold.logit\n0", "-q", "Wet")
    assert float(row["probability"]) == pytest.approx(chance_of_wet(0.5, 0.5))


def test_evidence_against_a_hard_rule_is_named_with_its_line(reason, capsys):
    text, rules = "Rain,Wet\nTRUE,TRUE\nTRUE,FALSE", "Rain\nWet\nRain => Wet."
    assert "line 3: the hard rules" in refused(capsys, reason, text, rules=rules)
