import itertools
import random

import pytest
import torch

from lipsense import KnowledgeBase
from lipsense.reasoning import compiler

CONNECTIVES = {"^": torch.logical_and, "v": torch.logical_or, "=>": torch.le, "<=>": torch.eq}


class Network:
    """A random rule file, and beside it the same distribution by brute force."""

    def __init__(self, seed, atoms, sensors, local):
        self.rng, self.sensors = random.Random(seed), sensors
        self.worlds = torch.tensor(list(itertools.product([False, True], repeat=atoms)))
        self.score = torch.zeros(len(self.worlds), dtype=torch.float64)
        lines = ["t = {" + ", ".join(f"A{i}" for i in range(atoms)) + "}", "Is(t)"]
        for _ in range(atoms + 2):
            first = self.rng.randrange(atoms - local + 1)
            text, truth = self.formula(range(first, first + local), 2)
            if self.rng.random() < 0.25 and (truth & self.score.isfinite()).sum() > 1:
                lines.append(f"{text}.")
                self.score[~truth] = -torch.inf
            else:
                weight = round(self.rng.gauss(0, 1.5), 3)
                lines.append(f"{weight} {text}")
                self.score += weight * truth.double()
        self.kb = KnowledgeBase.parse("\n".join(lines), [f"Is(A{i})" for i in range(sensors)])

    def formula(self, scope, depth):
        if depth == 0 or self.rng.random() < 0.2:
            atom = self.rng.choice(scope)
            negated = self.rng.random() < 0.4
            return "!" * negated + f"Is(A{atom})", self.worlds[:, atom] ^ negated
        (a, left), (b, right) = self.formula(scope, depth - 1), self.formula(scope, depth - 1)
        symbol = self.rng.choice(list(CONNECTIVES))
        return f"({a} {symbol} {b})", CONNECTIVES[symbol](left, right)

    def scores(self, logits):
        return self.score + logits @ self.worlds[:, : self.sensors].double().T

    def marginals(self, logits):
        return self.scores(logits).softmax(-1).matmul(self.worlds.double()).clamp_max(1)

    def box(self):
        centre = 2 * torch.randn(3, self.sensors, dtype=torch.float64)
        reach = 2 * torch.rand_like(centre)
        return centre - reach, centre + reach

    def over_box(self, lower, upper):
        return self.marginals(self.points(lower, upper))

    def points(self, lower, upper):
        """[points, batch, sensors]: every corner, and points inside."""
        corners = torch.tensor(list(itertools.product([0.0, 1.0], repeat=self.sensors)))
        shares = torch.cat([corners, torch.rand(20, self.sensors)]).double()[:, None]
        return torch.lerp(lower, upper, shares)


@pytest.fixture(params=range(15))
def network(request, monkeypatch):
    """In turn: one table of worlds, a chain, and a tree with wider messages."""
    atoms, local = [(6, 6), (9, 2), (12, 3)][request.param % 3]
    monkeypatch.setattr(compiler, "FEW_WORLDS", 1 if request.param % 3 else 256)
    made = Network(request.param, atoms, sensors=5, local=local)
    assert (len(made.kb.tree.tables) > 1) == bool(request.param % 3)
    return made
