"""Reads rule files in Alchemy syntax: domains, predicates and ground formulas."""

import functools
import itertools
import math
import re
from dataclasses import dataclass, field
from typing import cast

import lark
from lark import Token, Tree

from lipsense.errors import InputError
from lipsense.reasoning.formula import Formula, Rule

MAX_ATOMS = 4096
MAX_DEPTH = 100
MAX_WEIGHT = 1e9
MAX_CHARACTERS = 1 << 20

_UNSUPPORTED = {
    r"\b(EXIST|FORALL|exist|forall)\s": "quantifiers",
    r"^\s*logx?\s*\(": "computed weights",
    r"^\s*#": "directives",
    r"[(,]\s*\+\w": "per-constant weights (+)",
    r"\.\.\.": "integer ranges (...)",
    r"\w\s*=/?=?\s*\w": "equalities",
    r"^\s*[+-]?[\d.]+\s.*\)\s*\.\s*$": "formulas with both a weight and a full stop",
}


@dataclass
class Program:
    """Ground atoms by name, in column order, and the rules over their numbers."""

    atoms: dict[str, int] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)


def atom_name(predicate: str, constants: tuple[str, ...]) -> str:
    """The canonical spelling: no spaces, and quotes only where a constant needs them."""
    spelled = (c if re.fullmatch(r"[A-Z0-9][\w'-]*", c) else f'"{c}"' for c in constants)
    return f"{predicate}({','.join(spelled)})" if constants else predicate


def split_atom(text: str) -> tuple[str, tuple[str, ...]]:
    """The predicate and constants of an atom such as `Friends(Ann, Bob)`."""
    try:
        return _parts(_grammar().parse(text, start="atom"))
    except lark.UnexpectedInput:
        raise InputError(f"{text!r} is not an atom such as Is(A0)") from None


@functools.cache
def _grammar() -> lark.Lark:
    return lark.Lark.open(
        "alchemy.lark",
        rel_to=__file__,
        parser="lalr",
        start=["start", "atom"],
        propagate_positions=True,
    )


def _parts(atom: Tree) -> tuple[str, tuple[str, ...]]:
    predicate, *arguments = atom.children
    return str(predicate), tuple(str(argument.children[0]).strip('"') for argument in arguments)


class _Reader:
    def __init__(self, source: str) -> None:
        self.source = source
        self.domains: dict[str, dict[str, None]] = {}  # ordered sets
        self.predicates: dict[str, Tree] = {}
        self.program = Program()

    def error(self, node: Tree, cause: str) -> InputError:
        return InputError(f"{self.source}, line {node.meta.line}: {cause}")

    def declare(self, statement: Tree) -> None:
        head = statement.children[0]
        if statement.data == "domain":
            constants = (str(token).strip('"') for token in statement.children[1:])
            self.domains.setdefault(str(head), {}).update(dict.fromkeys(constants))
        elif statement.data == "bare":
            if head.data != "atom" or head.children[0] in self.predicates:
                raise self.error(statement, "a formula needs a weight before it or a '.' after it")
            self.predicates[str(head.children[0])] = head

    def collect_constants(self, statement: Tree, declared: set[str]) -> None:
        """Check each atom. A type with no declared domain takes the constants that it meets."""
        for atom in (node for node in statement.iter_subtrees_topdown() if node.data == "atom"):
            predicate, constants = _parts(atom)
            if predicate not in self.predicates:
                raise self.error(atom, f"predicate {predicate} is not declared")
            types = _parts(self.predicates[predicate])[1]
            if len(types) != len(constants):
                raise self.error(atom, f"{predicate} takes {len(types)} argument(s)")
            for kind, constant, argument in zip(types, constants, atom.children[1:], strict=True):
                token, unique = argument.children
                if unique:
                    raise self.error(atom, "'!' after an argument belongs in the declaration")
                if token.type != "STRING" and constant[0].islower():
                    raise self.error(
                        atom,
                        f"variables such as {constant} are not supported; a "
                        "constant starts with a capital or a digit, or is quoted",
                    )
                if kind in declared and constant not in self.domains[kind]:
                    raise self.error(atom, f"{constant} is not in the domain {kind}")
                self.domains.setdefault(kind, {})[constant] = None

    def ground(self, declaration: Tree) -> None:
        predicate, types = _parts(declaration)
        if missing := [kind for kind in types if kind not in self.domains]:
            raise self.error(declaration, f"the type {missing[0]} has no constants")
        domains, atoms = [self.domains[kind] for kind in types], self.program.atoms
        if len(atoms) + math.prod(map(len, domains)) > MAX_ATOMS:
            raise self.error(declaration, f"the rules have more than {MAX_ATOMS} ground atoms")
        unique = [argument.children[1] is not None for argument in declaration.children[1:]]
        blocks: dict[tuple[str, ...], list[int]] = {}
        for constants in itertools.product(*domains):
            rest = tuple(c for c, marked in zip(constants, unique, strict=True) if not marked)
            blocks.setdefault(rest, []).append(len(atoms))
            atoms[atom_name(predicate, constants)] = len(atoms)
        if any(unique):
            self.program.rules += [Rule(Formula("one", tuple(b)), None) for b in blocks.values()]

    def formula(self, node: Tree, depth: int = 0) -> Formula | int:
        if depth > MAX_DEPTH:
            raise self.error(node, f"the formula is nested more than {MAX_DEPTH} deep")
        if node.data == "atom":
            return self.program.atoms[atom_name(*_parts(node))]
        parts = tuple(self.formula(child, depth + 1) for child in node.children)
        if node.data == "implies":
            return Formula("or", (Formula("not", parts[:1]), parts[1]))
        names = {"negation": "not", "all": "and", "any": "or", "iff": "iff"}
        return Formula(names[node.data], parts)

    def rule(self, statement: Tree) -> Rule:
        head = statement.children[0]
        weight = float(head) if isinstance(head, Token) else None
        if weight is not None and abs(weight) > MAX_WEIGHT:
            raise self.error(statement, f"a weight is past ±{MAX_WEIGHT:g}; write a hard rule")
        return Rule(Formula("and", (self.formula(statement.children[-1]),)), weight)


def _syntax_error(error: lark.UnexpectedInput, text: str, source: str) -> InputError:
    line = text.split("\n")[error.line - 1].split("//")[0]
    cause = f"cannot read {line.strip()[:80]!r} from column {error.column}"
    for pattern, feature in _UNSUPPORTED.items():
        if re.search(pattern, line):
            cause = f"{feature} are not supported"
            break
    return InputError(f"{source}, line {error.line}: {cause}")


def parse(text: str, source: str = "rules") -> Program:
    """Parse and ground `text`. Errors name `source`, the line and the cause."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{source} is longer than {MAX_CHARACTERS} characters")
    text = "\n".join(text.removeprefix("\ufeff").splitlines())
    try:
        statements = cast(list[Tree], _grammar().parse(text, start="start").children)
    except lark.UnexpectedInput as error:
        raise _syntax_error(error, text, source) from None
    reader = _Reader(source)
    for statement in statements:
        reader.declare(statement)
    formulas = [statement for statement in statements if statement.data in ("soft", "hard")]
    declared = set(reader.domains)
    for statement in formulas:
        reader.collect_constants(statement, declared)
    for declaration in reader.predicates.values():
        reader.ground(declaration)
    if not reader.program.atoms:
        raise InputError(f"{source} declares no predicate")
    reader.program.rules += map(reader.rule, formulas)
    return reader.program
