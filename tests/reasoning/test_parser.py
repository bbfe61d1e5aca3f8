import collections
import random
import re

import pytest
import torch

from lipsense import InputError, KnowledgeBase

HEAD = "t = {A, B, C}\nIs(t)\n"
CLEAN = HEAD + "1.5 Is(A) => Is(B)\nIs(B) v Is(C).\n"


def marginals(text):
    return KnowledgeBase.parse(text, []).marginals(torch.zeros(1, 0))[0]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\t").replace("\n", "  \n\n").rstrip(),
        CLEAN.replace(" ", "\u00a0"),
        "/* two\nlines */\n" + CLEAN.replace("\n", " // why\n"),
        'Is(t)\n+15e-1 Is("A")=>Is( B )\n(Is(B)) v Is(C) .\nt = {A,\n B,\n C\n}',
        "Is(t)\n1.5 Is(A) => Is(B)\nIs(B) v Is(C).",
    ],
)
def test_files_as_people_type_them(text):
    assert torch.equal(marginals(text), marginals(CLEAN))


@pytest.mark.parametrize(
    ("bare", "bracketed"),
    [
        ("!Is(A) ^ Is(B) v Is(C)", "((!Is(A)) ^ Is(B)) v Is(C)"),
        ("Is(A) v Is(B) => Is(C)", "(Is(A) v Is(B)) => Is(C)"),
        ("Is(A) => Is(B) => Is(C)", "Is(A) => (Is(B) => Is(C))"),
        ("Is(A) <=> Is(B) => Is(C)", "Is(A) <=> (Is(B) => Is(C))"),
    ],
)
def test_precedence(bare, bracketed):
    assert torch.equal(marginals(f"{HEAD}1 {bare}"), marginals(f"{HEAD}1 {bracketed}"))


def test_exactly_one_for_each_value_of_the_other_arguments():
    text = "who = {Ann, Bob}\nwhere = {X, Y, Z}\nIn(who, where!)\nIn(Ann, X)."
    assert marginals(text).tolist() == pytest.approx([1, 0, 0, 1 / 3, 1 / 3, 1 / 3])
    assert KnowledgeBase.parse(text, ["In(Bob, Y)"]).sensors == ["In(Bob,Y)"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 Is(A) &", "line 3: cannot read"),
        ("1 Is(D)", "line 3: D is not in the domain t"),
        ("1 Has(A)", "line 3: predicate Has is not declared"),
        ("1 Is(A, B)", "line 3: Is takes 1 argument"),
        ("Is(A) v Is(B)", "line 3: a formula needs a weight"),
        ("Is(A)", "line 3: a formula needs a weight"),
        ("1 Is(A).", "line 3: formulas with both a weight"),
        ("1 Is(+A)", "line 3: '.' goes before a variable"),
        ("1 Is(?x) ^ Is(y)", "line 3: y is not in the domain"),
        ("1 *Is(x)", "line 3: sign templates"),
        ("1 Is(mother(x))", "line 3: functions"),
        ("1 Is(x) ^ Is(y) ^ x < y", "line 3: x is not an integer"),
        ("1 Is(x) ^ x = y", "line 3: the variable y is in no atom"),
        ("1 Is(x) ^ x = D", "line 3: D is not in the domain"),
        ("1 Is(x) ^ X != Y", "line 3: an equality needs a variable"),
        ("1 FORALL y (Is(x))", "line 3: the variable y is in no atom"),
        ("1 EXIST y (Is(x))", "line 3: y is not a variable"),
        ("1 EXIST x (Is(x)) ^ !Is(x)", "line 3: x is used both inside and outside"),
        ("1 Is(x) ^ On(x)\nOn(u)\nu = {U}", "line 3: the variable x is both a t and a u"),
        ("1 Is(cat)\nt = {cat}", "line 3: cat could be a variable or a constant"),
        ("u = {1, ..., 99999999999}", "line 3: a range"),
        ("log(0) Is(A)", "line 3: the weight has no value"),
        ("1/0 Is(A)", "line 3: the weight has no value"),
        ("__import__('os') Is(A)", "line 3: cannot read"),
        ("1 " + " v ".join(f"Is(x{i})" for i in range(26)), "line 3: the rules ground to about"),
        ("#include other.mln", "line 3: directives"),
        ("1e999 Is(A)", "line 3: a weight is past"),
        ("Has(u)", "line 3: the type u has no constants"),
        ("Is(A).\n!Is(A).", "contradict"),
        ("1 " + "!(" * 10_000 + "Is(A)" + ")" * 10_000, "line 3: the formula is nested"),
        ("Big(" + ", ".join("t" * 26) + ")", "line 3: the rules have more than 1000000"),
        (
            "R(t, t, t)\n1 "
            + " v ".join(f"R({a},{b},{c})" for a in "ABC" for b in "ABC" for c in "ABC"),
            "tie 27 variables together",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_errors_name_the_line_and_the_cause(line, cause):
    with pytest.raises(InputError, match=cause):
        KnowledgeBase.parse(HEAD + line).marginals()


def test_errors_name_the_file(tmp_path):
    path = tmp_path / "mine.mln"
    path.write_text(HEAD + "1 Is(")
    with pytest.raises(InputError, match=r"mine\.mln, line 3"):
        KnowledgeBase.read(path)
    path.write_text(CLEAN, encoding="utf-16")
    with pytest.raises(InputError, match="not UTF-8"):
        KnowledgeBase.read(path)


@pytest.mark.parametrize(("sensors", "cause"), [(["Is(Z)"], "no atom"), (["Is(A)"] * 2, "twice")])
def test_bad_sensors(sensors, cause):
    with pytest.raises(InputError, match=cause):
        KnowledgeBase.parse(CLEAN, sensors)


def test_mangled_files_give_an_answer_or_a_message():
    pieces = [
        *re.findall(r"\w+|\s|.", CLEAN),
        "EXIST x ",
        "x",
        "<=>",
        "^",
        "!",
        '"',
        "1e999",
        "/*",
        "\0",
        "...",
    ]
    rng, outcomes = random.Random(0), collections.Counter()
    for _ in range(1500):
        tokens = re.findall(r"\w+|\s|.", CLEAN)
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(len(tokens))
            tokens[place : place + rng.randint(0, 2)] = rng.choices(pieces, k=rng.randint(0, 2))
        try:
            found = marginals("".join(tokens))
            assert ((found >= 0) & (found <= 1)).all()
            outcomes["answer"] += 1
        except InputError as error:
            assert "\n" not in str(error)
            outcomes["message"] += 1
    assert min(outcomes["answer"], outcomes["message"]) > 50
