"""Batched, differentiable, log-space inference on a junction tree."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

# Stands for log 0. Unlike -inf it survives subtraction and differentiation.
IMPOSSIBLE = -1e200
CHUNK_CELLS = 1 << 22


@dataclass(frozen=True)
class Link:
    """Rows of a table and of its parent agree on their shared atoms where their keys are equal."""

    parent: int
    keys: Tensor
    parent_keys: Tensor
    count: int


@dataclass(frozen=True)
class Table:
    """The allowed assignments to one bag. Each atom is owned by the topmost bag that has it."""

    atoms: Tensor  # [owned]
    bits: Tensor  # [rows, owned], 0 or 1
    score: Tensor  # [rows]
    link: Link | None


def _log_sums(values: Tensor, keys: Tensor, count: int) -> Tensor:
    """logsumexp over the rows of [rows, batch] that share a key."""
    top = values.new_full((count, values.shape[1]), IMPOSSIBLE)
    top = top.scatter_reduce(0, keys[:, None].expand_as(values), values.detach(), "amax")
    total = torch.zeros_like(top).index_add(0, keys, (values - top[keys]).exp())
    return top + total.clamp_min(1e-300).log()


class JunctionTree:
    """Worlds s with score(s) = rules(s) + s . z. Logits z are float64 [batch, atoms]."""

    def __init__(self, tables: list[Table], atoms: int) -> None:
        self.tables, self.atoms = tables, atoms
        self.rows = sum(len(table.score) for table in tables)

    def given(self, atom: int, value: bool) -> "JunctionTree":
        """The worlds in which `atom` has `value`."""
        index, column = self._homes[atom]
        table = self.tables[index]
        kept, link = table.bits[:, column] == value, table.link
        tables = [
            replace(t, link=replace(t.link, parent_keys=t.link.parent_keys[kept]))
            if t.link and t.link.parent == index
            else t
            for t in self.tables
        ]
        link = replace(link, keys=link.keys[kept]) if link else None
        tables[index] = Table(table.atoms, table.bits[kept], table.score[kept], link)
        return JunctionTree(tables, self.atoms)

    def log_partition(self, z: Tensor) -> Tensor:
        """[batch]: the log of the summed exp(score)."""
        return torch.cat([self._collect(part)[0][0].logsumexp(0) for part in self._chunks(z)])

    def marginals(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The log partition, and its gradient: [batch, atoms] probabilities of being true."""
        totals, parts = [], []
        for part in self._chunks(z):
            total, beliefs = self._beliefs(part)
            pairs = zip(self.tables, beliefs, strict=True)
            parts.append(torch.cat([table.bits.to(z.device).T @ b.exp() for table, b in pairs]))
            totals.append(total)
        return torch.cat(totals), torch.cat(parts, 1)[self._order.to(z.device)].T.clamp(0, 1)

    @cached_property
    def satisfiable(self) -> bool:
        return bool(self.log_partition(self._zero) > IMPOSSIBLE / 2)

    @cached_property
    def settled(self) -> Tensor:
        """[atoms]: 1 where an atom is true in every world, -1 where in none, else 0."""
        parts = []
        for table, belief in zip(self.tables, self._beliefs(self._zero)[1], strict=True):
            bits = table.bits[belief[:, 0] > IMPOSSIBLE / 2].bool()
            parts.append(bits.all(0).long() - (~bits).all(0).long())
        return torch.cat(parts)[self._order]

    @cached_property
    def _homes(self) -> dict[int, tuple[int, int]]:
        return {
            atom: (index, column)
            for index, table in enumerate(self.tables)
            for column, atom in enumerate(table.atoms.tolist())
        }

    @cached_property
    def _order(self) -> Tensor:
        return torch.cat([table.atoms for table in self.tables]).argsort()

    @property
    def _zero(self) -> Tensor:
        return self.tables[0].score.new_zeros(1, self.atoms)

    def _chunks(self, z: Tensor) -> tuple[Tensor, ...]:
        return z.split(max(1, CHUNK_CELLS // max(1, self.rows)))

    def _collect(self, z: Tensor) -> tuple[list[Tensor], dict[int, Tensor]]:
        """Each table's scores with its subtree summed out, and the messages that it sent up."""
        on = z.device
        scores = [t.score.to(on)[:, None] + t.bits.to(on) @ z.T[t.atoms] for t in self.tables]
        messages = {}
        for index in reversed(range(len(scores))):
            if link := self.tables[index].link:
                messages[index] = _log_sums(scores[index], link.keys.to(on), link.count)
                scores[link.parent] = scores[link.parent] + messages[index][link.parent_keys]
        return scores, messages

    def _beliefs(self, z: Tensor) -> tuple[Tensor, list[Tensor]]:
        scores, messages = self._collect(z)
        beliefs = [scores[0].log_softmax(0)]
        for index, table in enumerate(self.tables):
            if link := table.link:
                above = _log_sums(beliefs[link.parent], link.parent_keys.to(z.device), link.count)
                beliefs.append(scores[index] - messages[index][link.keys] + above[link.keys])
        return scores[0].logsumexp(0), beliefs
