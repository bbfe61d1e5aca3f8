"""The baselines train on the bounds that auto_LiRPA then certifies, and smoothing votes well."""

import functools

import pytest
import torch

import lipsense
from lipsense import backends, bounds, layers
from lipsense.backends import cnn_bounds, linear_bounds, sparse_relu
from lipsense.network import freeze
from lipsense.rules import reasoner_for
from lipsense.threat import Threat
from lipsense.training import trainer
from lipsense.training.objective import Objective

SHAPE, CLASSES = (2, 11, 11), 4  # no stride divides the side


def polytope_bound(network, x, norm, eps, matrix):
    """Wong and Kolter's bound for one sample, with a row for each input and each ReLU's gap."""
    low, high = (x - eps).clamp(0, 1), (x + eps).clamp(0, 1)
    centre, scale = ((high + low) / 2, (high - low) / 2) if norm == "linf" else (x, x * 0 + eps)
    rows, inputs = torch.diag(scale.flatten()).view(-1, *x.shape[1:]), x.numel()

    def reach(rows):
        return rows[:inputs].norm(p=1 if norm == "linf" else 2, dim=0) + rows[inputs:].abs().sum(0)

    for layer in network:
        if isinstance(layer, torch.nn.ReLU):
            low, high = centre - reach(rows), centre + reach(rows)
            slope = (high / (high - low)).clamp(0, 1)
            gap = slope * (-low).relu() / 2 * (high > 0)
            centre, fresh = slope * centre + gap, torch.diag(gap.flatten())
            rows = torch.cat([slope * rows, fresh.view(-1, *rows.shape[1:])])
        else:
            centre, rows = layer(centre), layer(rows) - layer(0 * centre)
    return centre @ matrix.T - reach(rows @ matrix.T)


def both_bounds(monkeypatch, name, certifier, norm, eps, **settings):
    """How far the margins can fall, by the training bound and by an independent one."""
    monkeypatch.setattr(sparse_relu, "training_dtype", lambda device: torch.float32)
    monkeypatch.setattr(
        sparse_relu.Stage, "_in_training", lambda self, _, *line: self._line(self.moments, *line)
    )
    monkeypatch.setattr(cnn_bounds, "_convolutions", lambda *_: ([(5, 4, 2, False)] * 2, 12))
    backend = backends.create(
        name, backends.Task(SHAPE, CLASSES, norm, eps, "quick", (0, 1), 0.4, 0.3)
    )
    vars(backend).update(rivals=CLASSES, **settings)
    for stage in backend.stages:
        stage.root.data *= 4
        stage.gain.data.normal_()  # some scales are negative
    x, y = torch.rand(6, *SHAPE), torch.zeros(6, dtype=torch.long)
    goal_at = functools.partial(Objective(reasoner_for("abcd", None), x.device), y)
    centre, radius = backend.box(x, eps * (norm == "linf"))
    radius = radius if norm == "linf" else torch.tensor(eps / 0.3)
    goal, ours = backend.lower_margins(centre, radius, goal_at, 1.0)

    network = freeze(backend.finish(x))
    logits, matrix = network(x), goal.matrix[0]
    if certifier:
        threat = Threat(norm, (0, 1) if norm == "linf" else None)
        engine = bounds.create(certifier, network, x, threat)
        reach = engine.bounds(engine.prepare(x, logits), torch.full((6,), eps, dtype=torch.float64))
        theirs = reach.lower(matrix.double()).float()
    else:
        theirs = torch.cat([polytope_bound(network, one, norm, eps, matrix) for one in x.split(1)])
    return goal.margins(logits) - ours, goal.margins(logits) - theirs


@torch.no_grad()
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.015), ("l2", 0.1)])
@pytest.mark.parametrize("method", ["ibp", "crown-ibp"])
def test_the_training_bound_is_auto_lirpas(lirpa, monkeypatch, method, norm, eps):
    ours, theirs = both_bounds(monkeypatch, f"cnn-{method}", method, norm, eps)
    assert theirs.min() > 0
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize(("norm", "eps", "tolerance"), [("linf", 0.05, 0.03), ("l2", 0.4, 0.07)])
def test_projections_approach_wong_and_kolters_bound(lirpa, monkeypatch, norm, eps, tolerance):
    """In l2 the first layer counts a filter's whole norm, even where it overlaps the padding."""
    monkeypatch.setattr(linear_bounds, "_LARGEST_DRAW", torch.inf)

    def error(projections):
        torch.manual_seed(0)
        ours, theirs = both_bounds(monkeypatch, "cnn-cap", None, norm, eps, projections=projections)
        return (ours / theirs - 1).abs().mean()

    assert error(8000) < tolerance < 0.5 < error(0)


@pytest.mark.parametrize(
    ("rules", "vote"), [(None, layers.MajorityVote), ("digits", layers.Smoothed)]
)
def test_smoothing_votes_on_the_class_unless_there_are_rules(digits, rules, vote):
    reasoner = reasoner_for(digits.classes, rules)
    backend = backends.create(
        "cnn-smoothing", trainer.task_for(digits, reasoner, "l2", 0.5, "quick")
    )
    model, test = trainer.train(backend, digits, reasoner, epochs=1.5), digits.test[::100]
    assert type(model.network[0]) is vote
    cert = lipsense.certify(model, test.x, "l2", 0.25, search=False)
    assert (cert.certified & (cert.prediction == test.y)).float().mean() > 0.5
