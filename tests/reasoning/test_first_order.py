"""Variables, quantifiers, evidence and builders, against the same models written in Python."""

import itertools
import math
import re

import pytest
import torch
from torch.testing import assert_close

import lipsense
from lipsense import InputError, KnowledgeBase, rules

PEOPLE = "Ann", "Bob"
HEAD = "person = {Ann, Bob}\nSmokes(person)\nKnows(person, person)\n"


def enumerated(atoms, score):
    """Marginals, where `score` takes the set of true atoms."""
    worlds = torch.tensor(list(itertools.product([0.0, 1.0], repeat=len(atoms)))).double()
    scores = [score({a for a, bit in zip(atoms, w, strict=True) if bit}) for w in worlds.tolist()]
    return torch.tensor(scores, dtype=torch.float64).softmax(0) @ worlds


def smokes(w, x):
    return f"Smokes({x})" in w


def knows(w, x, y):
    return f"Knows({x},{y})" in w


PAIRS = list(itertools.product(PEOPLE, repeat=2))
COUNTS = {  # a formula, and how many of its groundings hold in a world
    "Knows(x, y) => (Smokes(x) <=> Smokes(y))": lambda w: sum(
        not knows(w, x, y) or smokes(w, x) == smokes(w, y) for x, y in PAIRS
    ),
    "EXIST y (Knows(x, y)) => Smokes(x)": lambda w: sum(
        not any(knows(w, x, y) for y in PEOPLE) or smokes(w, x) for x in PEOPLE
    ),
    "EXIST y Knows(x, y) => Smokes(x)": lambda w: sum(
        any(not knows(w, x, y) or smokes(w, x) for y in PEOPLE) for x in PEOPLE
    ),
    "exist x, y (Knows(x, y) ^ x != y)": lambda w: any(knows(w, x, y) for x, y in PAIRS if x != y),
    "Smokes(x) ^ FORALL y (Knows(x, y))": lambda w: sum(
        smokes(w, x) and all(knows(w, x, y) for y in PEOPLE) for x in PEOPLE
    ),
    "EXIST x EXIST y (Knows(x, y)) => Smokes(Ann)": lambda w: (
        not any(knows(w, x, y) for x, y in PAIRS) or smokes(w, "Ann")
    ),
    "FORALL x Smokes(x)": lambda w: sum(smokes(w, x) for x in PEOPLE),
    "!(x = v) ^ Knows(x, v) v x = Ann ^ Smokes(v)": lambda w: sum(
        (x != v and knows(w, x, v)) or (x == "Ann" and smokes(w, v)) for x, v in PAIRS
    ),
    "x =/= y => Knows(x, y) ^ Smokes(Bob)": lambda w: sum(
        x == y or (knows(w, x, y) and smokes(w, "Bob")) for x, y in PAIRS
    ),
}


@pytest.mark.parametrize("formula", COUNTS)
@pytest.mark.parametrize("evidence", ["", "Smokes(Bob)\n!Knows(Ann, Bob)"])
def test_each_grounding_of_a_whole_formula_gains_the_weight(formula, evidence):
    def score(w):
        fits = not evidence or (smokes(w, "Bob") and not knows(w, "Ann", "Bob"))
        return 0.7 * COUNTS[formula](w) if fits else -math.inf

    kb = KnowledgeBase.parse(f"{HEAD}0.7 {formula}", evidence=evidence)
    assert_close(kb.marginals()[0], enumerated(kb.atoms, score))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("log(0.9/0.1)", math.log(9)),
        ("logx(0)", -100),
        ("-logx( .5 )", math.log(2)),
        ("(1 + 2) * 3 - 1/4", 8.75),
        ("2*log(exp(1e-1))", 0.2),
    ],
)
def test_computed_weights(text, value):
    kb = KnowledgeBase.parse(f"t = {{A}}\nlog(t)\n{text} (log(A)) // why")
    assert kb.weights.tolist() == pytest.approx([value])
    assert kb.with_weights([1.25]).text == "t = {A}\nlog(t)\n1.25 (log(A)) // why"


def test_evidence_brings_constants_and_closes_the_world():
    text = "Lives(person, town!)\nOwns(person, pet?)\nKnows(person, person)\npet = {1, ..., 2}"
    evidence = "Lives(Ann, Ely)\n0 Lives(Bob, Rye)\n1.0 Knows(Ann, Bob).\n?Knows(Bob, Ann)"
    kb = KnowledgeBase.parse(text, evidence=evidence, closed_world="Knows")
    assert dict(zip(kb.atoms, kb.marginals()[0].tolist(), strict=True)) == pytest.approx(
        {"Lives(Ann,Ely)": 1, "Lives(Ann,Rye)": 0, "Lives(Bob,Ely)": 1, "Lives(Bob,Rye)": 0}
        | {f"Owns({person},{pet})": 1 / 3 for person in PEOPLE for pet in (1, 2)}
        | {"Knows(Ann,Ann)": 0, "Knows(Ann,Bob)": 1, "Knows(Bob,Ann)": 0.5, "Knows(Bob,Bob)": 0}
    )


@pytest.mark.parametrize(
    ("evidence", "cause"),
    [
        ("Smokes(Ann)\n!Smokes(Ann)", "line 2: it contradicts an earlier line"),
        ("Smokes(ann)", "line 1: ann differs from Ann only in letter case"),
        ("0.6 Smokes(Ann)", "line 1: soft evidence"),
        ("Drinks(Ann)", "line 1: predicate Drinks is not declared"),
        ("Smokes(Ann)\n---\nSmokes(Bob)", "line 3: several databases"),
        ("Knows(Bob, Bob)", "line 5: the hard rule contradicts itself or the evidence, x = Bob"),
        ("Best(Ann)\nBest(Bob)", r"makes 2 of the atoms Best\(!\) true"),
        ("!Best(Ann)\n!Best(Bob)", "makes 0 of the atoms"),
    ],
)
def test_bad_evidence(evidence, cause):
    with pytest.raises(InputError, match=cause):
        KnowledgeBase.parse(HEAD + "Best(person!)\n!Knows(x, x).", evidence=evidence)


def test_a_closed_world_leaves_sensors_open():
    kb = KnowledgeBase.parse("m = {01, ..., 02}\nP(m)", ["P(01)"], closed_world="P")
    assert kb.marginals([[math.log(3)]]).tolist() == [[pytest.approx(0.75), 0]]


def brute_force(kb, rule_text, evidence_text):
    """Enumerates the open atoms, and grounds each line as a Python expression over tensors."""
    true = {re.sub(r"\s", "", line) for line in evidence_text.splitlines()}
    text = re.sub(r"//.*", "", rule_text)
    declared = dict(re.findall(r"(?m)^(\w+)\(([^()]*)\)\s*$", text))
    types = {name: re.findall(r"\w+", kinds) for name, kinds in declared.items()}
    domains = {}
    for atom in kb.atoms:
        name, *constants = re.findall(r"\w+", atom)
        for kind, constant in zip(types[name], constants, strict=True):
            domains.setdefault(kind, {})[constant] = None
    unknown = [atom for atom in kb.atoms if atom not in true and f"!{atom}" not in true]
    bits = (torch.arange(2 ** len(unknown)) >> torch.arange(len(unknown))[:, None]) % 2 == 1
    value = {a: torch.full_like(bits[0], a in true) for a in kb.atoms}
    value |= dict(zip(unknown, bits, strict=True))
    score = torch.zeros(bits.shape[1], dtype=torch.float64)
    for name in (name for name in declared if "!" in declared[name]):
        for first in domains[types[name][0]]:
            block = [value[a] for a in kb.atoms if a.startswith(f"{name}({first},")]
            score[torch.stack(block).sum(0) != 1] = -torch.inf
    scope = {"log": math.log, "logx": lambda x: math.log(x) if x else -100}
    for line in (line.strip() for line in text.splitlines()):
        if not line or "{" in line or re.fullmatch(r"\w+\([^()]*\)", line):
            continue
        weight, formula = (None, line[:-1]) if line.endswith(".") else line.split(None, 1)
        if found := re.search(r"EXIST y \((\w+)\(x,y\)\)", formula):
            options = (f"{found[1]}(x,{c})" for c in domains[types[found[1]][1]])
            formula = formula.replace(found[0], f"({' v '.join(options)})")
        kinds = {
            term: kind
            for name, terms in re.findall(r"(\w+)\(([\w, ]+)\)", formula)
            for term, kind in zip(re.findall(r"\w+", terms), types[name], strict=True)
            if term.islower()
        }
        for constants in itertools.product(*(domains[kind] for kind in kinds.values())):
            ground = formula.replace(", ", ",")
            for term, constant in zip(kinds, constants, strict=True):
                ground = re.sub(rf"\b{term}\b", constant, ground)
            ground = re.sub(r"\w+\([\w,]+\)", r"value['\g<0>']", ground)
            for old, new in ("<=>", "=="), ("=>", "<="), ("!", "~"), ("^", "&"), (" v ", "|"):
                ground = ground.replace(old, new)
            holds = eval(ground, {"value": value})
            score += (
                torch.where(holds, 0, -torch.inf)
                if weight is None
                else holds.double() * eval(weight, scope)
            )
    return torch.stack([value[atom] for atom in kb.atoms]).double() @ score.softmax(0)


def by_pgmpy(kb, logits=None):
    from pgmpy.inference import VariableElimination

    found, engine = kb.marginals(logits)[0].clone(), VariableElimination(kb.to_pgmpy(logits))
    for variable in kb.program.variables:
        table = engine.query([variable.name], elimination_order=None, show_progress=False).values
        found[list(variable.atoms)] = torch.tensor(table / table.sum())[: len(variable.atoms)]
    return found


def test_every_reference_file_with_its_evidence(reference):
    folder, seen = reference / "mln_files", 0
    for path in folder.glob("*/*.mln"):
        for evidence in path.parent.glob("*.db"):
            closed = ["Friends"] * (evidence.stem in ("smoking-test", "smoking-train"))
            kb = KnowledgeBase.read(path, evidence=evidence, closed_world=closed)
            facts = evidence.read_text()
            listed = re.sub(" ", "", facts).split()
            absent = [a for a in kb.atoms if closed and "Friends" in a and a not in listed]
            facts += "".join(f"\n!{atom}" for atom in absent)
            expected = brute_force(kb, path.read_text(), facts)
            assert_close(kb.marginals()[0], expected, atol=1e-9, rtol=0)
            seen += 1
    assert seen == 16


def test_the_export_to_pgmpy_keeps_categories_sensors_and_equal_factors():
    pytest.importorskip("pgmpy")
    text = HEAD + "Best(person!)\nPet(person?)\n1 Best(x) ^ Smokes(x)\n1 Best(x) ^ Smokes(x)\n"
    text += "-2 Knows(x, y) ^ Pet(y) => Smokes(x)\nPet(x) => !Best(x).\nAlone"
    kb = KnowledgeBase.parse(text, evidence="Knows(Ann, Bob)")
    logits = torch.randn(1, len(kb.sensors))
    assert_close(kb.marginals(logits)[0], by_pgmpy(kb, logits), atol=1e-9, rtol=0)


def test_a_table_factor():
    kb = KnowledgeBase.parse("A\nB\n" + rules.table_factor(["A", "B"], [0, 3, 2, 2]))
    assert kb.marginals()[0].tolist() == pytest.approx([4 / 7, 5 / 7])
    classes, table = ["Class(0)", "Class(1)", "Class(2)"], torch.rand(3, 2).double()
    kb = KnowledgeBase.parse(
        rules.one_of(range(3)) + "A\n" + rules.table_factor([classes, "A"], table)
    )
    assert_close(kb.marginals()[0], torch.cat([table.sum(1), table.sum(0)[1:]]) / table.sum())
    with pytest.raises(InputError, match="shape"):
        rules.table_factor([classes, "A"], table.T)


def test_attributes_and_a_hierarchy_join():
    text = rules.class_attributes({"house cat": ["fur"], "Hen": ["wings"], "Bat": ["fur", "wings"]})
    text += rules.hierarchy({"animal": ["mammal", "Hen"], "mammal": ["house cat", "Bat"]})
    kb = KnowledgeBase.parse(text, evidence='Has("wings")\nKind("mammal")')
    true = [atom for atom, bit in zip(kb.atoms, kb.most_probable()[0], strict=True) if bit]
    assert true == ["Class(Bat)", 'Has("fur")', 'Has("wings")', 'Kind("animal")', 'Kind("mammal")']
    with pytest.raises(InputError, match="cycle"):
        rules.hierarchy({"a": ["b"], "b": ["a"]})
    with pytest.raises(InputError, match="quote"):
        rules.one_of(['a") v Class("b'])


def test_luhn_accepts_the_textbook_number_and_no_single_change_of_it():
    kb = KnowledgeBase.parse(rules.luhn(11))
    observed = torch.full((12, len(kb.atoms)), torch.nan)
    for changed, row in enumerate(observed):
        for place, digit in enumerate("79927398713"):
            row[kb.index(f"Symbol({place},{(int(digit) + (place == changed)) % 10})")] = 1
    expected = [-math.inf] * 11 + [-10 * math.log(10)]
    assert kb.log_likelihood(observed).tolist() == pytest.approx(expected)


def test_learning_recovers_the_weights_behind_a_sample():
    text = HEAD + "1.2 Knows(x, y) => Smokes(y)\n-0.8 Smokes(x)"
    kb = KnowledgeBase.parse(text, ["Smokes(Ann)"])
    worlds = torch.tensor(list(itertools.product([0.0, 1.0], repeat=6)))
    logits = torch.randn(4000, 1)
    scores = kb.log_likelihood(worlds) + logits * worlds[:, 0]
    observed = worlds[scores.softmax(1).multinomial(1)[:, 0]]
    observed[::2, 3] = torch.nan
    learned = lipsense.learn_weights(kb.with_weights([0, 0]), observed, logits)
    assert learned.weights.tolist() == pytest.approx([1.2, -0.8], abs=0.1)
    with pytest.raises(InputError, match="observation 0 breaks"):
        lipsense.learn_weights(KnowledgeBase.parse("A\n1 A\nA."), [[0]])
