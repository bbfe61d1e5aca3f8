"""The text of rule and evidence files: lark trees, and errors that name a line and a cause."""

import functools
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import lark
from lark import Token

from lipsense.errors import InputError

MAX_CHARACTERS = 1 << 22
MAX_DEPTH = 100
MAX_WEIGHT = 1e9

_UNSUPPORTED = {
    r"^\s*#": "directives (#)",
    r"^\s*---": "several databases in one file (---)",
    r"[(,]\s*\+\??\w": "per-constant weights (+)",
    r"[(,]\s*\?\w": "variables marked with ?",
    r"(^|\s)\*\s*[^\W\d]": "sign templates (*)",
    r"\w\s*\|\s*\w+\(": "literal groups (|)",
    r"\w\s*\([^()]*\w\s*\(|^\s*\w+\s+\w+\s*\([\w\s,]*\)\s*$": "functions",
    r"(\b\d+|\))\s*(<(?!=>)|>|!?=(?!>))": "comparisons that do not start with a variable",
    r"^\s*[+-]?[\d.]+\s.*[\w)]\s*\.\s*$": "formulas with both a weight and a full stop",
}
_OPERATIONS: dict[tuple[str, int], Callable[..., float]] = {
    ("+", 1): operator.pos,
    ("-", 1): operator.neg,
    ("+", 2): operator.add,
    ("-", 2): operator.sub,
    ("*", 2): operator.mul,
    ("/", 2): operator.truediv,
    ("exp", 1): math.exp,
    ("sqrt", 1): math.sqrt,
    ("ln", 1): math.log,
    ("log", 1): math.log,
    ("logx", 1): lambda x: math.log(x) if x else -100.0,  # as in pracmln
}


class Node(lark.Tree[Any]):
    """`data` names a rule of the grammar, which says what the children are."""

    children: list[Any]


Term = Token | Node  # a node's children are operands, with an operator between each two


@functools.cache
def _grammar() -> lark.Lark:
    starts = ["rules", "evidence", "ground_atom"]
    return lark.Lark.open(
        "alchemy.lark",
        rel_to=__file__,
        parser="lalr",
        start=starts,
        propagate_positions=True,
        tree_class=Node,
    )


def _parse(text: str, start: str) -> Node:
    return cast(Node, _grammar().parse(text, start=start))


def spelled(constant: str) -> str:
    """With quotes only where it needs them."""
    return constant if re.fullmatch(r"[A-Z0-9][\w'-]*", constant) else f'"{constant}"'


def atom_name(predicate: str, constants: tuple[str, ...]) -> str:
    """The canonical spelling, which has no spaces."""
    return f"{predicate}({','.join(map(spelled, constants))})" if constants else predicate


def split_atom(text: str) -> tuple[str, tuple[str, ...]]:
    """The predicate and constants of an atom such as `Friends(Ann, Bob)`."""
    try:
        atom = _parse(text, "ground_atom")
    except lark.UnexpectedInput:
        raise InputError(f"{text!r} is not an atom such as Is(A0)") from None
    return str(atom.children[0]), tuple(map(unquoted, terms(atom)))


def terms(node: Node) -> list[Term]:
    """An atom's arguments, or a comparison's two sides."""
    if node.data == "comparison":
        return node.children[::2]
    return [argument.children[0] for argument in node.children[1:]]


def operands(term: Term) -> list[Token]:
    """The variables and constants in a term."""
    if not isinstance(term, Node):
        return [term]
    return [token for child in term.children[::2] for token in operands(child)]


def unquoted(term: Term) -> str:
    return str(term).strip('"')


def is_variable(term: Term) -> bool:
    return isinstance(term, Token) and term[0].islower()


def subtrees(node: Node) -> list[Node]:
    return [child for child in node.children if isinstance(child, Node)]


def _split_hyphens(formula: Node) -> None:
    """Names may hold hyphens, so `i-1` arrives as one token. This makes it a subtraction inside
    a longer term, and wherever it joins only integers and variables of the formula."""
    nodes = list(formula.iter_subtrees_topdown())
    variables = {str(n.children[0]) for n in nodes if n.data == "argument"}
    for node in (n for n in nodes if n.data in ("argument", "comparison", "term")):
        children: list[Any] = []
        for child in node.children:
            parts = re.split(r"(?<=\w)(-)(?=\w)", child) if isinstance(child, Token) else []
            names = [part for part in parts[::2] if not part.isdigit()]
            tokens = [Token("CONSTANT", part) for part in parts]
            if len(parts) > 1 and node.data == "term":
                children += tokens
            elif len(parts) > 1 and names and all(n[0].islower() and n in variables for n in names):
                children.append(Node("term", list(tokens)))
            else:
                children.append(child)
        node.children = children


def _value(node: Node) -> float:
    symbol = next(str(child) for child in node.children if isinstance(child, Token))
    values = [_value(child) for child in subtrees(node)]
    return _OPERATIONS[symbol, len(values)](*values) if values else float(symbol)


@dataclass(frozen=True)
class Source:
    """A file's text with plain line ends, its name for errors, and its statements."""

    text: str
    name: str
    statements: list[Node]

    @classmethod
    def parse(cls, text: str, name: str, kind: str) -> "Source":
        """`kind` is "rules" or "evidence"."""
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{name} is longer than {MAX_CHARACTERS} characters")
        text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        try:
            source = cls(text, name, subtrees(_parse(text, kind)))
        except lark.UnexpectedInput as error:
            line = text.split("\n")[error.line - 1].split("//")[0][:1000]
            cause = f"cannot read {line.strip()[:80]!r} from column {error.column}"
            if known := [what for form, what in _UNSUPPORTED.items() if re.search(form, line)]:
                cause = f"{known[0]} are not supported; {cause}"
            raise InputError(f"{name}, line {error.line}: {cause}") from None
        for statement in source.statements:
            level = [statement]
            for _ in range(MAX_DEPTH):
                level = [child for node in level for child in subtrees(node)]
                if not level:
                    break
            else:
                raise source.error(statement, f"the formula is nested more than {MAX_DEPTH} deep")
        for formula in source.of_kind("soft", "hard"):
            _split_hyphens(formula)
        return source

    def error(self, node: Node, cause: str) -> InputError:
        return InputError(f"{self.name}, line {node.meta.line}: {cause}")

    def of_kind(self, *kinds: str) -> list[Node]:
        return [statement for statement in self.statements if statement.data in kinds]

    @property
    def weights(self) -> list[float]:
        """Of the soft formulas, in order."""
        return [self._weight(soft.children[0]) for soft in self.of_kind("soft")]

    def with_weights(self, weights: list[float]) -> str:
        """The same text, comments included, with other weights."""
        pieces, done = [], 0
        for soft, weight in zip(self.of_kind("soft"), weights, strict=True):
            pieces += [self.text[done : soft.children[0].meta.start_pos], repr(weight)]
            done = soft.children[0].meta.end_pos
        return "".join(pieces) + self.text[done:]

    def _weight(self, node: Node) -> float:
        try:
            weight = _value(node.children[0])
        except (ArithmeticError, ValueError):
            raise self.error(node, "the weight has no value; for log(0) write logx(0)") from None
        if not abs(weight) <= MAX_WEIGHT:
            raise self.error(node, f"a weight is past ±{MAX_WEIGHT:g}; write a hard rule")
        return weight
