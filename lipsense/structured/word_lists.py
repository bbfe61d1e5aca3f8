"""Word lists as hard rules. Each word is one row of a table, so nothing is grounded for it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import sparse

from lipsense.errors import InputError
from lipsense.io.files import read_text
from lipsense.reasoning.assignments import Assignments, Rows
from lipsense.reasoning.compiler import MAX_CELLS
from lipsense.reasoning.formula import FALSE, TRUE, Program
from lipsense.reasoning.syntax import split_atom
from lipsense.reasoning.tree import JunctionTree, Table

MAX_CHARACTERS = 1 << 24
Word = Sequence[str]  # a text, or a list of symbols


def read_words(path: str | Path) -> list[str]:
    """The distinct words of a UTF-8 file with one a line, in order. Blank lines are skipped."""
    if len(text := read_text(path)) > MAX_CHARACTERS:
        raise InputError(f"{path} is longer than {MAX_CHARACTERS} characters")
    if not (words := list(dict.fromkeys(filter(None, map(str.strip, text.splitlines()))))):
        raise InputError(f"{path} holds no words")
    return words


def places_of(program: Program) -> dict[int, dict[str, int]]:
    """For the variable of each place, in order: the state that each symbol stands for."""
    found = {}
    for number, variable in enumerate(program.variables):
        atoms = [split_atom(program.atoms[atom]) for atom in variable.atoms]
        name, constants = atoms[0]
        if name == "Symbol" and len(constants) == 2 and not variable.optional:
            if any(each[0] != constants[0] for _, each in atoms):
                break
            found[number] = {each[1]: state for state, (_, each) in enumerate(atoms)}
    if not found:
        raise InputError("a word list needs rules that declare Symbol(place, value!)")
    return found


def spellable(program: Program, words: Sequence[Word]) -> list[Word]:
    """The distinct words that have one of the declared symbols for each place."""
    if isinstance(words, str | Path):
        raise InputError("words must be a list; lipsense.read_words reads one from a file")
    places = list(places_of(program).values())
    fitting = {tuple(map(str, word)): word for word in words if len(word) == len(places)}
    kept = [
        word if isinstance(word, str) else list(symbols)
        for symbols, word in fitting.items()
        if all(map(dict.__contains__, places, symbols))
    ]
    if not kept:
        raise InputError(f"no word in the list has {len(places)} of the declared symbols")
    return kept  # type: ignore[return-value]


def _worlds(program: Program, words: Sequence[Word], space: Assignments) -> tuple[list[int], Rows]:
    """Each word with each state of the other variables that the hard rules allow."""
    places = places_of(program)
    order, hard = list(places), [rule for rule in program.rules if rule.weight is None]

    def check(rows: int) -> None:
        if rows * len(program.variables) > MAX_CELLS:
            raise InputError(f"the words and the rules need a table of over {MAX_CELLS} cells")

    def pruned(rows: Rows) -> Rows:
        truth, kept = space.reader(order, rows), np.ones(len(rows), bool)
        space.spend(len(rows), hard)
        for rule in hard:
            kept &= rule.formula.truth(truth) != FALSE
        return rows[kept]

    check(len(words))
    states = [list(map(dict.__getitem__, places.values(), word)) for word in words]
    rows = pruned(np.array(states, np.int32))
    for variable, size in enumerate(space.sizes):
        if variable not in places:
            check(len(rows) * size)
            order.append(variable)
            added = np.arange(size, dtype=np.int32).repeat(len(rows))
            rows = pruned(np.column_stack([np.tile(rows, (size, 1)), added]))
    if not len(rows):
        raise InputError("the hard rules allow no word of the list")
    return order, rows


def word_tree(program: Program, words: Sequence[Word]) -> JunctionTree:
    """The worlds of `program` whose `Symbol(place, value!)` spell one of these spellable words."""
    space, atoms = Assignments(program), len(program.atoms)
    order, rows = _worlds(program, words, space)
    soft = [rule for rule in program.rules if rule.weight is not None]
    if len(rows) * len(program.weights) > MAX_CELLS:
        raise InputError(f"the words and the soft rules need a table of over {MAX_CELLS} cells")
    space.spend(len(rows), soft)
    truth, counts = space.reader(order, rows), np.zeros((len(rows), len(program.weights)))
    for rule in soft:
        counts[:, rule.weight] += rule.formula.truth(truth) == TRUE
    blocks = [variable.atoms for variable in program.variables] + [(a,) for a in program.known]
    states = [np.array([*block, atoms + number]) for number, block in enumerate(blocks)]
    owner = np.empty(atoms + len(blocks), int)
    for number, inputs in enumerate(states):
        owner[inputs] = number
    columns = [states[variable][column] for variable, column in zip(order, rows.T, strict=True)]
    known = zip(states[len(order) :], program.known.values(), strict=True)
    columns += [np.full(len(rows), each[int(not value)]) for each, value in known]
    root, keys = range(len(owner), len(owner) + 1), np.full(len(rows), len(owner))
    table = Table(root, keys, np.column_stack(columns), sparse.csr_array(counts))
    return JunctionTree([table], owner, atoms, program.weights)
