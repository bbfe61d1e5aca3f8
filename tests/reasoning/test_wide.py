"""Local bounds and zones, against enumeration."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from lipsense import InputError, KnowledgeBase
from lipsense.reasoning import bounding, compiler, conjunctions, zones
from lipsense.reasoning.local import LocalBounder


def encloses(bounds, truth):
    return bool(((bounds[0] - 1e-14 <= truth) & (truth <= bounds[1] + 1e-14)).all())


def linked(links, weights, more=()):
    atoms = [f"A{i}" for i in range(1 + max(map(max, links)))]
    formulas = [f"{w} A{a} <=> A{b}" for w, (a, b) in zip(weights, links, strict=False)]
    return KnowledgeBase.parse("\n".join([*atoms, *formulas, *more]))


def ring(n):
    return [(i, (i + 1) % n) for i in range(n)]


def ladder(n):
    return [(i, i + 2) for i in range(n - 2)] + [(i, i + 1) for i in range(0, n, 2)]


def at_corners(kb, lower, upper):
    corners = torch.tensor(list(itertools.product([False, True], repeat=lower.shape[1])))
    return kb.marginals(upper.where(corners, lower))


def test_local_bounds_enclose_enumeration_and_tighten(network):
    box, last = network.box(), (0, 1)
    truth = network.over_box(*box)
    for steps in 0, 30, 300, 3000, 100_000:
        low, high = found = network.kb.bounds(*box, "local", steps=steps)
        assert encloses(found, truth) and found.method == "local"
        assert ((last[0] <= low + 1e-9) & (high - 1e-9 <= last[1])).all()
        last = low, high


def test_local_bounds_end_at_the_marginals(network):
    logits = network.box()[0]
    for end in network.kb.bounds(logits, logits, "local", steps=10**8):
        assert_close(end, network.marginals(logits), atol=1e-5, rtol=0)


def test_rules_with_too_many_conjunctions_still_count(network, monkeypatch):
    monkeypatch.setattr(conjunctions, "MAX_CONJUNCTIONS", 1)
    box = network.box()
    assert encloses(network.kb.bounds(*box, "local"), network.over_box(*box))


@pytest.mark.parametrize("seed", range(8))
def test_variables_with_many_states_and_hard_rules(seed):
    rng = random.Random(seed)
    atoms = [f"{p}({i},{c})" for p in ("One", "Most") for i in range(2) for c in range(3)]
    lines = ["n = {0, 1}", "c = {0, 1, 2}", "One(n, c!)", "Most(n, c?)"]
    for count in range(8):
        parts = [rng.choice(["", "!"]) + atom for atom in rng.choices(atoms, k=3)]
        formula = "({} {} {}) v {}".format(parts[0], rng.choice(["^", "<=>"]), *parts[1:])
        lines.append(f"{rng.gauss(0, 2)} {formula}" if count > 1 else f"{formula}.")
    kb = KnowledgeBase.parse("\n".join(lines), rng.sample(atoms, 4))
    z = torch.randn(1, 4).double()
    for steps in 0, 100, 1000, 10_000:
        found = kb.bounds(z - 0.3, z + 0.3, "local", steps=steps)
        assert encloses(found, at_corners(kb, z - 0.3, z + 0.3))
    for end in kb.bounds(z, z, "local", steps=10**8):
        assert_close(end, kb.marginals(z), atol=1e-5, rtol=0)


def test_the_enclosure_test_catches_a_walk_that_ignores_what_lies_beyond_it(monkeypatch):
    kb, z, sound = linked(ring(6), [2] * 6), torch.ones(1, 6), LocalBounder._scores
    assert encloses(kb.bounds(z, z, "local", steps=50), kb.marginals(z))
    monkeypatch.setattr(LocalBounder, "_scores", lambda *a: (*sound(*a)[:2], sound(*a)[1]))
    assert not encloses(kb.bounds(z, z, "local", steps=50), kb.marginals(z))


def test_a_network_too_wide_for_a_tree_gets_bounds():
    kb = KnowledgeBase.parse("t = {1, ..., 160}\nP(t)\n0.004 P(x) ^ P(y) ^ x < y\n-1 P(x)", [])
    k = torch.arange(161).double()  # every world with k true atoms has the same score
    share = (0.002 * k * (k - 1) - k - (k + 1).lgamma() - (161 - k).lgamma()).softmax(0)
    rough, fine = (kb.bounds(atoms="P(7)", steps=steps) for steps in (0, None))
    assert not kb.tractable and fine.method == "local" and encloses(fine, share @ k / 160)
    assert fine[1] - fine[0] < 0.01 < 0.1 < rough[1] - rough[0]
    for exact in kb.marginals, kb.most_probable, lambda: kb.bounds(method="exact"):
        with pytest.raises(InputError, match="tie 160 variables together"):
            exact()
    with pytest.raises(InputError, match="steps must be"):
        kb.bounds(steps=-1)


def test_the_solver_and_the_tree_agree_on_contradictions(monkeypatch):
    rng, seen = random.Random(0), set()
    atoms = ["A", "B", "C", "One(0)", "One(1)", "One(2)"]
    for _ in range(40):
        lines = ["t = {0, 1, 2}", "One(t!)", "A", "B", "C"]
        for _ in range(4):
            a, b, c = (rng.choice(["", "!"]) + atom for atom in rng.sample(atoms, 3))
            one, other = rng.choices(["^", "v", "<=>"], k=2)
            lines.append(f"!({a} {one} {b}) {other} {c}.")
        outcomes = []
        for most in 100, 0:
            monkeypatch.setattr(compiler, "MAX_VARIABLES", most)
            try:
                kb = KnowledgeBase.parse("\n".join(lines))
                outcomes.append(bool(kb.bounds(steps=0)))
            except InputError as error:
                assert "contradict" in str(error)
                outcomes.append(False)
        seen.add(tuple(outcomes))
    assert seen == {(True, True), (False, False)}


def zone_bounds(kb, lower, upper):
    carrier = bounding.Bounder(kb.tree, kb.columns).zones
    assert carrier.affordable
    atoms = np.flatnonzero(kb.tree.settled() == 0)
    box = (kb.spread(end).numpy() for end in (lower, upper))
    return torch.from_numpy(carrier.log_odds(atoms, *box)).sigmoid().unbind(2), atoms


@pytest.mark.parametrize("links", [ring(11), ladder(12), [*ladder(8), (3, 8), (9, 10)]])
@pytest.mark.parametrize("scale", [1, 4, 300])
@pytest.mark.parametrize("more", [(), ("A2 v !A3.", "A6.", "A4 <=> A5.")])
def test_zones_enclose_every_corner(links, scale, more):
    kb = linked(links, (scale * torch.randn(len(links))).tolist(), more)
    z = torch.randn(1, len(kb.sensors)).double()
    for reach in 0, 0.1, torch.rand_like(z) * 2:
        found, atoms = zone_bounds(kb, z - reach, z + reach)
        truth = at_corners(kb, z - reach, z + reach)[:, atoms]
        assert encloses(found, truth)
        assert (found[1] - found[0]).sum() < 2 * (truth.amax(0) - truth.amin(0)).sum() + 1e-6


def test_zones_take_variables_with_three_states():
    text = "n = {0, ..., 3}\nc = {0, 1, 2}\nIs(n, c!)\nm = {0, ..., 9}\nOther(m)\n"
    text += "-1 Is(i, c) ^ Is(i + 1, c) ^ i < 3\n2 Is(i, c) ^ i < 3 ^ Is(i + 1, (c + i) % 3)"
    kb = KnowledgeBase.parse(text, [f"Is({i},{c})" for i in range(4) for c in (0, 2)])
    z = torch.randn(1, 8).double()
    found, atoms = zone_bounds(kb, z - 0.5, z + 0.5)
    assert encloses(found, at_corners(kb, z - 0.5, z + 0.5)[:, atoms])


def test_the_enclosure_test_catches_zones_that_miss_vertices(monkeypatch):
    kb, z, some = linked(ladder(10), [1.5] * 13), torch.zeros(1, 10), zones.spanning_trees().copy()
    some[4, 8:] = 0
    monkeypatch.setattr(zones, "spanning_trees", lambda: some)
    assert not encloses(zone_bounds(kb, z - 0.2, z + 0.2)[0], at_corners(kb, z - 0.2, z + 0.2))


@pytest.mark.parametrize("links", [ring(200), ladder(200)])
def test_a_ring_and_a_ladder_of_200_sensors(links):
    kb, z = linked(links, itertools.repeat(1.5)), 2 * torch.randn(2, 200).double()
    # Every link attracts, so each marginal rises with every logit.
    exact = kb.marginals(z - 0.5), kb.marginals(z + 0.5)
    found = kb.bounds(z - 0.5, z + 0.5)
    assert encloses(found, torch.stack(exact))
    assert_close(tuple(found), exact, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("width", "method"), [(3, "lagrangian + local"), (10, "local")])
def test_grids_with_a_sensor_on_every_atom(width, method):
    across = [(i, i + 1) for i in range(100 // width * width) if (i + 1) % width]
    kb = linked(across + [(i, i + width) for i in range(across[-1][1] + 1 - width)], [0.5] * 200)
    z = 2 * torch.randn(1, len(kb.atoms)).double()
    exact = torch.cat([kb.marginals(z - 0.5), kb.marginals(z + 0.5)])
    low, high = found = kb.bounds(z - 0.5, z + 0.5, steps=20_000)
    assert found.method == method and encloses(found, exact)
    assert (high - low).sum() < 1.2 * exact.diff(dim=0).sum()


def test_a_contradiction_in_a_wide_network_names_a_rule(monkeypatch):
    monkeypatch.setattr(compiler, "MAX_VARIABLES", 0)
    text = "t = {1, ..., 40}\nP(t)\nQ(t)\n1 Q(x) ^ Q(y)\nP(1).\nP(x) => Q(x).\n!Q(1) v !P(1)."
    with pytest.raises(InputError, match=r"line 7: .* force Q\(1\) and P\(1\)"):
        KnowledgeBase.parse(text).bounds()
