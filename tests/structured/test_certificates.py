"""Readers' bounds against enumeration, and against attacks through the whole model."""

import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lipsense import Classifier, KnowledgeBase, Reader, Structure, report_reader, rules
from lipsense.errors import UnsoundCertificateError
from lipsense.network.precision import Precision
from lipsense.structured import builders, margins

RULES = """
who = {A, B, C}
digit = {0, 1, 2}
total = {0, ..., 4}
Digit(who, digit!)
Sum(total!)
Odd
Digit(A, a) ^ Digit(B, b) => Sum(a + b).
0.7 Digit(C, 1) <=> Odd
-0.4 Sum(2) ^ Digit(C, 0)
!(Digit(A, 2) ^ Digit(C, 2)).
"""
WIRES = [(who, "scores", f"Digit({who}, *)") for who in "ABC"]
WORDS = ["aab", "abc", "bca", "ccc", "cab", "bbb", "ab", "abd"]
IDENTITY = Classifier(nn.Identity())
QUERIES = {
    None: lambda atom: True,
    "Sum": lambda atom: atom.startswith("Sum"),
    "Digit(C, *)": lambda atom: atom.startswith("Digit(C"),
    "Digit(A, 0)": lambda atom: atom == "Digit(A,0)",
}


def listed():
    """The digits [worlds, 3], the atoms [worlds, atoms] and the weight of each world of RULES."""
    atoms, found = KnowledgeBase.parse(RULES).atoms, []
    for a, b, c, odd in itertools.product(range(3), range(3), range(3), range(2)):
        true = {f"Digit(A,{a})", f"Digit(B,{b})", f"Digit(C,{c})", f"Sum({a + b})", "Odd" * odd}
        weight = 0.7 * ((c == 1) == odd) - 0.4 * (a + b == 2 and c == 0)
        if (a, c) != (2, 2):
            found.append(([a, b, c], [atom in true for atom in atoms], weight))
    digits, worlds, weights = zip(*found, strict=True)
    return atoms, torch.tensor(digits), torch.tensor(worlds), torch.tensor(weights).double()


def scores(x, symbols, weights=0.0):
    return x[:, torch.arange(x.shape[1]), symbols].sum(2) + weights


def radii(score, symbols, differs, cost):
    """Each input is its own scores. `cost` gives what a unit budget takes from a margin, from the
    inputs on which the two worlds differ."""
    top, best = score.max(1)
    changed = (symbols[best, None] != symbols).double()
    return ((top[:, None] - score) / cost(changed)).where(differs[best], torch.inf).amin(1)


def nearly(found, exact, share=0.002):
    assert (found <= exact).all()
    assert (found >= (exact * (1 - share) - 1e-4).clamp_max(1e3)).all()


@pytest.fixture
def x():
    return 2 * torch.randn(40, 3, 3, generator=torch.Generator().manual_seed(0)).double()


@pytest.mark.parametrize("query", QUERIES)
def test_each_query_matches_a_list_of_all_worlds(x, query):
    atoms, digits, worlds, weights = listed()
    asked = worlds[:, [QUERIES[query](atom) for atom in atoms]]
    differs, score = (asked[:, None] != asked).any(2), scores(x, digits, weights)
    reader = Reader(Structure(RULES, WIRES), {"scores": IDENTITY})
    cert = reader.certify(x, "linf", 0.1, query=query)
    nearly(cert.radius, radii(score, digits, differs, lambda changed: 2 * changed.sum(2)))
    expected = [
        [a for a, true in zip(atoms, world, strict=True) if true and QUERIES[query](a)]
        for world in worlds[score.argmax(1)]
    ]
    assert reader.structure.query(query).true_atoms(cert.prediction) == expected
    assert torch.equal(cert.prediction, reader(x, query))


def test_a_formula_with_a_budget_for_each_input(x):
    _, digits, _, weights = listed()
    holds, score = digits[:, 0] + digits[:, 1] >= 2, scores(x, digits, weights)
    reader, query = (
        Reader(Structure(RULES, WIRES), {"scores": IDENTITY}),
        "EXIST s (Sum(s) ^ s > 1)",
    )
    named, eps = dict(zip("ABC", x.unbind(1), strict=True)), {"C": 0.5, "B": 0.0, "A": 0.2}
    cert = reader.certify(named, "linf", eps, query=query)
    scales = torch.tensor([0.2, 0.0, 0.5]).double()
    exact = radii(score, digits, holds[:, None] != holds, lambda changed: 2 * changed @ scales)
    nearly(cert.radius, exact)
    assert torch.equal(cert.prediction.bool(), holds[score.argmax(1)])
    assert torch.equal(cert.certified, exact > 1)
    assert cert.radius.median() > reader.certify(named, "linf", eps).radius.median()


def test_a_word_list_with_rules_and_a_shared_budget(x):
    text = rules.symbols(3, ["a", "b", "c"]) + 'Hard\nHard <=> Symbol(0, "c").\n0.5 Hard\n'
    text += '!Symbol(2, "a").'
    words = torch.tensor([[ord(c) - 97 for c in w] for w in ["aab", "abc", "ccc", "cab", "bbb"]])
    score, differs = scores(x, words, 0.5 * (words[:, 0] == 2)), ~torch.eye(5, dtype=torch.bool)
    reader = Reader(builders.string(text, 3, WORDS), {"symbol": IDENTITY})
    assert torch.equal(reader(x, "Symbol"), words[score.argmax(1)])
    assert torch.equal(reader(x, 'Hard v Symbol(0, "b")'), reader(x, "Symbol")[:, 0].clamp_max(1))
    each, shared = (reader.certify(x, "l2", shared=way).radius for way in (False, True))
    nearly(each, radii(score, words, differs, lambda changed: 2**0.5 * changed.sum(2)))
    nearly(shared, radii(score, words, differs, lambda changed: (2 * changed.sum(2)).sqrt()), 0.1)
    assert (shared >= each * 0.999).all() and (shared > 1.3 * each).any()


def survives(x, limit, eps, faults):
    """Tries each set of faulty frames, and every corner of the others' boxes for each rival."""

    def evidence(frames):
        return (frames - frames.amax(2, keepdim=True)).clamp_min(-limit)

    best, kept = evidence(x).sum(1).argmax(1), torch.ones(len(x), dtype=torch.bool)
    corners = torch.tensor(list(itertools.product([-eps, eps], repeat=3))).double()
    moved = torch.stack([evidence(x + corner) for corner in corners])
    leads = (moved.take_along_dim(best[None, :, None, None], 3) - moved).amin(0)
    for taken in itertools.combinations(range(x.shape[1]), faults):
        total = leads.index_fill(1, torch.tensor(taken, dtype=torch.long), -limit).sum(1)
        kept &= (total.scatter(1, best[:, None], 1) > 1e-9).all(1)
    return kept


@pytest.mark.parametrize("listed_sets", [256, 0])
@pytest.mark.parametrize("faults", [0, 1, 2])
def test_arbitrary_frames_against_every_choice_of_them(faults, listed_sets, monkeypatch):
    monkeypatch.setattr(margins, "MOST_FAULT_SETS", listed_sets)
    x = torch.randn(300, 6, 3, generator=torch.Generator().manual_seed(1)).double()
    x[..., 0] += 1.2 + 0.8 * faults
    reader = Reader(builders.track(6, range(3), 1.5), {"symbol": IDENTITY})
    found = reader.certify(x, "linf", 0.3, faults=faults, search=False).certified
    exact = survives(x, 1.5, 0.3, faults)
    assert not (found & ~exact).any()
    assert 0.93 * exact.sum() < found.sum() < 290


def mixed_reader(text):
    """A picture gives a digit through two sensors, and a vector gives two Boolean atoms."""
    torch.manual_seed(0)

    def network(inputs, outputs):
        """Each output mostly follows one input."""
        first, last = nn.Linear(inputs, 6), nn.Linear(6, len(outputs))
        first.weight.data = torch.eye(6, inputs) + first.weight.data / 4
        last.weight.data = 4 * torch.eye(6)[outputs] + last.weight.data
        return nn.Sequential(nn.Flatten(), first, nn.ReLU(), last)

    wires = [
        ("left", "first", "Digit(A, *)"),
        ("right", "first", "Digit(B, *)"),
        ("right", "second", "Digit(C, *)"),
        ("more", "first", "Digit(A, *)"),
        ("note", "flags", ["Odd", "Digit(C, 2)"]),
        ("extra", "second", "Digit(A, *)"),
    ]
    sensors = {
        "first": Classifier(network(4, [0, 1, 2]), domain=(0, 1)),
        "second": Classifier(network(4, [2, 0, 1]), domain=(0, 1), classes=["2", "0", "1"]),
        "flags": network(3, [0, 1]),
    }
    shared = torch.rand(60, 1, 2, 2)
    x = {
        name: shared.lerp(torch.rand_like(shared), 0.2)
        for name in ("left", "right", "more", "extra")
    }
    return Reader(Structure(text, wires, limit=2.0), sensors), x | {"note": torch.randn(60, 3)}


@pytest.mark.parametrize(
    ("norm", "eps", "threat"),
    [
        ("linf", 0.05, {}),
        ("l2", 0.1, {"query": "Sum"}),
        ("l2", 0.25, {"query": "Odd v Sum(2)", "shared": True}),
        ("l2", 0.02, {"query": "Digit(A, 0)", "shared": True, "faults": 1}),
    ],
)
def test_no_attack_breaks_a_certificate_of_several_sensors(norm, eps, threat):
    # Three inputs vote on A, which outlasts a fault only if no rule links it to other inputs.
    reader, x = mixed_reader(RULES.partition("-0.4")[0] if "faults" in threat else RULES)
    certifier = {"flags": "interval+radius"}
    cert = reader.certify(x, norm, eps, certifier=certifier, search=False, **threat)
    found, fooled = reader.attack(x, cert.prediction, norm, eps, steps=12, restarts=2, **threat)
    assert cert.certified.any() and fooled.any()
    assert not (cert.certified & fooled).any()
    changed = (reader(found, threat.get("query")) != cert.prediction).view(60, -1).any(1)
    assert torch.equal(changed, fooled)
    order = torch.inf if norm == "linf" else 2
    moves = torch.stack([(found[n].double() - x[n]).flatten(1).norm(order, dim=1) for n in x], 1)
    moves = moves.sort(1).values[:, : 5 - threat.get("faults", 0)]
    assert (moves.norm(dim=1) if threat.get("shared") else moves).max() <= eps
    assert 0 <= found["left"].min() <= found["left"].max() <= 1


def test_boolean_sensors_against_every_corner():
    text = "A\nB\nC\nA => B.\n1.2 B <=> C"
    structure = Structure(text, [("u", "one", ["A", "B"]), ("v", "two", ["C"])])
    reader, kb = Reader(structure, {"one": IDENTITY, "two": IDENTITY}), KnowledgeBase.parse(text)
    z = 2 * torch.randn(200, 3, generator=torch.Generator().manual_seed(0)).double()
    cert = reader.certify({"u": z[:, :2], "v": z[:, 2:]}, "linf", 0.4)
    corners = torch.tensor(list(itertools.product([-0.4, 0.4], repeat=3)))
    kept = torch.stack([(kb.most_probable(z + c) == cert.prediction).all(1) for c in corners])
    assert torch.equal(cert.certified, kept.all(0))
    assert 20 < cert.certified.sum() < 180


@pytest.mark.parametrize("threat", [{}, {"shared": True}, {"faults": 1}])
def test_the_attack_nears_the_bound_and_exposes_a_broken_one(threat, monkeypatch):
    x = torch.randn(60, 5, 3, generator=torch.Generator().manual_seed(2)) + torch.tensor(
        [1.5, 0, 0]
    )
    reader = Reader(
        builders.track(5, range(3), 20.0 if not threat.get("faults") else 2.0), {"symbol": IDENTITY}
    )
    asked = reader, x, torch.zeros(60), "l2", [1.5 if threat.get("shared") else 0.5]
    (row,) = report_reader(*asked, **threat).rows
    assert 0.1 < row["certified"] <= row["attacked"] <= row["certified"] + 0.2 < row["clean"] + 0.1
    honest = margins.Margins.honest
    monkeypatch.setattr(margins.Margins, "honest", lambda *given: honest(*given) + 3)
    with pytest.raises(UnsoundCertificateError):
        report_reader(*asked, **threat)


@pytest.mark.parametrize(
    ("more", "linked"),
    [("", False), ("0.01 Sum(0, 3)", True), ("!Sum(0, 27).", True), ("0.5 Digit(2, 0, 1)", False)],
)
def test_doubt_about_other_inputs_counts_only_where_rules_link_them(more, linked):
    """The sum follows from the digits, so it links them only once a rule says more about it."""
    plain = builders.addition(3)
    reader = Reader(Structure(plain.worlds.text + more, plain.wires), {"symbol": IDENTITY})
    x = torch.zeros(1, 3, 10).index_fill(2, torch.tensor([4, 5]), 1.0)
    x[0, 0, 4] = 2
    radius = reader.certify(x, query="Digit(0, 0, *)").radius
    assert 0 < radius < 0.2 if linked else 0.499 < radius < 0.5


def test_a_last_softmax_does_not_reach_the_rules():
    """Added as probabilities, the two weak frames would outvote the one that the bounds favour."""
    model = Classifier(nn.Identity(), precision=Precision("float32", "softmax"))
    reader = Reader(builders.track(3, range(2)), {"symbol": model})
    x = torch.tensor([[[20.0, 0], [0, 2], [0, 2]]])
    cert = reader.certify(x)
    assert cert.prediction == reader(x) == 0
    assert 2.66 < cert.radius < 16 / 6


def test_a_tie_is_never_certified():
    reader = Reader(builders.addition(2), {"symbol": IDENTITY})
    x = torch.zeros(1, 2, 10)
    x[0, 0, 3] = x[0, 1, 4] = x[0, 1, 5] = 1
    assert not reader.certify(x, query="Sum").certified
    assert reader.certify(x, "linf", 0.2, query="EXIST s (Sum(0, s) ^ s > 6 ^ s < 9)").certified


@pytest.mark.parametrize(("terms", "places"), [(5, 1), (2, 15), (3, 2)])
def test_numbers_add_up(terms, places):
    digits = torch.randint(10, (30, terms, places), generator=torch.Generator().manual_seed(0))
    digits[0] = 9
    x, powers = (
        nn.functional.one_hot(digits.flatten(1)).double(),
        10 ** torch.arange(places).flip(0),
    )
    cert = Reader(builders.addition(terms, places), {"symbol": IDENTITY}).certify(x, query="Sum")
    assert torch.equal(
        (cert.prediction.view(30, -1) * powers).sum(1), (digits * powers).sum((1, 2))
    )
    assert_close(cert.radius, torch.full((30,), 0.5).double(), rtol=0, atol=1e-3)
