"""The worlds that rules allow, and the passes over them that certificates and training need."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.reasoning.circuit import Array, over_samples
from lipsense.reasoning.compiler import compile_tree
from lipsense.reasoning.formula import Program
from lipsense.reasoning.grounding import ground
from lipsense.reasoning.syntax import Source
from lipsense.reasoning.tree import as_array
from lipsense.structured.word_lists import Word, spellable, word_tree


def ground_text(rules: str) -> Program:
    if not isinstance(rules, str):
        raise InputError(f"the rules must be a text, not a {type(rules).__name__}")
    evidence = Source.parse("", "evidence", "evidence")
    return ground(Source.parse(rules, "rules", "rules"), evidence, [], set())


class Worlds:
    """A world scores its rules' weights plus z [batch, atoms] of its true atoms.

    `observed` is always [batch, atoms] of 1, 0 and NaN for unknown. Results have no gradient.
    """

    def __init__(self, rules: str, words: Sequence[Word] | None = None) -> None:
        self.text, self.program = rules, ground_text(rules)
        self.atoms = self.program.atoms
        self.words = None if words is None else spellable(self.program, words)
        if self.words is None:
            self.tree = compile_tree(self.program, "rules")
        else:
            self.tree = word_tree(self.program, self.words)

    def best(self, z: Tensor, observed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The score of the best world that agrees with `observed`, and that Boolean world.

        The score is minus infinity where there is none.
        """
        allowed = None if observed is None else self.tree.agreeing(observed)
        score, world = self.tree.infer(z.detach(), allowed, max_product=True)
        return score, world.bool()

    def best_two(self, z: Tensor, agrees: Array, allowed: Array | None = None) -> Tensor:
        """[batch, 2]: the best score among the worlds that agree, and among the others.

        `agrees` is `tree.agreeing(observed)`. `allowed`, of the same form, limits both sets.
        """
        states, out = self._states(z), np.empty((len(z), 2))
        if allowed is not None:
            states[~allowed] = -np.inf
        self._run("best_two", states, agrees, out)
        return torch.from_numpy(out).to(z.device)

    def marginals(
        self, z: Tensor, observed: Tensor | None = None, temperature: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The log of the summed exp(score / temperature) over the worlds that agree with
        `observed`, and each atom's probability among them."""
        states, out = self._states(z), (np.empty(len(z)), np.empty(z.shape))
        if observed is not None:
            states[~self.tree.agreeing(observed)] = -np.inf
        temperatures = np.ones(len(z)) if temperature is None else as_array(temperature)
        self._run("tempered", states, temperatures, *out)
        return torch.from_numpy(out[0]).to(z.device), torch.from_numpy(out[1]).to(z.device)

    def rounding(self, count: int, limit: float) -> float:
        """Covers the float64 error of four worlds' scores, if `count` values within ±`limit` add
        to each. Besides those, a score has at most one term for each state and two for each table.
        """
        size = count * limit
        terms = count + len(self.tree.owner) + 2 * len(self.tree.tables) + 16
        return float((size + self.tree.span) * terms * 2.0**-49)

    def _states(self, z: Tensor) -> Array:
        return np.pad(as_array(z), ((0, 0), (0, len(self.tree.owner) - len(self.atoms))))

    def _run(self, kernel: str, *arrays: Array) -> None:
        over_samples(f"rival_kernels:{kernel}", self.tree.rows, (self.tree.circuit,), *arrays)
