"""Certificates over a table's categories and missing cells, against an exhaustive search."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import lipsense
from lipsense import Classifier, InputError, KnowledgeBase, Reasoner, cli, schema
from lipsense.threat import Threat

COLOURS = ["blue", "green", "red"]
LAYOUT = {
    "features": ["u", *(f"colour({name})" for name in COLOURS), "minor", "age"],
    "categories": {"colour": COLOURS, "minor": []},
    "ranges": [[-1, 0, 1], [0, 0, 1], [0, 1, 1], [0, 0, 1], [0, 0, 1], [0, 0.5, 2]],
}
UNITS = [1, 0, 0, 0, 0, 0.5]
RULES = """
c = {A, B, C}
colour = {Blue, Green, Red}
field = {Age}
limit = {1}
Class(c!)
Colour(colour!)
Minor
Above(field, limit)
Minor ^ Colour(Red) => !Class(A).
1.5 Above(Age, 1) => Class(B)
"""
# A row is (u, colour, minor, age), with None for a missing cell.
CELLS = [None, -0.8, 0.3], [None, 0, 1, 2], [None, 0, 1], [None, 0.2, 1.7]
ROWS = list(itertools.product(*CELLS))
ROWS = ROWS[:1] + ROWS[10::4] + ROWS[13::8]


def encoded(rows):
    def features(u, colour, minor, age):
        hot = [None] * 3 if colour is None else [colour == n for n in range(3)]
        return [math.nan if cell is None else float(cell) for cell in (u, *hot, minor, age)]

    return torch.tensor([features(*row) for row in rows], dtype=torch.float64)


def model_with(rules=None):
    torch.manual_seed(3)
    network = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3, bias=False)).double()
    network[0].weight.data *= 3
    reasoner = rules and Reasoner.for_classes(
        KnowledgeBase.parse(rules, [f"Class({name})" for name in "ABC"]), "ABC"
    )
    settings = {"layout": LAYOUT, "units": UNITS}
    return Classifier(network, reasoner, input_shape=[6], classes="ABC", settings=settings)


def stood_for(row, changes):
    u, colour, minor, age = row
    return [
        (a, b, c, d)
        for a in ([u] if u is not None else np.linspace(-1, 1, 7))
        for d in ([age] if age is not None else np.linspace(0, 2, 7))
        for b, c in itertools.product(range(3), range(2))
        if (colour not in (None, b)) + (minor not in (None, c)) <= changes
    ]


def reachable(model, norm, radii, changes):
    """Boolean [rows, classes], by trying every completion at the edge of its row's radius."""
    steps = torch.tensor([[a, 0, 0, 0, 0, b] for a in (-1.0, 0, 1) for b in (-1.0, 0, 1)]).double()
    steps = steps if norm == "linf" else steps / steps.norm(dim=1, keepdim=True).clamp_min(1)
    parts = [encoded(stood_for(row, changes)) for row in ROWS]
    owner = torch.repeat_interleave(torch.tensor(list(map(len, parts))))
    moves = radii[owner, None, None] * (1 - 1e-9) * steps * torch.tensor(UNITS)
    answers = model.predict((torch.cat(parts)[:, None] + moves).flatten(0, 1))
    found = torch.zeros(len(ROWS), 3, dtype=torch.bool)
    found[owner.repeat_interleave(len(steps)), answers] = True
    return found


def broken(model, norm="linf", changes=0, **options):
    """The certificate, and how many of its radii the search breaks."""
    found = lipsense.certify(model, encoded(ROWS), norm, category_changes=changes, **options)
    others = reachable(model, norm, found.radius, changes)
    others[range(len(ROWS)), found.prediction] = False
    return found, int((others.any(1) & found.certified).sum())


@pytest.mark.parametrize(
    ("rules", "norm", "certifier", "changes"),
    [
        (None, "linf", "interval", 0),
        (None, "l2", "radius", 1),
        (None, "linf", "radius", 2),
        (RULES, "linf", "interval", 1),
        (RULES, "l2", "radius", 0),
    ],
    ids=range(5),
)
def test_no_completion_breaks_a_radius(rules, norm, certifier, changes):
    found, count = broken(model_with(rules), norm, changes, certifier=certifier)
    assert not count
    assert 3 < found.certified[encoded(ROWS).isnan().any(1)].sum() < 30
    assert ("categories fixed" in found.covers) == (changes == 0)


def test_possible_classes_by_crown(lirpa):
    model, options = model_with(RULES), {"certifier": "crown", "category_changes": 1}
    possible = lipsense.possible_classes(model, encoded(ROWS), eps=0.1, **options).possible
    assert not (reachable(model, "linf", torch.full((len(ROWS),), 0.1), 1) & ~possible).any()
    assert not possible.all(1).all()


@pytest.mark.parametrize("changes", [0, 1])
def test_ranges_that_are_too_many_to_cut_are_covered_whole(monkeypatch, changes):
    monkeypatch.setattr(schema, "_CASES", 2)
    found, count = broken(model_with(RULES), changes=changes)
    assert found.certified.any() and not count


@pytest.mark.parametrize("fault", ["no gaps", "no changes", "centres"])
def test_that_search_finds_a_broken_bound(monkeypatch, fault):
    real = schema.Schema.cases

    def cases(self, x, rows):
        x = self.filled(x) if fault == "no gaps" else x
        for found in real(replace(self, changes=0) if fault == "no changes" else self, x, rows):
            centre = (found.lower + found.upper) / 2
            yield found._replace(lower=centre, upper=centre) if fault == "centres" else found

    monkeypatch.setattr(schema.Schema, "cases", cases)
    assert broken(model_with(), changes=int(fault == "no changes"))[1]


def test_a_ball_encloses_a_box():
    lower, upper = torch.tensor([[[0.0, 0, 5]], [[6, 4, 5]]]).double()
    eps, units = torch.ones(1).double(), torch.tensor([1, 0.5, 0]).double()
    for norm, expected in ("linf", 5), ("l2", 6):
        centre, wider = Threat(norm, units=units).enclosing(lower, upper, eps)
        assert centre.tolist() == [[3, 2, 5]] and expected <= wider < expected + 1e-6
    assert Threat("l2", units=units).enclosing(lower, upper + 1, eps)[1].isinf()


@pytest.mark.parametrize("changes", [0, 1])
def test_the_attack_finds_what_the_search_does_and_stays_inside(changes):
    model, x = model_with(RULES), encoded(ROWS)
    options = {"category_changes": changes, "steps": 1, "restarts": 1}
    points, fooled = lipsense.pgd(model, x, y := model.predict(x), **options)
    assert (fooled >= (reachable(model, "linf", torch.zeros(len(x)), changes).sum(1) > 1)).all()
    assert 0 < fooled.sum() < len(x) and (model.predict(points) != y)[fooled].all()
    model.check_inputs(points[fooled])
    moved = (points != x) & ~x.isnan()
    assert (moved[:, 1:4].any(1).int() + moved[:, 4] <= changes).all()
    low, _, high = torch.tensor(LAYOUT["ranges"]).T
    assert not moved[:, [0, 5]].any() and not ((points < low) | (points > high)).any()


def test_a_stored_or_exported_model_fills_missing_cells_alike(tmp_path):
    model, x = model_with(RULES), encoded(ROWS)
    lipsense.save(model, tmp_path / "m")
    assert torch.equal(model(x[:1]), model(encoded([(0, 1, 0, 0.5)])))
    assert torch.equal(lipsense.load(tmp_path / "m")(x), model(x))
    torch.testing.assert_close(lipsense.export(model).module()(x), model(x))


def test_raw_units_leave_the_categories_fixed():
    model, x = model_with(), encoded(ROWS[-6:])
    raw, ones = (lipsense.certify(model, x, units=u).radius for u in ("raw", [1, 0, 0, 0, 0, 1]))
    assert torch.equal(raw, ones) and raw.any()


def test_what_is_not_covered_is_refused():
    model, x = model_with(), encoded([(0.3, 1, 0, 0.2)])
    older = Classifier(model.network, settings={"layout": {"features": LAYOUT["features"]}})
    with pytest.raises(InputError, match="NaN"):
        lipsense.certify(older, encoded(ROWS[:1]))
    with pytest.raises(InputError, match="records a table's categories"):
        lipsense.certify(older, x, category_changes=1)
    with pytest.raises(InputError, match="'colour' needs 1 in one"):
        lipsense.certify(model, 2 * x)
    with pytest.raises(InputError, match="infinity"):
        lipsense.certify(model, x + math.inf)
    with pytest.raises(InputError, match=r"cannot tie Colour\(Pink\).*'blue', 'green', 'red'"):
        model.with_rules(RULES.replace("Blue", "Pink"), "ABC")
    with pytest.raises(InputError, match="over 10,000 variants"):
        schema.Schema(np.zeros((50, 3)), {str(n): slice(n, n + 1) for n in range(50)}, 3)


def flag_sensor(changes):
    """Its logit is u - 10 * flag."""
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, -10]])
    layout = {"features": ["u", "flag"], "categories": {"flag": []}, "category_changes": changes}
    return Classifier(layer, settings={"layout": layout | {"ranges": [[0, 1, 2], [0, 0, 1]]}})


def test_a_reader_claims_only_the_category_changes_that_it_covers():
    near, far = torch.tensor([[[1.0, 0]], [[20, 0]]])
    logits = lipsense.Structure("Ill", [("row", "s", ["Ill"])])
    with pytest.raises(InputError, match="wire its classes"):
        lipsense.Reader(logits, {"s": flag_sensor(1)}).certify({"row": near})
    fixed = lipsense.Reader(logits, {"s": flag_sensor(0)}).certify({"row": near})
    assert fixed.certified and fixed.covers == "categories fixed"

    rules, sensors = "v = {0, 1}\nA(v!)\nB(v!)", {"a": flag_sensor(1), "b": flag_sensor(0)}
    reader = lipsense.Reader(
        lipsense.Structure(rules, [("p", "a", "A(*)"), ("q", "b", "B(*)")]), sensors
    )
    found = reader.certify({"p": far, "q": near})
    assert found.certified and not reader.certify({"p": near, "q": near}).certified
    assert found.covers == "p: any 1 of the categories changed; q: categories fixed"
    both = lipsense.Structure(rules, [("p", "a", "A(*)"), ("p", "b", "B(*)")])
    with pytest.raises(InputError, match="categories that may change"):
        lipsense.Reader(both, sensors).certify({"p": far})


def test_a_smoothed_model_does_not_claim_missing_cells():
    x = torch.tensor([[5, 0], [math.nan, 1]])
    found = lipsense.certify(lipsense.smooth(flag_sensor(0), x, 0.1, draws=50), x, "l2")
    assert found.certified.tolist() == [True, False]
    assert found.covers == "categories fixed; abstaining on rows with missing cells"


def test_predict_takes_files_that_spell_their_headings_differently(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    lipsense.save(flag_sensor(0), "m")
    (tmp_path / "a.csv").write_text("u,flag\n1,0\n")
    (tmp_path / "b.csv").write_text("Flag,U\n0,1\n")
    cli.main(["predict", "m", "a.csv", "b.csv", "--csv"])
    _, first, second = capsys.readouterr().out.splitlines()
    assert first == second and first.startswith("line 2,1,")
