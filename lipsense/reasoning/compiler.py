"""Compiles ground rules into a junction tree whose tables hold only the allowed rows."""

import itertools

import networkx as nx
import numpy as np
import torch
from networkx.algorithms.approximation import treewidth_min_degree

from lipsense.errors import InputError
from lipsense.reasoning.formula import FALSE, TRUE, Rule, Truth
from lipsense.reasoning.tree import JunctionTree, Link, Table

FEW_WORLDS = 256  # up to here one table of whole worlds beats passing messages
MAX_CELLS = 1 << 24  # rows x atoms, over all tables


def _allowed_rows(atoms: list[int], hard: dict[int, list[Rule]], limit: int) -> Truth | None:
    """The assignments to `atoms` that no hard rule refutes, or None if they outgrow `limit`."""
    rows: Truth = np.zeros((1, 0), np.int8)
    columns: dict[int, int] = {}
    for atom in atoms:
        columns[atom] = len(columns)
        values = np.repeat(np.array([FALSE, TRUE], np.int8), len(rows))
        rows = np.column_stack([np.tile(rows, (2, 1)), values])
        for rule in hard[atom]:
            rows = rows[rule.formula.truth(rows, columns) != FALSE]
        if len(rows) > limit:
            return None
    return rows


def _bags(count: int, rules: list[Rule]) -> list[tuple[frozenset[int], int | None]]:
    """A tree decomposition: each bag of atoms with its parent's position. Parents come first."""
    graph = nx.empty_graph(count)
    for scope in {rule.formula.atoms for rule in rules}:
        graph.add_edges_from(itertools.combinations(scope, 2))
    tree = treewidth_min_degree(graph)[1]
    root = next(iter(tree))
    parents = {root: None} | dict(nx.bfs_predecessors(tree, root))
    position = {bag: index for index, bag in enumerate(parents)}
    return [(bag, position.get(parent)) for bag, parent in parents.items()]


def _link(parent: int, own: Truth, theirs: Truth) -> Link:
    """Number the distinct assignments to the atoms that a table shares with its parent."""
    shared = np.pad(np.concatenate([own, theirs]), ((0, 0), (0, 1)))  # there may be no such atom
    distinct, numbers = np.unique(shared, axis=0, return_inverse=True)
    keys = torch.from_numpy(numbers.reshape(-1))
    return Link(parent, keys[: len(own)], keys[len(own) :], len(distinct))


def compile_tree(count: int, rules: list[Rule], source: str) -> JunctionTree:
    """The distribution that `rules` define over `count` atoms."""
    hard: dict[int, list[Rule]] = {atom: [] for atom in range(count)}
    for rule in rules:
        for atom in rule.formula.atoms if rule.weight is None else ():
            hard[atom].append(rule)

    def ordered(bag: frozenset[int]) -> list[int]:  # the most constrained first prunes soonest
        return sorted(bag, key=lambda atom: (-len(hard[atom]), atom))

    everything = frozenset(range(count))
    few = _allowed_rows(ordered(everything), hard, FEW_WORLDS) is not None
    bags = [(everything, None)] if few else _bags(count, rules)
    soft, room = [rule for rule in rules if rule.weight is not None], MAX_CELLS
    tables: list[Table] = []
    layouts: list[tuple[Truth, dict[int, int]]] = []
    for bag, parent in bags:
        columns = {atom: column for column, atom in enumerate(ordered(bag))}
        rows = _allowed_rows(list(columns), hard, room // len(bag))
        if rows is None:
            raise InputError(
                f"{source}: the rules tie {len(bag)} atoms together, and exact "
                f"inference would need tables of more than {MAX_CELLS} cells"
            )
        room -= rows.size
        layouts.append((rows, columns))
        score = np.zeros(len(rows))
        for rule in (rule for rule in soft if rule.formula.atoms <= bag):
            score[rule.formula.truth(rows, columns) == TRUE] += rule.weight
        soft = [rule for rule in soft if not rule.formula.atoms <= bag]
        shared = [] if parent is None else sorted(bag & bags[parent][0])
        link = None
        if parent is not None:
            pair = layouts[-1], layouts[parent]
            link = _link(parent, *(r[:, [where[a] for a in shared]] for r, where in pair))
        owned = sorted(bag.difference(shared))
        bits = torch.from_numpy(rows[:, [columns[atom] for atom in owned]] == TRUE).double()
        atoms = torch.tensor(owned, dtype=torch.long, device="cpu")
        tables.append(Table(atoms, bits, torch.from_numpy(score), link))
    tree = JunctionTree(tables, count)
    if not tree.satisfiable:
        raise InputError(f"{source}: the hard rules contradict each other")
    return tree
