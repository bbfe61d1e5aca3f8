"""A rule that names a table's column is tied to that column."""

import csv
import io
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import lipsense
from commands import refused
from lipsense import Classifier, InputError, KnowledgeBase, Reasoner, cli
from lipsense.certification import ModelCertifier
from lipsense.reasoning import columns

LOANS = "answer = {Approve, Deny}\nClass(answer!)\nMinor\nMinor => !Class(Approve).\n"
RULES = """
c = {A, B, C}
limit = {1}
field = {Age}
doors = {2, 4}
Class(c!)
Wet
Is_Minor
Above(field, limit)
Doors(doors?)
Is_Minor => !Class(A).
Above(Age, 1) ^ Doors(2) => Class(B) v Class(A).
1.5 Doors(4) ^ Wet => Class(C)
-0.7 Wet ^ Class(B)
"""
FEATURES = ["u", "is minor", "Age", "doors"]


def tied_model(rules=RULES, decision="marginal"):
    kb = KnowledgeBase.parse(rules, ["Class(A)", "Class(B)", "Class(C)", "Wet"])
    reasoner = Reasoner.for_classes(kb, "ABC", decision=decision)
    layout = {"layout": {"features": FEATURES}}
    return Classifier(nn.Linear(4, 4).double(), reasoner, classes="ABC", settings=layout)


def rows(count):
    parts = torch.randn(count), torch.randint(2, (count,)), 2 * torch.rand(count)
    return torch.stack([*parts, torch.randint(2, 5, (count,))], 1).double()


def enumerated(model, x, decision):
    """The class scores, summed over the worlds that agree with the columns."""
    z, (_, minor, age, doors) = model.network(x), x.T
    two, four = ((doors > n - 0.5) & (doors <= n + 0.5) for n in (2, 4))
    scores = torch.empty(len(x), 3, 2, dtype=torch.float64)
    for y, wet in itertools.product(range(3), range(2)):
        broken = ((minor > 0.5) & (y == 0)) | ((age > 1) & two & (y == 2))
        soft = 1.5 * (~four | (not wet) | (y == 2)).double() - 0.7 * wet * (y == 1)
        scores[:, y, wet] = (z[:, y] + wet * z[:, 3] + soft).masked_fill(broken, -torch.inf)
    return scores.logsumexp(2) if decision == "marginal" else scores.amax(2)


def flips(model, x, norm, eps, decision, **options):
    """How many are certified, and how many sampled changes leave the possible classes."""
    found = lipsense.possible_classes(model, x, norm, eps, **options)
    certified = lipsense.certify(model, x, norm, eps, search=False, **options).certified
    assert torch.equal(certified, found.possible.sum(1) == 1)
    steps = torch.tensor(list(itertools.product([-1.0, 0, 1], repeat=4))).double()
    steps = steps if norm == "linf" else steps / steps.norm(dim=1, keepdim=True).clamp_min(1)
    answers = enumerated(model, (x[:, None] + eps * steps).flatten(0, 1), decision).argmax(1)
    return int(certified.sum()), int((~found.possible.gather(1, answers.view(len(x), -1))).sum())


@pytest.mark.parametrize("decision", ["marginal", "world"])
def test_scores_match_enumeration(decision):
    model, x = tied_model(decision=decision), rows(200)
    ours, theirs = model(x).softmax(1), enumerated(model, x, decision).softmax(1)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("decision", ["marginal", "world"])
@pytest.mark.parametrize(
    ("norm", "method"), [("linf", "exact"), ("l2", "exact"), ("linf", "lagrangian")]
)
def test_certificates_hold_where_a_column_can_flip(norm, method, decision):
    model, x = tied_model(decision=decision), rows(150)
    model.network[0].weight.data *= 0.1
    for eps in 0.2, 0.6:
        certified, broken = flips(model, x, norm, eps, decision, reasoning=method)
        assert not broken
        assert certified > 50 or eps > 0.5


def test_crown_and_float32_rows(lirpa):
    model, x = tied_model(), rows(40).float()
    found = lipsense.possible_classes(model, x, eps=0.2, certifier="interval+crown").possible
    assert torch.equal(
        found, lipsense.possible_classes(model, x, eps=0.2, certifier="crown").possible
    )
    assert not lipsense.pgd(model, x, found, eps=0.2, restarts=2, steps=10)[1].any()
    assert (found.sum(1) == 1).sum() > 10


def test_that_check_fails_if_the_columns_are_taken_as_fixed(monkeypatch):
    def fixed(self, learned, lower, upper):
        return moving(self, learned, (lower + upper) / 2, (lower + upper) / 2)

    moving, model = columns.Ties.bounds, tied_model()
    model.network[0].weight.data *= 0.1
    monkeypatch.setattr(columns.Ties, "bounds", fixed)
    assert flips(model, rows(150), "linf", 0.6, "marginal")[1]


def loans_model(outputs=2):
    network = nn.Linear(2, outputs).double()
    network.weight.data.zero_()
    network.weight.data[0, 0], network.bias.data = 1, torch.tensor([5.0, 0, -9][:outputs]).double()
    kb = KnowledgeBase.parse(LOANS, ["Class(Approve)", "Class(Deny)", "Minor"][:outputs])
    reasoner = Reasoner.for_classes(kb, ["Approve", "Deny"])
    return Classifier(network, reasoner, settings={"layout": {"features": ["income", "minor"]}})


@pytest.mark.parametrize("outputs", [2, 3], ids=["tied", "an older model's learned sensor"])
def test_the_radius_ends_where_the_column_flips_and_the_attack_gets_there(outputs):
    model, x = loans_model(outputs), torch.tensor([[0.0, 0], [0, 1]]).double()
    found = lipsense.certify(model, x, eps=0.4)
    assert found.prediction.tolist() == [0, 1]
    assert found.radius.tolist() == pytest.approx([0.5, 0.5], rel=1e-3)
    assert not lipsense.pgd(model, x, found.prediction, eps=0.499)[1].any()
    assert lipsense.pgd(model, x, found.prediction, eps=0.51)[1].all()


def test_no_logit_outvotes_a_column():
    model, x = loans_model(), torch.tensor([[1e5, 1], [1e7, 1], [1e30, 1]]).double()
    assert model.predict(x).tolist() == [1, -1, -1]
    assert lipsense.certify(model, x).certified.tolist() == [True, False, False]
    assert not lipsense.certify(model, x[:1], eps=1e7, units=[1, 0]).certified.any()


def test_the_class_logits_keep_their_tight_bound():
    """Both logits follow the income, so a box around each would lose the margin."""
    model, x = loans_model(), torch.zeros(1, 2).double()
    model.network[0].weight.data[1, 0] = 1
    batch = ModelCertifier(model, x, units=[1, 0]).prepare(x)
    margin = batch.margins(torch.arange(1), torch.tensor([100.0]).double(), None, batch.prediction)
    assert 4.99 < margin.item() < 5


def test_what_cannot_be_tied_is_refused():
    with pytest.raises(InputError, match="must hold TRUE and FALSE"):
        lipsense.certify(loans_model(), torch.tensor([[0.0, 2]]).double())
    with pytest.raises(InputError, match="outvote the columns"):
        loans_model().with_interface(lipsense.Interface())
    with pytest.raises(InputError, match="outweigh a column"):
        tied_model(RULES + "1e8 Wet")
    with pytest.raises(InputError, match=r"Above.*\^ Is_Minor, which the hard rules forbid"):
        x = torch.tensor([[0.0, 1, 2, 2]]).double()
        lipsense.certify(tied_model(RULES + "Is_Minor => !Above(Age, 1)."), x)


def test_a_row_that_leaves_the_model_no_class_is_refused():
    text = "answer = {Approve, Deny, Refer}\nClass(answer!)\nMinor\nMinor => Class(Refer).\n"
    model = loans_model().with_rules(text + "50 Class(Refer)", ["Approve", "Deny"])
    assert lipsense.certify(model, torch.zeros(1, 2).double(), eps=0.1).certified
    with pytest.raises(InputError, match="say Minor, so the hard rules allow none of the classes"):
        lipsense.certify(model, torch.eye(2).double())


def test_two_values_never_share_a_column():
    with pytest.raises(InputError, match="could both be 'change_1'"):
        columns.find_ties(['Change("-1")', "Change(1)"], ["change_1"])


@pytest.mark.parametrize(("suffix", "decision"), [("pt2", "world"), ("onnx", "marginal")])
def test_an_exported_model_reads_its_columns(suffix, decision, tmp_path):
    runtime = pytest.importorskip("onnxruntime") if suffix == "onnx" else None
    model, x, path = tied_model(decision=decision), rows(60), tmp_path / f"model.{suffix}"
    x[:20, 2], x[20:30, 2], x[-1, 0] = 1, 1 + 2.0**-52, 1e9  # at the threshold, past it, abstaining
    model.input_shape = (4,)
    lipsense.save(model, tmp_path / "model")
    cli.main(["export", str(tmp_path / "model"), str(path)])
    if runtime:
        scores = torch.tensor(runtime.InferenceSession(path).run(None, {"input": x.numpy()})[0])
        assert torch.equal(lipsense.load(path).predict(x), model.predict(x))
    else:
        scores = torch.export.load(path).module()(x)
    expected = enumerated(model, x[:-1], decision)
    torch.testing.assert_close(scores[:-1].softmax(1), expected.softmax(1))
    assert scores[-1].isnan().all()


@pytest.mark.parametrize(
    ("atom", "truths"),
    [
        ("Smoker", [0, 1]),
        ("Has(Smoker)", [0, 1]),
        ("Smoker(No)", [1, 0]),
        ("Colour(Red)", [1, 0]),
        ("Age(18)", [1, 0]),
        ("Above(Age,18)", [0, 1]),
        ("Below(Age,18)", [0, 0]),
        ('Below(Age,"18.5")', [1, 0]),
    ],
)
def test_ways_to_name_a_column(atom, truths):
    (tie,) = columns.find_ties([atom], ["SMOKER", "colour_red", "age"]).values()
    table = [[0, 1, 18], [1, 0, 19]]
    assert [tie.low < row[tie.feature] <= tie.high for row in table] == truths


@pytest.fixture
def loans(tmp_path, monkeypatch):
    """The labels ignore the rule, so a learned sensor would never fire."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    pairs = zip(random.normal(size=200), random.random(200) < 0.3, strict=True)
    lines = [f"{n:.4f},{minor},{['Deny', 'Approve'][int(n > 0)]}\n" for n, minor in pairs]
    (tmp_path / "loans.csv").write_text("income,minor,label\n" + "".join(lines))
    (tmp_path / "loans.mln").write_text(LOANS)
    return tmp_path


def answers(capsys, *options):
    capsys.readouterr()
    cli.main(["predict", "out/model.safetensors", "loans.csv", "--csv", *options])
    found = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    with open("loans.csv") as file:  # noqa: PTH123
        pairs = list(zip(csv.DictReader(file), found, strict=True))
    minors = [line for row, line in pairs if row["minor"] == "True"]
    adults = [row["label"] == line["class"] for row, line in pairs if row["minor"] == "False"]
    assert {(line["class"], line["certified"]) for line in minors} == {("Deny", "1")}
    assert {line["rules"] for line in minors} == {"line 4 (decisive): Minor => !Class(Approve)."}
    assert np.mean(adults) > 0.9


def test_a_trained_model_obeys_the_rule(loans, capsys):
    cli.main(["train", "loans.csv", "--rules", "loans.mln", "--epochs", "40", "--out", "out"])
    answers(capsys)


def test_so_does_one_that_gets_the_rule_later(loans, capsys):
    (loans / "out").mkdir()
    lipsense.save(lipsense.train("loans.csv", epochs=40), "out/model.safetensors")
    answers(capsys, "--rules", "loans.mln")


@pytest.mark.parametrize(
    ("rules", "options", "cause"),
    [
        ("Income", [], "must hold TRUE and FALSE"),
        ("level = {High}\nIncome(level)", [], "cannot tie Income(High)"),
        ("who = {Minor}\nLikes(who)", [], "cannot tie Likes(Minor)"),
        ("", ["--ignore", "minor"], "the model does not read it"),
    ],
)
def test_a_named_column_never_becomes_a_sensor(loans, capsys, rules, options, cause):
    (loans / "loans.mln").write_text(LOANS + rules)
    command = ["train", "loans.csv", "--rules", "loans.mln", *options]
    assert cause in refused(capsys, cli.main, command)


def test_a_saved_model_keeps_ties_that_were_given_to_its_reasoner(tmp_path):
    kb = KnowledgeBase.parse(LOANS, ["Class(Approve)", "Class(Deny)"])
    reasoner = Reasoner(kb, kb.sensors, features=["income", "minor"])
    layer = nn.Linear(2, 2)
    layer.weight.data, layer.bias.data = torch.zeros(2, 2), torch.tensor([5.0, 0])
    lipsense.save(Classifier(layer, reasoner), tmp_path / "m")
    x = torch.tensor([[0.3, 0], [0.3, 1]])
    assert lipsense.load(tmp_path / "m").predict(x).tolist() == [0, 1]
