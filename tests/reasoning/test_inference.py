import json
import math

import pytest
import torch
from torch.testing import assert_close

from lipsense import Classifier, InputError, KnowledgeBase
from lipsense.reasoning.decision import Reasoner
from lipsense.reasoning.odds import Odds
from lipsense.rules import reasoner_for
from lipsense.specification import Box

NO_SENSORS = torch.zeros(1, 0)


def encloses(network, method):
    lower, upper = network.box()
    low, high = network.kb.bounds(lower, upper, method)
    truth = network.over_box(lower, upper)
    return bool(((low - 1e-14 <= truth) & (truth <= high + 1e-14)).all())


def test_marginals_and_their_gradients_match_enumeration(network):
    logits = torch.randn(4, 5, dtype=torch.float64, requires_grad=True)
    ours, truth = network.kb.marginals(logits), network.marginals(logits)
    assert_close(ours, truth, atol=1e-12, rtol=0)
    weights = torch.randn_like(ours)
    assert_close(*(torch.autograd.grad(m, logits, weights)[0] for m in (ours, truth)))


def test_exact_bounds_match_enumeration(network):
    lower, upper = network.box()
    truth = network.over_box(lower, upper).aminmax(dim=0)
    assert_close(network.kb.bounds(lower, upper, "exact"), tuple(truth), atol=1e-9, rtol=0)


def test_lagrangian_bounds_enclose_enumeration(network):
    assert encloses(network, "lagrangian")


def test_the_enclosure_test_catches_a_bound_taken_at_the_centre(network, monkeypatch):
    def broken(self, lower, upper):
        return self.a.log_partition((lower + upper) / 2) - self.b.log_partition((lower + upper) / 2)

    monkeypatch.setattr(Odds, "_lagrangian", broken)
    network.kb.sensed[:] = True
    monkeypatch.setattr(Odds, "_direction", torch.zeros(len(network.kb.atoms)))
    assert not encloses(network, "lagrangian")


def test_class_margins_match_enumeration(network):
    open_atoms = (network.kb.tree.settled == 0).nonzero()[:3, 0].tolist()
    reasoner = Reasoner(network.kb, [network.kb.atoms[atom] for atom in open_atoms])
    lower, upper = network.box()
    scores = network.over_box(lower, upper)[..., open_atoms].log()
    assert_close(reasoner.scores(lower), scores[0])
    least = (scores[..., :1] - scores[..., 1:]).amin(0)
    exact, lagrangian = (reasoner.margins(Box(lower, upper), 0, m) for m in ("exact", "lagrangian"))
    assert_close(exact, least, atol=1e-8, rtol=0)
    assert (exact < least).all()
    assert (lagrangian < least).all()


def test_reference_cases(reference):
    widths = {"exact": 0, "lagrangian": 0}
    for case in json.loads((reference / "mln_cases.json").read_text()):
        kb = KnowledgeBase.parse(case["rules"], sensors=case["sensors"])
        assert kb.atoms == case["atoms"]
        keys = "logits", "lower", "upper", "marginals", "min", "max"
        logits, lower, upper, marginals, least, most = (
            torch.tensor([case[key]], dtype=torch.float64) for key in keys
        )
        assert_close(kb.marginals(logits), marginals, atol=1e-9, rtol=0)
        assert_close(kb.bounds(lower, upper, "exact"), (least, most), atol=1e-9, rtol=0)
        low, high = kb.bounds(lower, upper, "lagrangian")
        assert ((low <= least) & (most.clamp_max(1) <= high)).all()  # some are 1 + 2e-15
        widths["exact"] += (most - least).sum()
        widths["lagrangian"] += (high - low).sum()
    assert widths["lagrangian"] < 1.65 * widths["exact"]


def test_marginals_match_pgmpy():
    pytest.importorskip("pgmpy")
    from pgmpy.factors.discrete import DiscreteFactor
    from pgmpy.inference import VariableElimination
    from pgmpy.models import DiscreteMarkovNetwork

    names, weights = [f"A{i}" for i in range(24)], torch.randn(24).tolist()
    edges = [(names[i], names[(i + 1) % 24]) for i in range(24)]
    oracle = DiscreteMarkovNetwork(edges)
    rules = list(names)
    for (a, b), weight in zip(edges, weights, strict=True):
        rules.append(f"{weight} {a} => {b}")
        oracle.add_factors(DiscreteFactor([a, b], [2, 2], [1, 1, math.exp(-weight), 1]))
    ours = KnowledgeBase.parse("\n".join(rules), []).marginals(NO_SENSORS)[0]
    for index in 0, 11, 23:
        table = VariableElimination(oracle).query([names[index]], show_progress=False).values
        assert ours[index].item() == pytest.approx(table[1] / table.sum(), abs=1e-9)


def test_the_largest_marginal_is_not_the_most_probable_world():
    kb = KnowledgeBase.parse(f"A\nB\nA v B.\n{math.log(3)} !A ^ B\n{math.log(2)} A", [])
    assert kb.marginals(NO_SENSORS)[0, 0].item() == pytest.approx(4 / 7)


@pytest.mark.parametrize("weight", [1000, -1000])
def test_a_chain_of_forty_atoms_with_huge_weights(weight):
    rules = [f"A{i}" for i in range(40)] + [f"{weight} A{i} <=> A{i + 1}" for i in range(39)]
    kb = KnowledgeBase.parse("\n".join(rules))
    logits = torch.zeros(1, 40, dtype=torch.float64)
    logits[0, 0] = 1
    expected = torch.tensor([math.copysign(1, weight) ** i for i in range(40)]).double().sigmoid()
    assert_close(kb.marginals(logits)[0], expected, atol=1e-9, rtol=0)
    with pytest.raises(InputError, match="lagrangian"):
        KnowledgeBase.parse("\n".join(rules)).bounds(logits - 1, logits + 1, "exact")
    low, high = KnowledgeBase.parse("\n".join(rules), ["A0"]).bounds([[0.5]], [[1.5]], "lagrangian")
    assert ((low < expected) & (expected < high) & (high - low < 0.21)).all()


def test_identical_formulas_both_count():
    kb = KnowledgeBase.parse("A\n0.5 A\n0.5 A", [])
    assert kb.marginals(NO_SENSORS).item() == pytest.approx(1 / (1 + math.exp(-1)))


@pytest.mark.parametrize("method", ["exact", "lagrangian"])
def test_a_sensor_that_is_already_wrong_can_still_move_both_ways(method):
    low, high = KnowledgeBase.parse("A\n2 A").bounds([[-4.0]], [[-2.0]], method)
    assert (low.item(), high.item()) == pytest.approx((1 / (1 + math.exp(2)), 0.5))


def test_the_papers_counterexample_for_independent_multipliers():
    _, high = KnowledgeBase.parse("A").bounds([[-1.0]], [[1.0]], "lagrangian")
    assert high.item() == pytest.approx(0.731, abs=1e-3)


@pytest.mark.parametrize(
    ("lower", "upper", "method", "cause"),
    [
        ([[math.nan]], [[1.0]], "exact", "NaN"),
        ([[0.0]], [[math.inf]], "lagrangian", "infinite"),
        ([[1.0]], [[0.0]], "exact", "lower <= upper"),
        ([[0.0, 0.0]], [[1.0, 1.0]], "exact", r"\[batch, 1\]"),
        ([[0.0]], [[1.0]], "best", "'exact' or 'lagrangian'"),
    ],
)
def test_bad_boxes_are_refused(lower, upper, method, cause):
    with pytest.raises(InputError, match=cause):
        KnowledgeBase.parse("A").bounds(lower, upper, method)


@pytest.mark.parametrize(
    ("shipped", "classes"),
    [
        ("digits", "0 1 2 3 4 5 6 7 8 9"),
        ("cifar10", "airplane automobile bird cat deer dog frog horse ship truck"),
    ],
)
def test_shipped_attributes_tell_all_classes_apart(shipped, classes):
    reasoner = reasoner_for(classes.split(), shipped)
    codes = reasoner.linearise(torch.zeros(1, len(reasoner.kb.sensors)))[0][0]
    assert reasoner.linear
    assert reasoner.class_sensors == list(range(10))
    assert len(codes[:, 10:].unique(dim=0)) == 10


def test_a_logit_that_would_drown_the_others_is_refused():
    kb = KnowledgeBase.parse("A\nB")
    assert kb.marginals([[1e9, 2.0]])[0, 1].item() == pytest.approx(0.8807971, abs=1e-6)
    with pytest.raises(InputError, match="past"):
        kb.marginals([[1e20, 2.0]])


def test_class_atoms_come_from_one_predicate():
    text = 'k = {Cat, Dog}\nw = {"cat", "dog", Truck}\nClass(k!)\nHeard(w)'
    kb = KnowledgeBase.parse(text)
    assert Reasoner.for_classes(kb, ["dog", "cat"]).class_atoms == ["Class(Dog)", "Class(Cat)"]
    with pytest.raises(InputError, match="'truck' needs"):
        Reasoner.for_classes(kb, ["cat", "truck"])
    with pytest.raises(InputError, match="several predicates"):
        Reasoner.for_classes(KnowledgeBase.parse(text.replace("Class", "Is")), ["cat", "dog"])


@pytest.mark.parametrize("with_reasoner", [False, True])
def test_new_rules_keep_each_sensor_with_its_class(with_reasoner):
    classes = sorted(map(str, range(12)))  # "10" comes third
    model = Classifier(torch.nn.Identity(), reasoner_for(classes, None) if with_reasoner else None)
    ruled = model.with_rules("k = {" + ", ".join(map(str, range(12))) + "}\nClass(k!)", classes)
    assert ruled(torch.eye(12)).argmax(1).tolist() == list(range(12))
