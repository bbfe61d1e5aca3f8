"""Batched, differentiable, log-space inference on a junction tree."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lipsense.reasoning import circuit
from lipsense.reasoning.circuit import Array, Circuit, over_samples


@dataclass(frozen=True)
class Table:
    """The allowed joint states of one clique. Its message to its parent has one node for each
    state of the variables that they share."""

    slots: range  # those nodes' positions among the circuit's values
    keys: Array  # [rows], ascending: each row's slot
    terms: Array  # [rows, columns]: a state of each variable summed out here, and children's slots
    counts: sparse.csr_array  # [rows, soft formulas]: true groundings


def as_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().contiguous().numpy()


class _Inference(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tree: "JunctionTree",
        z: Tensor,
        weights: Tensor | None,
        max_product: bool,
        columns: int,
    ) -> tuple[Tensor, Tensor]:
        ctx.tree, ctx.circuit, ctx.max_product = tree, tree.circuit, max_product
        if weights is not None:
            ctx.circuit = tree.circuit._replace(score=tree.counts @ as_array(weights))
        ctx.save_for_backward(z, weights)
        out = np.empty(len(z)), np.empty((len(z), columns))
        over_samples("passes:forward", tree.rows, (ctx.circuit, max_product), as_array(z), *out)
        return torch.from_numpy(out[0]).to(z.device), torch.from_numpy(out[1]).to(z.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (z, weights), tree = ctx.saved_tensors, ctx.tree
        arrays = *map(as_array, (z, *grads)), np.empty(z.shape)
        by_row = sum(
            over_samples("passes:backward", tree.rows, (ctx.circuit, ctx.max_product), *arrays)
        )
        if weights is not None:
            weights = torch.from_numpy(tree.counts.T @ by_row).to(weights)
        return None, torch.from_numpy(arrays[-1]).to(z), weights, None, None


class JunctionTree:
    """Worlds s with score(s) = rules(s) + s . z, for float64 logits z [batch, atoms].

    The inputs are the atoms, then further states. Those of one variable share an `owner`. A
    Boolean array over them, `allowed`, picks a set of worlds.
    """

    def __init__(self, tables: list[Table], owner: Array, atoms: int, weights: list[float]) -> None:
        self.tables, self.owner, self.atoms = tables, owner, atoms
        self.counts = sparse.vstack([table.counts for table in tables], format="csr")
        keys = np.concatenate([table.keys for table in tables])
        first = keys.searchsorted(np.arange(len(owner), tables[-1].slots.stop + 1))
        terms = [table.terms for table in tables]
        self.circuit = Circuit.of(first, terms, self.counts @ np.array(weights, float))
        self.rows, self.everything = len(keys), np.ones(len(owner), bool)
        sizes = np.abs(np.array(weights, float))
        # At least any partial sum of one world's weights, and the log of the number of worlds.
        self.span = sum((t.counts @ sizes).max(initial=0) for t in tables) + len(owner)

    def given(self, atom: int, value: bool) -> Array:
        return given(self.owner, atom, value)

    def possible(self, allowed: Array | None = None) -> Array:
        """The inputs that some allowed world uses."""
        chosen = self.everything if allowed is None else allowed
        return circuit.used_by_worlds(self.circuit, chosen)[0]

    def settled(self, allowed: Array | None = None) -> Array:
        """[atoms]: 1 where an atom is true in every allowed world, -1 where in none, else 0."""
        chosen = self.everything if allowed is None else allowed
        return circuit.settled(self.circuit, self.owner, chosen)[: self.atoms]

    def agreeing(self, observed: Tensor) -> Array:
        """[batch, inputs]: the worlds that agree with [batch, atoms] of 1, 0 and NaN."""
        seen = self._padded(as_array(observed), np.nan)
        true = np.zeros((len(seen), self.owner.max() + 1), int)
        samples, atoms = (seen == 1).nonzero()
        np.add.at(true, (samples, self.owner[atoms]), 1)
        return (true[:, self.owner] == (seen == 1)) & (seen != 0)

    def infer(
        self,
        z: Tensor,
        allowed: Array | None = None,
        *,
        weights: Tensor | None = None,
        max_product: bool = False,
        marginals: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """The log of the summed exp(score), and its gradient, the marginals. If `max_product`,
        the best score and the best world."""
        z = torch.nn.functional.pad(z, (0, len(self.owner) - self.atoms))
        if allowed is not None:
            z = z.where(torch.from_numpy(allowed).to(z.device), -torch.inf)
        return _Inference.apply(self, z, weights, max_product, self.atoms * marginals)

    def total(self, z: Tensor, allowed: Array | None = None, **options: Any) -> Tensor:
        """[batch]: the log partition function over the allowed worlds."""
        return self.infer(z, allowed, marginals=False, **options)[0]

    def lead(self, z: Tensor) -> Tensor:
        """[batch]: the best world's score minus the second best's."""
        out = np.empty(len(z))
        over_samples("passes:leads", self.rows, (self.circuit,), self._padded(as_array(z), 0), out)
        return torch.from_numpy(out).to(z.device)

    def _padded(self, by_atom: Array, filler: float) -> Array:
        return np.pad(by_atom, ((0, 0), (0, len(self.owner) - self.atoms)), constant_values=filler)


def given(owner: Array, state: int, value: bool) -> Array:
    """A Boolean mask of the inputs that worlds may use, given that `state` has this value."""
    allowed = owner != owner[state] if value else np.ones(len(owner), bool)
    allowed[state] = value
    return allowed
