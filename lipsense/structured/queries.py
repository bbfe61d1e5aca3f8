"""Questions about a world: an atom, a formula, the values of a predicate, or all of it."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lipsense.errors import InputError
from lipsense.reasoning.syntax import atom_name, split_atom
from lipsense.structured.relevance import unrelated_atoms
from lipsense.structured.worlds import Worlds, ground_text

_STAR = re.compile(r'("[^"]*")|(?<=[(,])\s*\*\s*(?=[,)])')
_MARK = "__any__"


def matching(atoms: list[str], pattern: str) -> dict[int, tuple[str, ...]] | None:
    """The atoms that fit a pattern such as `Digit(A, *)`, each with its constants at the stars.

    None if the text is no such pattern.
    """
    marked = _STAR.sub(lambda found: found[1] or _MARK, pattern)
    if marked == pattern:
        return None
    try:
        name, wanted = split_atom(marked)
    except InputError:
        raise InputError(f"{pattern!r} is not a pattern such as Digit(A, *)") from None
    parts = (
        '("[^"]*"|[^",]*)' if c == _MARK else re.escape(atom_name("", (c,))[1:-1]) for c in wanted
    )
    form = re.compile(rf"{re.escape(name)}\({','.join(parts)}\)")
    found = {
        number: tuple(constant.strip('"') for constant in match.groups())
        for number, atom in enumerate(atoms)
        if (match := form.fullmatch(atom))
    }
    if not found:
        raise InputError(f"the rules have no atom like {pattern}")
    return found


def _with_formula(worlds: Worlds, formula: str) -> Worlds:
    """The same worlds, with a last atom that is true just where the formula is."""
    name = "Query"
    while name in worlds.text:
        name += "X"
    if re.search(r"[\r\n]", formula):
        raise InputError("a query must be one line")
    text = f"{worlds.text}\n{name}\n{name} <=> ({formula})."
    try:
        program = ground_text(text)
        if program.atoms[:-1] != worlds.atoms:
            raise InputError("it names a constant that the rules do not have")
        if sum(len(worlds.atoms) in rule.formula.atoms for rule in program.rules) != 1:
            raise InputError("it has a free variable; bind it with EXIST or FORALL")
        return Worlds(text, worlds.words)
    except InputError as error:
        cause = re.sub(r"^rules(, line \d+)?: ", "", str(error))
        raise InputError(f"cannot answer the query {formula!r}: {cause}") from None


def _values(variable: str, atoms: list[str]) -> list[int]:
    """The integers at the `!` of a variable such as `Digit(A,!)`, or else its atoms' positions."""
    arguments = re.findall(r'"[^"]*"|[^",()]+', variable)[1:]
    columns = zip(*(split_atom(atom)[1] for atom in atoms), strict=True)
    marked = [column for each, column in zip(arguments, columns, strict=True) if each == "!"]
    marked = [column for column in marked if len(set(column)) > 1] or marked
    constants = marked[0] if len(marked) == 1 else ()
    values = [int(each) for each in constants if re.fullmatch(r"-?\d{1,15}", each)]
    return values if len(set(values)) == len(atoms) else list(range(len(atoms)))


class Query:
    """`text` is a predicate's name, a pattern such as `Digit(A, *)`, an atom, or a formula with no
    free variable. None asks for the whole world.

    An answer has one integer for each of `variables`. That of a `!` argument is its constant if
    those are integers, and otherwise the constant's position. That of an atom or a formula is 0 or
    1. Answers are [batch, variables], or [batch] if there is only one. `sensed` are the atoms that
    sensors score, and `unrelated` those that cannot change the answer.
    """

    def __init__(self, worlds: Worlds, text: str | None, sensed: Iterable[int]) -> None:
        if not isinstance(text, str | None):
            raise InputError(f"a query is a text, or None for the whole world, not {text!r}")
        self.text, self.worlds = text, worlds
        if not (asked := self._named(text)):
            self.worlds, asked = _with_formula(worlds, str(text)), {len(worlds.atoms)}
        self.unrelated = unrelated_atoms(self.worlds, asked, sensed)
        is_atom = len(asked) == 1 and "(" in str(text) and not matching(worlds.atoms, str(text))
        blocks = {
            variable.atoms[0]: variable
            for variable in worlds.program.variables
            if not variable.optional and asked.issuperset(variable.atoms) and not is_atom
        }
        rest = asked.difference(*(variable.atoms for variable in blocks.values()))
        names = [*worlds.atoms, str(text)]
        self.variables: list[str] = []
        entries = []  # each asked atom's number, its variable, its value, and whether it is alone
        for place, first in enumerate(sorted(blocks.keys() | rest)):
            self.variables.append(blocks[first].name if first in blocks else names[first])
            atoms = blocks[first].atoms if first in blocks else (first,)
            spelled = [names[atom] for atom in atoms]
            values = _values(self.variables[-1], spelled) if first in blocks else [1]
            entries += [(a, place, v, first in rest) for a, v in zip(atoms, values, strict=True)]
        self._names, self._entries = names, torch.tensor(entries, device="cpu").T

    def answer(self, world: Tensor) -> Tensor:
        """The answers in Boolean worlds [batch, atoms]."""
        atoms, places, values, _ = self._entries.to(world.device)
        found = places.new_zeros(len(world), len(self.variables))
        return found.index_add_(1, places, world[:, atoms] * values).squeeze(1)

    def observed(self, answers: Any) -> Tensor:
        """[batch, atoms] of 1, 0 and NaN: what these answers say. A NaN answer says nothing."""
        given = torch.as_tensor(answers).double()
        given = given[:, None] if given.ndim == 1 else given
        if given.ndim != 2 or given.shape[1] != len(self.variables):
            raise InputError(
                f"answers to {self.text or 'the whole world'} must be [batch, "
                f"{len(self.variables)}], got {list(given.shape)}"
            )
        atoms, places, values, alone = self._entries.to(given.device)
        spread = given[:, places]
        true = spread == values
        fits = (true | (alone.bool() & (spread == 0))).double()
        wrong = (torch.zeros_like(given).index_add_(1, places, fits) == 0) & ~given.isnan()
        if wrong.any():
            row, place = wrong.nonzero()[0].tolist()
            raise InputError(
                f"sample {row} has the label {given[row, place]:g}, which is no value of "
                f"{self.variables[place]}"
            )
        found = given.new_full((len(given), len(self.worlds.atoms)), torch.nan)
        found[:, atoms] = true.double().masked_fill(spread.isnan(), torch.nan)
        return found

    def true_atoms(self, answers: Any) -> list[list[str]]:
        """For each answer, the names of the atoms that it makes true."""
        rows = self.observed(answers) == 1
        return [[self._names[atom] for atom in row.nonzero()[:, 0].tolist()] for row in rows]

    def _named(self, text: str | None) -> set[int]:
        """The atoms that the text names. It names none if it is a formula."""
        atoms = self.worlds.atoms
        if text is None:
            return set(range(len(atoms)))
        if found := matching(atoms, text):
            return set(found)
        try:
            name = atom_name(*split_atom(text.strip()))
        except InputError:
            return set()
        return {n for n, atom in enumerate(atoms) if name in (atom, atom.partition("(")[0])}
