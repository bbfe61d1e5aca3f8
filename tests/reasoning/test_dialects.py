"""The syntax of pracmln, Alchemy and Tuffy, against the same rules written plainly."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

import lipsense
from lipsense import InputError, KnowledgeBase
from lipsense.reasoning import instances, signature

HEAD = "Smokes(person)\nKnows(person, person)\n"
FACTS = "Knows(Ann, Bob)\nKnows(Bob, Cy)\n?Knows(Cy, Cy)\nSmokes(Ann)"
PLAIN = "0.7 Knows(x, y) ^ x != y => Smokes(x) v Smokes(y)\n-1 EXIST y (Knows(y, x)) ^ Smokes(x)"


def by_name(kb):
    return dict(zip(kb.atoms, kb.marginals()[0].tolist(), strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "0.7 Knows(?x, ?y) ^ ?x =/= ?y => Smokes(?x) v Smokes(?y)\n"
        "-1 EXIST ?Y (Knows(?Y, ?x)) ^ Smokes(?x)",
        PLAIN.replace("Knows(x, y)", "Knows(+x, +y)"),
        PLAIN.replace(" v ", " | "),
        "#fixweight // why\n\n" + PLAIN.replace("-1", "@-1"),
    ],
)
def test_each_dialect_means_the_same(text):
    ours, plain = (KnowledgeBase.parse(HEAD + each, evidence=FACTS) for each in (text, PLAIN))
    assert by_name(ours) == pytest.approx(by_name(plain))


def test_lower_case_names_are_constants_where_variables_have_a_question_mark():
    text = "t = {ann, x, mary-jo}\nP(t)\nlog(3) P(?x) ^ ?x != x\nP(mary-jo)."
    found = by_name(kb := KnowledgeBase.parse(text))
    assert found == pytest.approx({'P("ann")': 0.75, 'P("x")': 0.5, 'P("mary-jo")': 1})
    assert kb.index("P(ann)") == 0


@pytest.mark.parametrize(
    "formula",
    [
        "P(+x, y) ^ P(y, +z)",
        "P(+?x, ?y) ^ ?x < ?y",
        "FORALL x, y (P(+x, y) => P(y, (x + 1) % 3))",
        "P(+x, y) ^ P(y, (x-1) % 3)",
    ],
)
def test_a_plus_gives_each_constant_a_weight(formula):
    kb = KnowledgeBase.parse(f"t = {{0, 1, 2}}\nP(t, t)\n0.5 {formula} // why\n1 P(0, 1)")
    assert kb.weights.tolist() == [0.5] * 3 ** (1 + ("+z" in formula)) + [1]
    weights = torch.randn(len(kb.weights)).double()
    written = kb.with_weights(weights)
    assert torch.equal(written.weights, weights) and "// why" in written.text
    assert_close(written.marginals(), kb.marginals(weights=weights))


def test_learning_keeps_fixed_weights():
    kb = KnowledgeBase.parse("t = {A, B}\nP(t)\n#fixweight\nlog(2) P(+x)\n0 P(+x)")
    observed = torch.tensor([[1, 1], [1, 0], [1, 0], [0, 0]]).repeat(200, 1)
    learned = lipsense.learn_weights(kb, observed)
    assert learned.weights.exp().tolist() == pytest.approx([2, 3 / 2, 1 / 6], abs=0.01)
    assert "#fixweight\nlog(2) P(+x)\n" in learned.text


@pytest.mark.parametrize("seed", range(6))
def test_joins_on_closed_predicates_change_nothing(seed, monkeypatch):
    rng, people = random.Random(seed), "ABCD"
    pairs = rng.sample([(a, b) for a in people for b in people], 7)
    facts = "\n".join(f"{rng.choice(['', '', '?', '!'])}Knows({a}, {b})" for a, b in pairs[1:])
    text = HEAD + "person = {A, B, C, D}\n" + PLAIN + "\nKnows(x, x) => Smokes(x).\n"
    text += "0.3 Knows(x, y) ^ Knows(y, z) ^ Knows(w, B) ^ Smokes(z) ^ !Smokes(w)\n"
    text += "0.9 Knows(x, y) <=> Smokes(y)\n0.2 Knows(x, y) ^ Knows(y, x) ^ Smokes(x)"
    sensors = ["Knows({},{})".format(*pairs[0])]
    monkeypatch.setattr(signature, "MAX_CLOSED", 0)
    joined = by_name(
        KnowledgeBase.parse(text.replace("Knows", "*Knows", 1), sensors, evidence=facts)
    )
    monkeypatch.undo()
    monkeypatch.setattr(instances, "_MAX_JOINS", 0)
    plain = by_name(KnowledgeBase.parse(text, sensors, evidence=facts, closed_world="Knows"))
    assert len(joined) == 4 + 7 and plain == pytest.approx(dict.fromkeys(plain, 0) | joined)


def test_a_closed_predicate_may_have_far_too_many_atoms_to_list():
    text = (
        "t = {1, ..., 2000}\n*Link(t, t, t)\n*Unused(none)\nP(t!)\nlog(2000) Link(x, y, z) ^ P(z)"
    )
    kb = KnowledgeBase.parse(text + "\n1 Unused(u) v P(7)", [], evidence="Link(5, 6, 7)")
    assert len(kb.atoms) == 2001 and by_name(kb)["P(7)"] == pytest.approx(2000 / 3999)


def test_names_that_differ_in_letter_case_load_with_the_declaration_in_the_message():
    facts = "\n".join(f"P(Name{n})" for n in range(200)) + "\n!P(NAME0)\nP(NAME7)"
    with pytest.raises(InputError, match="line 201: NAME0 differs from Name0") as caught:
        KnowledgeBase.parse("P(t)", evidence=facts)
    declaration = str(caught.value).partition("in the rules: ")[2]
    assert len(KnowledgeBase.parse(f"{declaration}\nP(t)", evidence=facts).atoms) == 202


def test_each_database_is_a_network_of_its_own(tmp_path):
    (rules := tmp_path / "r.mln").write_text(HEAD + "1 Smokes(x)")
    (facts := tmp_path / "e.db").write_text("Smokes(A)\n---\n/*\n---\n*/\n?Smokes(B)\n--- // end\n")
    first, second = map(by_name, KnowledgeBase.read_all(rules, evidence=facts))
    assert first == {"Smokes(A)": 1, "Knows(A,A)": 0.5}
    assert second == pytest.approx({"Smokes(B)": 1 / (1 + math.exp(-1)), "Knows(B,B)": 0.5})
    facts.write_text("Smokes(A)\n---\nDrinks(A)")
    with pytest.raises(InputError, match="line 3: predicate Drinks"):
        list(KnowledgeBase.read_all(rules, evidence=facts))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 EXIST y (Knows(x, +y))", "cannot have a '.'"),
        ("#fixweight\nSmokes(x).", "cannot read"),
        ("1 Smokes(?x)\n1 Smokes(y)", "line 4: other variables have a"),
        ("Other(?x)", "needs a weight"),
        ("Other(+x)", "needs a weight"),
        ("1 Smokes|Knows(x)", "literal groups"),
        ("1 " + " v ".join(f"Smokes(+x{n})" for n in range(11)), "over 100000 weights"),
    ],
)
def test_errors(line, cause):
    with pytest.raises(InputError, match=cause):
        KnowledgeBase.parse(HEAD + line, evidence=FACTS)
