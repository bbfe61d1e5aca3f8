"""A Markov logic network whose atoms may carry sensor logits."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.files import read_text
from lipsense.reasoning import parser
from lipsense.reasoning.compiler import compile_tree
from lipsense.reasoning.odds import Odds, check_method

MAX_LOGIT = 1e9  # a larger one would round the other logits of its world away


class KnowledgeBase:
    """P(world) is proportional to exp(weights of its true formulas + logits of its true sensors).

    `atoms` names the ground atoms in column order, and `sensors` those that take a logit.
    Results are float64 whatever the input's dtype.
    """

    def __init__(self, text: str, sensors: Sequence[str] | None, source: str) -> None:
        program = parser.parse(text, source)
        self.text, self.atoms, self._numbers = text, list(program.atoms), program.atoms
        self.columns = [self.index(name) for name in (self.atoms if sensors is None else sensors)]
        self.sensors = [self.atoms[column] for column in self.columns]
        if len(set(self.columns)) < len(self.columns):
            raise InputError("a sensor is listed twice; add up its logits instead")
        self.sensed = torch.zeros(len(self.atoms), dtype=torch.bool, device="cpu")
        self.sensed[self.columns] = True
        self.tree = compile_tree(len(self.atoms), program.rules, source)
        self._weight = sum(abs(rule.weight or 0) for rule in program.rules)
        self._depth = len(self.atoms) + len(program.rules) + self.tree.rows

    @classmethod
    def parse(
        cls, text: str, sensors: Sequence[str] | None = None, *, source: str = "rules"
    ) -> "KnowledgeBase":
        """Read Alchemy syntax. `sensors` orders the logits, and defaults to every atom."""
        return cls(text, sensors, source)

    @classmethod
    def read(cls, path: str | Path, sensors: Sequence[str] | None = None) -> "KnowledgeBase":
        """`parse` a UTF-8 file."""
        return cls(read_text(path), sensors, str(path))

    def index(self, atom: str) -> int:
        """The column of an atom, however its name is spaced or quoted."""
        name = parser.atom_name(*parser.split_atom(atom))
        if name not in self._numbers:
            raise InputError(f"the rules have no atom {atom}")
        return self._numbers[name]

    def marginals(self, logits: Tensor) -> Tensor:
        """P(atom is true), from [batch, sensors] to [batch, atoms]. Differentiable."""
        return self.tree.marginals(self._checked(logits))[1]

    @torch.no_grad()
    def bounds(self, lower: Tensor, upper: Tensor, method: str = "exact") -> tuple[Tensor, Tensor]:
        """The range of each marginal over lower <= logits <= upper, as two [batch, atoms].

        "exact" visits corners of the box. "lagrangian" is looser, at a polynomial cost.
        """
        check_method(method)
        lower, upper = self._checked(lower), self._checked(upper)
        if lower.shape != upper.shape or bool((lower > upper).any()):
            raise InputError("bounds need two tensors of one shape, with lower <= upper")
        slack = self.rounding(torch.maximum(lower.abs(), upper.abs()).amax(1))
        low, high = torch.empty_like(lower), torch.empty_like(lower)
        for atom, settled in enumerate(self.tree.settled.tolist()):
            if settled:
                low[:, atom] = high[:, atom] = float(settled > 0)
                continue
            true, false = self.tree.given(atom, True), self.tree.given(atom, False)
            least = Odds(true, false, self.sensed).lower_bound(lower, upper, method)
            most = -Odds(false, true, self.sensed).lower_bound(lower, upper, method)
            low[:, atom], high[:, atom] = (least - slack).sigmoid(), (most + slack).sigmoid()
        spare = self._depth * 2.0**-52  # `marginals` sums probabilities, which rounds too
        return low * (1 - spare), (high * (1 + spare)).clamp_max(1)

    def spread(self, logits: Tensor) -> Tensor:
        """Float64 [batch, atoms], with zeros for the atoms that have no sensor."""
        z = logits.new_zeros(len(logits), len(self.atoms), dtype=torch.float64)
        z[:, self.columns] = logits.double()
        return z

    def rounding(self, magnitude: Tensor) -> Tensor:
        """Covers the float64 error of a log odds and of its bound, for logits up to `magnitude`."""
        size = magnitude * len(self.sensors) + self._weight + len(self.atoms)
        return size * ((self._depth + 16) * 2.0**-48)

    def _checked(self, logits: Tensor) -> Tensor:
        if not isinstance(logits, Tensor):
            logits = torch.as_tensor(logits, dtype=torch.float64)
        if logits.ndim != 2 or logits.shape[1] != len(self.sensors):
            raise InputError(f"expected [batch, {len(self.sensors)}], got {list(logits.shape)}")
        if not bool((logits.double().abs() <= MAX_LOGIT).all()):
            raise InputError(f"a logit is NaN, infinite or past ±{MAX_LOGIT:g}")
        return self.spread(logits)
