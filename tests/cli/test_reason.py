"""`lipsense reason`."""

import csv
import math

import pytest

from commands import refused
from lipsense import cli

RULES = "Smokes(person)\nCough(person)\nKnows(person, person)\nlog(4) Smokes(x) ^ Cough(x)\n"
CLEAN = 'id,Cough(Ann),"Knows(Ann,Bob).lower","Knows(Ann,Bob).upper"\n=a,1.5,-1,2\nb,-2,0.25,0.5\n'


@pytest.fixture
def reason(tmp_path, capsys):
    def call(*options, rules=RULES, evidence="Smokes(Ann)\nCough(Bob)", sensors=None):
        for name, text in ("r.mln", rules), ("e.db", evidence), ("s.csv", sensors or ""):
            (tmp_path / name).write_text(text, "utf-8", newline="")
        options += ("--sensors", tmp_path / "s.csv") * bool(sensors)
        cli.main(list(map(str, ["reason", tmp_path / "r.mln", "-e", tmp_path / "e.db", *options])))
        return capsys.readouterr().out

    return call


def rows(text):
    return list(csv.DictReader(text.splitlines()))


def test_queries(reason):
    found = rows(reason("-q", "Smokes", "Knows(Bob, Ann)", "--closed-world", "Knows", "--csv"))
    assert [row["atom"] for row in found] == ["Smokes(Ann)", "Smokes(Bob)", "Knows(Bob,Ann)"]
    assert [float(row["probability"]) for row in found] == pytest.approx([1, 0.8, 0])


def test_sensors_give_bounds_that_print_outwards(reason):
    options = "-q", "Cough(Ann)", "--eps", 0.5
    first, second = rows(reason(*options, "--csv", sensors=CLEAN))
    assert (first["sample"], second["method"]) == ("'=a", "exact")
    for name, logit in ("probability", 1.5), ("lower", 1), ("upper", 2):
        assert float(first[name]) == pytest.approx(1 / (1 + math.exp(-logit) / 4))
    cells = reason(*options, sensors=CLEAN).splitlines()[2].split("|")
    assert float(cells[4]) < float(first["lower"]) < float(first["upper"]) < float(cells[5])


def test_the_most_probable_world_has_a_radius(reason):
    options = "--most-probable", "--csv", "--closed-world", "Knows"
    found = rows(reason(*options, sensors="Cough(Ann)\n-1\n-2\n-1.3"))
    answers = [(r["true"], float(r["radius"])) for r in found if r["atom"] == "Cough(Ann)"]
    assert [true for true, _ in answers] == ["1", "0", "1"]
    expected = [abs(math.log(4) - logit) for logit in (1, 2, 1.3)]
    assert [radius for _, radius in answers] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", ",,\r\n") + ",,,\r\n",
        "\n" + CLEAN.replace(",", ", ").replace(".lower", " Lower"),
        "id;Cough(Ann);Knows(Ann,Bob).lower;Knows(Ann,Bob).upper\n=a;1,5;-1;2\nb;-2;0,25;0,5",
        "id\tCough(Ann)\tKnows(Ann,Bob).lower\tKnows(Ann,Bob).upper\n=a\t1.5\t-1\t2\nb\t-2\t.25\t.5",
    ],
)
def test_sheets_as_people_save_them(reason, text):
    assert reason(sensors=text) == reason(sensors=CLEAN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Cough(Ann)\n1,5", "line 2: a cell has no heading"),
        ("Cough(Ann),Cough(Bob)\n1", "line 2: Cough(Bob) is ''"),
        ("Cough(Ann);Cough(Bob)\n1,5;1.250", "ambiguous"),
        ("Cough(Ann).lower\n1", "needs both"),
        ("Cough(Ann).lower,Cough(Ann).upper\n1,0", "line 2: Cough(Ann) needs lower <="),
        ("Cough(Ann),Cough( Ann )\n1,0", "twice"),
        ("Cough(Cy)\nnan", "not a plain number"),
        ("Cough(Cy)\n2", "no atom Cough(Cy)"),
    ],
)
def test_bad_sheets(reason, capsys, text, cause):
    assert cause in refused(capsys, reason, sensors=text)


def test_learning_from_a_database(reason):
    evidence = "\n".join([f"Smokes(P{n})" for n in range(40)] + [f"Cough(P{n})" for n in range(30)])
    text = reason("--learn", "Cough", evidence=evidence)
    assert float(text.splitlines()[-1].split()[0]) == pytest.approx(math.log(3), abs=0.01)


def test_several_databases_are_answered_and_learned_from(reason):
    rules = "Has(item, kind)\nGood(item)\n0 Has(x, +k) ^ Good(x)\n"
    first = [f"Has(I{n}, A)" for n in range(40)] + [f"Good(I{n})" for n in range(30)]
    second = [f"Has(I{n}, {'AB'[n % 2]})" for n in range(40)] + [f"Good(I{n})" for n in range(8)]
    evidence = "\n".join([*first, "---", *second])
    lines = reason("--learn", "Good", rules=rules, evidence=evidence).splitlines()[2:]
    assert [line.split(None, 1)[1] for line in lines] == [f"Has(x, {k}) ^ Good(x)" for k in "AB"]
    weights = [float(line.split()[0]) for line in lines]
    assert weights == pytest.approx([math.log(34 / 26), math.log(4 / 16)], abs=0.01)
    found = rows(reason("-q", "Good(I9)", "--csv", rules=rules, evidence=evidence))
    assert [(row["database"], float(row["probability"])) for row in found] == [("1", 1), ("2", 0.5)]


def test_rules_too_wide_for_exact_inference_get_bounds(reason):
    rules, options = "t = {1, ..., 40}\nP(t)\n0.01 P(x) <=> P(y)", ("-q", "P(1)", "--csv")
    rough, fine = (
        rows(reason(*options, "--steps", n, rules=rules, evidence=""))[0] for n in (0, 10**5)
    )
    assert list(fine) == ["atom", "lower", "upper", "method"] and fine["method"] == "local"
    ends = [
        float(row[end])
        for row, end in [(rough, "lower"), (fine, "lower"), (fine, "upper"), (rough, "upper")]
    ]
    assert ends[0] < ends[1] < 0.5 < ends[2] < ends[3]  # by symmetry the marginal is a half
