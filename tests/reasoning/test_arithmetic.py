"""Arithmetic in formulas, against Python's."""

import itertools
import random
import re

import pytest
import torch

from lipsense import InputError, KnowledgeBase

HEAD = "n = {-2, ..., 3}\nwide = {-40, ..., 40}\nname = {A, B}\nP(n, n)\nIs(wide!)\nCalled(name)\n"
PAIRS = list(itertools.product(range(-2, 4), repeat=2))


def true_atoms(kb, logits=None):
    return [atom for atom, bit in zip(kb.atoms, kb.most_probable(logits)[0], strict=True) if bit]


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("x < y", lambda x, y: x < y),
        ("x<=y", lambda x, y: x <= y),
        ("x > -1 ^ y >= x", lambda x, y: y >= x > -1),
        ("x + y * 2 = 3", lambda x, y: x + y * 2 == 3),
        ("x-y*2 != 1", lambda x, y: x - y * 2 != 1),
        ("x = y-1", lambda x, y: x == y - 1),
        ("x = 1-y", lambda x, y: x == 1 - y),
        ("x = 2*y-1-1", lambda x, y: x == 2 * y - 2),
        ("x = (y-1)*2", lambda x, y: x == (y - 1) * 2),
        ("x = 2-(1-y)", lambda x, y: x == 1 + y),
        ("x = y--1 v x = y- 2", lambda x, y: x in (y + 1, y - 2)),
        ("x - y / 2 = 0", lambda x, y: x - y // 2 == 0),
        ("x = (y - 1) % 3 * 2 - 2", lambda x, y: x == (y - 1) % 3 * 2 - 2),
        ("y != 0 ^ x % y = 0", lambda x, y: y and x % y == 0),
    ],
)
def test_comparisons(text, holds):
    kb = KnowledgeBase.parse(f"{HEAD}P(x, y) <=> {text}.")
    found = [bool(kb.most_probable()[0, kb.index(f"P({x}, {y})")]) for x, y in PAIRS]
    assert found == [bool(holds(x, y)) for x, y in PAIRS]


def test_computed_arguments_keep_their_domain_s_spelling():
    text = "month = {01, ..., 12}\nNow(month!)\nLast(month?)\nNow(m) ^ m > 1 => Last(m-1)."
    assert true_atoms(KnowledgeBase.parse(text, evidence="Now(10)")) == ["Now(10)", "Last(09)"]


def test_hyphens_in_names_are_no_subtraction():
    text = "my-type = {T-shirt, 2020-01}\nIs(my-type)\nIs(my-var) v Is(p-1).\n"
    text += "1 Is(T-shirt) ^ Is(2020-01)"
    assert true_atoms(KnowledgeBase.parse(text)) == ["Is(T-shirt)", "Is(2020-01)"]


def test_a_comment_may_follow_a_comparison():
    assert len(KnowledgeBase.parse(HEAD + "1 P(x, y) ^ x < y // 2 numbers, in order").weights) == 1


def test_two_numbers_of_15_digits_add_up():
    kb = KnowledgeBase.parse("""
        place = {0, ..., 14}
        column = {0, ..., 15}
        digit = {0, ..., 9}
        bit = {0, 1}
        A(place, digit!)
        B(place, digit!)
        Sum(column, digit!)
        Carry(column, bit!)
        Carry(0, 0).
        A(i,a) ^ B(i,b) ^ Carry(i,c) => Sum(i, (a+b+c) % 10) ^ Carry(i+1, (a+b+c) / 10).
        Carry(15, c) => Sum(15, c).
    """)
    a, b, logits = 987654321098765, 456789999901235, torch.zeros(1, len(kb.sensors))
    for (name, number), place in itertools.product((("A", a), ("B", b)), range(15)):
        logits[0, kb.index(f"{name}({place},{number // 10**place % 10})")] = 1
    digits = [atom[-2] for atom in true_atoms(kb, logits) if atom.startswith("Sum")]
    assert int("".join(reversed(digits))) == a + b and kb.cost < 3100


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("P(x, y) => P(x + 1, y).", "outside its domain, or has no value, x = 3, y = -2"),
        ("P(x, y) => Is(x / y).", "has no value, x = -2, y = 0"),
        ("P(x, x) => x * 999999999999 * 999999999999 > 0.", "has no value"),
        ("Is(x + 1).", "the variable x is in no atom"),
        ("Is(x-1) => Is(x-2).", "x-1 reads as a subtraction"),
        ("P(x, x) => Is(x-k).", "x-k reads as a subtraction"),
        ("1 P(x, y) ^ x = y // 2", "starts a comment"),
        ("1 P(x, y) ^ x = (y + 1) // x => Is(1)", "starts a comment"),
        ("P(x, x) => Called(x + 1).", "which a name is not"),
        ("Called(x) => Is(x + 1).", "x is not an integer"),
        ("P(x, x) => Is(x + 1.5).", "1.5 is not an integer"),
        ("P(x, y) => (x + y) = 0.", "comparisons that do not start with a variable"),
        ("Other(n + 1)", "a formula needs a weight"),
    ],
)
def test_errors(line, cause):
    with pytest.raises(InputError, match=f"line 7: .*{cause}"):
        KnowledgeBase.parse(HEAD + line)


def test_random_terms_in_any_spacing():
    rng = random.Random(0)

    def term(depth):
        if not depth or rng.random() < 0.2:
            return rng.choice("xy123")
        symbol, gap = rng.choice("+--*/%"), rng.choice(["", "", " "])
        right = rng.choice("23") if symbol in "/%" else term(depth - 1)
        return rng.choice(["{}", "({})"]).format(term(depth - 1) + gap + symbol + gap + right)

    for text in (term(3) for _ in range(60)):
        mark = rng.choice(["", "?"])
        formula = re.sub("[xy]", rf"{mark}\g<0>", f"P(x, y) ^ x = 3 ^ y = -2 => Is(({text}) % 40).")
        kb = KnowledgeBase.parse(HEAD + formula, evidence="P(3, -2)")
        expected = eval(text.replace("/", "//"), {"x": 3, "y": -2}) % 40
        assert f"Is({expected})" in true_atoms(kb), formula
