import json
import math

import pytest
import torch
from torch.testing import assert_close

from lipsense import Classifier, InputError, KnowledgeBase
from lipsense.reasoning import circuit
from lipsense.reasoning.decision import Reasoner
from lipsense.reasoning.odds import METHODS, Method, Odds
from lipsense.rules import reasoner_for
from lipsense.specification import Box
from lipsense.storage import export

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


def test_branching_closes_in_on_the_exact_bounds(network):
    box = network.box()
    found = [network.kb.bounds(*box, "lagrangian", branches=n) for n in (0, 2, 6, 2000)]
    exact = network.kb.bounds(*box)
    assert (exact.method, found[1].method) == ("exact", "lagrangian, 2 branches")
    for low, high in found:
        assert ((low <= exact[0] + 1e-9) & (exact[1] <= high + 1e-9)).all()
    assert_close(tuple(found[-1]), tuple(exact), atol=1e-7, rtol=0)


def test_the_enclosure_test_catches_a_bound_taken_at_the_centre(network, monkeypatch):
    sound = Odds.lower_bound

    def broken(self, lower, upper, method):
        return sound(self, (lower + upper) / 2, (lower + upper) / 2, method)

    monkeypatch.setattr(Odds, "lower_bound", broken)
    assert not encloses(network, "lagrangian")


@pytest.mark.parametrize("decision", ["marginal", "world"])
def test_class_margins_match_enumeration(network, decision):
    open_atoms = (network.kb.tree.settled() == 0).nonzero()[0][:3].tolist()
    reasoner = Reasoner(network.kb, [network.kb.atoms[atom] for atom in open_atoms], decision)
    lower, upper = network.box()
    worlds = network.scores(network.points(lower, upper)).log_softmax(-1)
    held = worlds[..., None].where(network.worlds[:, open_atoms], -torch.inf)
    scores = held.logsumexp(2) if decision == "marginal" else held.amax(2)
    assert_close(reasoner.scores(lower), scores[0])
    least = (scores[..., :1] - scores[..., 1:]).amin(0)
    exact, lagrangian = (reasoner.margins(Box(lower, upper), 0, Method(m)) for m in METHODS)
    assert_close(exact, least, atol=1e-8, rtol=0)
    assert (exact < least).all()
    assert (lagrangian < least).all()


def test_the_most_probable_world_and_its_margin_match_enumeration(network):
    centre = 3 * torch.randn(12, 5, dtype=torch.float64)
    reach = torch.rand_like(centre) * torch.logspace(-3, 0.5, 12)[:, None]
    world = network.kb.most_probable(centre)
    own = (network.worlds == world[:, None]).all(2)
    assert_close(network.scores(centre)[own], network.scores(centre).amax(1))
    scores = network.scores(network.points(centre - reach, centre + reach))
    least = (scores[:, own] - scores.masked_fill(own, -torch.inf).amax(2)).amin(0)
    found = network.kb.world_margin(world, centre - reach, centre + reach)
    assert_close(found, least, atol=1e-8, rtol=0)
    assert (found < least).all()


def test_the_likelihood_of_partial_observations_matches_enumeration(network):
    logits = torch.randn(6, 5, dtype=torch.float64)
    worlds = network.worlds[network.scores(logits).softmax(1).multinomial(1)[:, 0]]
    observed = worlds.double().where(torch.rand(worlds.shape) < 0.6, torch.nan)
    agree = ((network.worlds == observed[:, None]) | observed[:, None].isnan()).all(2)
    expected = network.scores(logits).log_softmax(1).where(agree, -torch.inf).logsumexp(1)
    assert_close(network.kb.log_likelihood(observed, logits), expected)


def test_gradients_in_the_weights_match_finite_differences(network):
    logits, weights = torch.randn(2, 5).double(), network.kb.weights.requires_grad_()
    assert torch.autograd.gradcheck(lambda w: network.kb.marginals(logits, weights=w), weights)


def test_threads_change_nothing(network, monkeypatch):
    box = network.box()
    alone = network.kb.marginals(box[0]), *network.kb.bounds(*box, "lagrangian")
    monkeypatch.setattr(circuit, "_WORTH_THREADS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert_close((network.kb.marginals(box[0]), *network.kb.bounds(*box, "lagrangian")), alone)


def test_bounds_on_a_long_chain_stay_near_the_exact_ones():
    rules = [f"A{i}" for i in range(200)] + [f"1.5 A{i} <=> A{i + 1}" for i in range(199)]
    kb, logits = KnowledgeBase.parse("\n".join(rules)), 2 * torch.randn(3, 200).double()
    low, high = kb.bounds(logits - 0.5, logits + 0.5, "lagrangian")
    # Every link attracts, so each marginal rises with every logit.
    least, most = kb.marginals(logits - 0.5), kb.marginals(logits + 0.5)
    assert_close(tuple(kb.bounds(logits - 0.5, logits + 0.5)), (least, most), atol=1e-7, rtol=0)
    assert ((low <= least) & (most <= high)).all()
    assert (high - low).sum() < 1.3 * (most - least).sum()


def test_costly_work_is_refused():
    cells = [(row, column) for row in range(30) for column in range(30)]
    lines = [f"1 On({r},{c}) <=> On({r + d},{c + 1 - d})" for r, c in cells for d in (0, 1)]
    with pytest.raises(InputError, match="variables together"):
        KnowledgeBase.parse("\n".join(["On(row, column)", *lines])).marginals()
    wide, zeros = KnowledgeBase.parse("d = {1, ..., 4000}\nP(d!)"), torch.zeros(1, 4000)
    with pytest.raises(InputError, match="fewer atoms"):
        wide.bounds(zeros, zeros + 1)
    ring = [f"A{i}" for i in range(40)] + [f"1 A{i} <=> A{(i + 1) % 40}" for i in range(40)]
    kb, logits = KnowledgeBase.parse("\n".join(ring)), torch.zeros(1, 40)
    with pytest.raises(InputError, match="lagrangian"):
        kb.bounds(logits - 1, logits + 1, "exact")
    assert kb.bounds(logits, logits + 0.01, atoms="A0").method == "lagrangian + zones"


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
        branched = kb.bounds(lower, upper, "lagrangian", branches=1000)
        assert_close(branched, (least, most), atol=1e-7, rtol=0)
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
    assert kb.most_probable().tolist() == [[False, True]]


@pytest.mark.parametrize("weight", [1000, -1000])
def test_a_chain_of_forty_atoms_with_huge_weights(weight):
    rules = [f"A{i}" for i in range(40)] + [f"{weight} A{i} <=> A{i + 1}" for i in range(39)]
    kb = KnowledgeBase.parse("\n".join(rules))
    logits = torch.zeros(1, 40, dtype=torch.float64)
    logits[0, 0] = 1
    expected = torch.tensor([math.copysign(1, weight) ** i for i in range(40)]).double().sigmoid()
    assert_close(kb.marginals(logits)[0], expected, atol=1e-9, rtol=0)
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


@pytest.mark.parametrize("decision", ["marginal", "world"])
def test_an_exported_reasoner_gives_the_same_scores(network, decision):
    kb = network.kb
    atoms = [atom for atom, known in zip(kb.atoms, kb.tree.settled(), strict=True) if known >= 0]
    reasoner = Reasoner(kb, atoms[:3], decision)
    logits = 3 * torch.randn(4, 5, dtype=torch.float64)
    torch.testing.assert_close(export._scores(reasoner, logits), reasoner.scores(logits))
