"""A Markov logic network whose atoms may carry sensor logits."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.io.files import read_text
from lipsense.reasoning.bounding import Bounder, Pair
from lipsense.reasoning.circuit import Array
from lipsense.reasoning.compiler import compile_tree
from lipsense.reasoning.export import markov_network
from lipsense.reasoning.formula import TooWideError
from lipsense.reasoning.grounding import ground
from lipsense.reasoning.local import LocalBounder, check_steps
from lipsense.reasoning.odds import METHODS, Method
from lipsense.reasoning.syntax import MAX_WEIGHT, Source, atom_name, split_atom
from lipsense.reasoning.tree import JunctionTree, as_array

MAX_LOGIT = 1e9  # a larger one would round the other logits of its world away
_STEPS, _STEPS_BESIDE_A_TREE = 1 << 30, 1 << 23  # for all local bounds of a sample, by default
Names = Sequence[str]


class Bounds(tuple[Tensor, Tensor]):
    """The pair (low, high). `method` says what gave it."""

    method: str


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _one_database(text: str, name: str) -> Source:
    first, *others = Source.databases(text, name)
    if others:
        cause = "several databases (---) need KnowledgeBase.read_all"
        raise first.error(others[0].statements[0], cause)
    return first


class KnowledgeBase:
    """P(world) is proportional to exp(weights of its true formulas + logits of its true sensors).

    `atoms` names the ground atoms in column order, and `sensors` those that take a logit. `weights`
    has one entry for each soft formula of the file, or for each constant of its '+' variables.
    Results are float64 whatever the input's dtype. Rules that are not `tractable` only give bounds.
    """

    def __init__(
        self, rules: Source, sensors: Names | None, evidence: Source, closed_world: Names
    ) -> None:
        self._rules, self._evidence, self.closed_world = rules, evidence, _listed(closed_world)
        named = [atom_name(*split_atom(atom)) for atom in _listed(sensors or ())]
        self.program = program = ground(rules, evidence, self.closed_world, set(named))
        self.text, self.evidence, self.atoms = rules.text, evidence.text, program.atoms
        self._numbers = {name: number for number, name in enumerate(self.atoms)}
        unknown = [number for number in range(len(self.atoms)) if number not in program.known]
        self.columns = unknown if sensors is None else [self.index(atom) for atom in named]
        self.sensors = [self.atoms[column] for column in self.columns]
        if len(set(self.columns)) < len(self.columns):
            raise InputError("a sensor is named twice; add the two logits instead")
        self._tree: JunctionTree | None = None
        self._depth = 0  # of the sums in exact inference
        try:
            self._tree = compile_tree(program, rules.name)
            self._depth = len(self.atoms) + len(program.weights) + self._tree.rows
        except TooWideError as error:
            self._too_wide = str(error)

    @classmethod
    def parse(
        cls,
        text: str,
        sensors: Names | None = None,
        *,
        evidence: str = "",
        closed_world: Names = (),
        source: str = "rules",
    ) -> "KnowledgeBase":
        """Read Alchemy syntax. `sensors` orders the logits, and defaults to every open atom.

        `evidence` is the text of a .db file. An atom that it omits is unknown, or false if its
        predicate is in `closed_world` and it is no sensor.
        """
        facts = _one_database(evidence, "evidence")
        return cls(Source.parse(text, source, "rules"), sensors, facts, closed_world)

    @classmethod
    def read(
        cls,
        path: str | Path,
        sensors: Names | None = None,
        *,
        evidence: str | Path | None = None,
        closed_world: Names = (),
    ) -> "KnowledgeBase":
        """`parse` UTF-8 files."""
        rules = Source.parse(read_text(path), str(path), "rules")
        facts = _one_database(read_text(evidence) if evidence else "", str(evidence))
        return cls(rules, sensors, facts, closed_world)

    @classmethod
    def read_all(
        cls,
        path: str | Path,
        sensors: Names | None = None,
        *,
        evidence: str | Path | None = None,
        closed_world: Names = (),
    ) -> Iterator["KnowledgeBase"]:
        """`read`, once for each database between the evidence file's `---` lines."""
        rules = Source.parse(read_text(path), str(path), "rules")
        databases = Source.databases(read_text(evidence) if evidence else "", str(evidence))
        return (cls(rules, sensors, facts, closed_world) for facts in databases)

    @property
    def tractable(self) -> bool:
        """Whether the rules are narrow enough for exact inference."""
        return self._tree is not None

    @property
    def tree(self) -> JunctionTree:
        if self._tree is None:
            raise TooWideError(f"{self._too_wide}. Bounds on the marginals need no exact inference")
        return self._tree

    @property
    def weights(self) -> Tensor:
        return torch.tensor(self.program.weights, dtype=torch.float64, device="cpu")

    @property
    def cost(self) -> int:
        """The table rows that inference visits for one sample."""
        return self.tree.rows

    def with_weights(self, weights: Tensor) -> "KnowledgeBase":
        """The same rules with other weights, which its `text` shows. Fixed weights stay."""
        text = self._rules.with_weights(
            self._checked_weights(weights).tolist(), self.program.copies
        )
        rules = Source.parse(text, self._rules.name, "rules")
        return KnowledgeBase(rules, self.sensors, self._evidence, self.closed_world)

    def index(self, atom: str) -> int:
        """The column of an atom, however its name is spaced or quoted."""
        name = atom if atom in self._numbers else atom_name(*split_atom(atom))
        if name not in self._numbers:
            raise InputError(f"the rules have no atom {atom}")
        return self._numbers[name]

    def marginals(self, logits: Tensor | None = None, *, weights: Tensor | None = None) -> Tensor:
        """P(atom is true), from [batch, sensors] to [batch, atoms].

        It is differentiable in the logits, and in `weights` that stand in for the file's.
        """
        weights = None if weights is None else self._checked_weights(weights)
        return self.tree.infer(self._checked(logits), weights=weights)[1]

    def most_probable(self, logits: Tensor | None = None) -> Tensor:
        """Boolean [batch, atoms]: the world with the highest score."""
        return self.tree.infer(self._checked(logits).detach(), max_product=True)[1].bool()

    def log_likelihood(
        self, observed: Tensor, logits: Tensor | None = None, *, weights: Tensor | None = None
    ) -> Tensor:
        """[batch]: log P(observed), for [batch, atoms] of 1, 0 and NaN for unknown."""
        allowed = self.tree.agreeing(self._checked_world(observed, partial=True))
        z = self._checked(logits)
        if len(z) not in (1, len(allowed)):
            raise InputError(f"there are {len(allowed)} observations and {len(z)} rows of logits")
        weights = None if weights is None else self._checked_weights(weights)
        return self.tree.total(z, allowed, weights=weights) - self.tree.total(z, weights=weights)

    @torch.no_grad()
    def bounds(
        self,
        lower: Tensor | None = None,
        upper: Tensor | None = None,
        method: str | None = None,
        *,
        branches: int = 0,
        steps: int | None = None,
        atoms: Names | None = None,
    ) -> Bounds:
        """The range of each marginal over lower <= logits <= upper, as two [batch, atoms].

        "exact" visits corners of the box. "lagrangian" is looser, at a polynomial cost, and nears
        the exact bounds as `branches` grows. "local" needs no junction tree, and tightens as the
        `steps` for each atom grow. The default is the tightest that is affordable.
        """
        lower, upper, slack = self._checked_box(lower, upper)
        check_steps(steps)
        if method not in (None, "local", *METHODS):
            raise InputError(f"the method must be 'local', 'exact' or 'lagrangian': {method!r}")
        asked = np.array(
            [self.index(a) for a in _listed(self.atoms if atoms is None else atoms)], int
        )
        settled = self._settled()[asked]
        odds, name = self._odds(asked[settled == 0], lower, upper, method, branches, steps)
        odds -= slack[:, None]
        low = torch.from_numpy(settled > 0).to(lower).repeat(len(lower), 1)
        high, spare = low.clone(), (self._depth + 4) * 2.0**-50  # summing probabilities rounds too
        low[:, settled == 0], high[:, settled == 0] = (
            odds[:, ::2].sigmoid(),
            (-odds[:, 1::2]).sigmoid(),
        )
        high[:, settled == 0] += 1e-300
        result = Bounds((low * (1 - spare), (high * (1 + spare)).clamp_max(1)))
        result.method = name
        return result

    @torch.no_grad()
    def world_margin(self, world: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        """[batch]: the least, over the box, of `world`'s score minus the best other world's.

        Where it is positive, `world` is the most probable one throughout the box. It is exact: the
        corner that lowers `world`'s true atoms and raises its false ones is worst for every rival.
        """
        lower, upper, slack = self._checked_box(lower, upper)
        world = self._checked_world(world, partial=False).bool().to(lower.device)
        if len(world) != len(lower):
            raise InputError(f"there are {len(world)} worlds and {len(lower)} boxes")
        corner = lower.where(world, upper)
        top, best = self.tree.infer(corner, max_product=True)
        behind = self.tree.total(corner, self.tree.agreeing(world), max_product=True) - top
        lead = self.tree.lead(corner).clamp_max(1e300)  # the rules may allow just one world
        return lead.where((best == world).all(1), behind) - slack

    def to_pgmpy(self, logits: Tensor | None = None) -> Any:
        """A `DiscreteMarkovNetwork` over the open variables, for one sample's logits."""
        if len(z := self._checked(logits)) != 1:
            raise InputError(f"a pgmpy network holds one sample, not {len(z)}")
        return markov_network(self.program, z[0].tolist())

    def spread(self, logits: Tensor) -> Tensor:
        """Float64 [batch, atoms], with zeros for the atoms that have no sensor."""
        z = logits.new_zeros(len(logits), len(self.atoms), dtype=torch.float64)
        z[:, self.columns] = logits.double()
        return z

    def rounding(self, magnitude: Tensor) -> Tensor:
        """Covers the float64 error of the model's own log odds, for logits up to `magnitude`."""
        span = self._tree.span if self._tree else 0
        return (magnitude * len(self.sensors) + span) * ((self._depth + 16) * 2.0**-49)

    @functools.cached_property
    def _bounder(self) -> Bounder:
        return Bounder(self.tree, self.columns)

    @functools.cached_property
    def _local(self) -> LocalBounder:
        if not self.tractable:
            from lipsense.reasoning.satisfying import check_satisfiable  # slow to load

            check_satisfiable(self.program, self._rules.name)
        alone = not (self.tractable and self._bounder.messages_affordable)
        return LocalBounder(self.program, _STEPS if alone else _STEPS_BESIDE_A_TREE)

    def _settled(self) -> Array:
        """[atoms]: 1 or -1 for those that are known to be true or false, else 0."""
        if self._tree:
            return self._tree.settled()
        known, settled = self.program.known, np.zeros(len(self.atoms), int)
        settled[list(known)] = np.where(list(known.values()), 1, -1)
        return settled

    def _odds(
        self,
        atoms: Array,
        lower: Tensor,
        upper: Tensor,
        method: str | None,
        branches: int,
        steps: int | None,
    ) -> tuple[Tensor, str]:
        """Lower bounds on the log-odds for each atom and against it, in turn, and their method."""
        box = as_array(lower), as_array(upper)

        def in_turn(ends: Array) -> Tensor:
            return torch.from_numpy(ends * [1, -1]).flatten(1).to(lower.device)

        def local() -> Tensor:
            return in_turn(self._local.log_odds(atoms, *box, steps))

        if method == "local" or not (self.tractable or method == "exact"):
            return local(), "local"
        pairs: list[Pair] = [
            ((atom, value), (atom, not value)) for atom in atoms.tolist() for value in (True, False)
        ]
        best = method if method == "exact" else self._bounder.best_method(pairs)
        chosen = Method(method or best, branches)
        lossy = best != "exact" and not self._bounder.lossless
        if lossy and not (method or branches or self._bounder.messages_affordable):
            return local(), "local"
        odds = self._bounder.lower_bounds(pairs, lower, upper, chosen)
        if not lossy:
            return odds, str(chosen)
        name, zones = str(chosen), self._bounder.zones
        if zones.affordable:
            odds, name = odds.maximum(in_turn(zones.log_odds(atoms, *box))), f"{name} + zones"
        if steps is not None or not zones.affordable:
            odds, name = odds.maximum(local()), f"{name} + local"
        return odds, name

    def _checked(self, logits: Tensor | None) -> Tensor:
        if logits is None:
            logits = torch.zeros(1, len(self.sensors))
        elif not isinstance(logits, Tensor):
            logits = torch.as_tensor(logits, dtype=torch.float64)
        if logits.ndim != 2 or logits.shape[1] != len(self.sensors):
            raise InputError(f"expected [batch, {len(self.sensors)}], got {list(logits.shape)}")
        if not bool((logits.double().abs() <= MAX_LOGIT).all()):
            raise InputError(f"a logit is NaN, infinite or past ±{MAX_LOGIT:g}")
        return self.spread(logits)

    def _checked_box(
        self, lower: Tensor | None, upper: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if (lower is None) != (upper is None):
            raise InputError("bounds need both ends of the logits, or neither")
        lower, upper = self._checked(lower), self._checked(upper)
        if lower.shape != upper.shape or bool((lower > upper).any()):
            raise InputError("bounds need two tensors of one shape, with lower <= upper")
        return lower, upper, self.rounding(torch.maximum(-lower, upper).amax(1))

    def _checked_world(self, world: Tensor, partial: bool) -> Tensor:
        world = torch.as_tensor(world).double()
        valid = (world == 0) | (world == 1) | (world.isnan() & partial)
        if world.ndim != 2 or world.shape[1] != len(self.atoms) or not bool(valid.all()):
            values = "1, 0 and NaN" if partial else "1 and 0"
            raise InputError(f"expected [batch, {len(self.atoms)}] of {values}, one for each atom")
        return world

    def _checked_weights(self, weights: Tensor) -> Tensor:
        weights = torch.as_tensor(weights, dtype=torch.float64)
        if weights.shape != (len(self.program.weights),) or not bool(
            (weights.abs() <= MAX_WEIGHT).all()
        ):
            raise InputError(f"expected {len(self.program.weights)} weights within ±{MAX_WEIGHT:g}")
        if fixed := list(self.program.fixed):
            weights = weights.clone()
            weights[fixed] = self.weights[fixed].to(weights)
        return weights
