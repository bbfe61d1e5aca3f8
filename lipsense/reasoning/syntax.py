"""The text of rule and evidence files: lark trees, and errors that name a line and a cause."""

import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import lark
from lark import Token

from lipsense.errors import InputError

MAX_CHARACTERS = 1 << 22
MAX_DEPTH = 100
MAX_WEIGHT = 1e9
MAX_DATABASES = 10_000

_UNSUPPORTED = {
    r"^\s*#": "directives other than #fixweight",
    r"(^|[\s(])\*\s*\w+\(": "sign templates (*)",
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


@functools.lru_cache(1 << 16)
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
    return isinstance(term, Token) and term.type in ("VARIABLE", "MARKED")


def subtrees(node: Node) -> list[Node]:
    return [child for child in node.children if isinstance(child, Node)]


def binder(node: Node) -> tuple[str, list[str]]:
    """A quantifier's connective and variables."""
    word, *names = re.findall(r"\??\w+", node.children[0])
    return "and" if word.lower() == "forall" else "or", names


def _nodes(tree: Node, *kinds: str) -> list[Node]:
    return [cast(Node, node) for node in tree.iter_subtrees_topdown() if node.data in kinds]


def _split_hyphens(formula: Node, lower_case: bool) -> None:
    """Names may hold hyphens, so `i-1` arrives as one token. This makes it a subtraction inside
    a longer term, and wherever it joins only integers and variables of the formula."""
    variables = {str(node.children[0]) for node in _nodes(formula, "argument", "marked")}
    for node in _nodes(formula, "argument", "marked", "comparison", "term"):
        children: list[Any] = []
        for child in node.children:
            plain = isinstance(child, Token) and child.type != "STRING"
            parts = re.split(r"(?<=\w)(-)(?=-?\w)", child) if plain else []
            names = [part for part in parts[::2] if not part.lstrip("-").isdigit()]
            tokens = [Token("CONSTANT", part) for part in parts]
            joins = lower_case and names and all(n[0].islower() and n in variables for n in names)
            if len(parts) > 1 and node.data == "term":
                children += tokens
            elif len(parts) > 1 and joins:
                children.append(Node("term", list(tokens)))
            else:
                children.append(child)
        node.children = children


def _find_variables(source: "Source") -> None:
    """Gives the variables' tokens the type VARIABLE, or MARKED after a '+'. A file that has `?x`
    has no other variables. In any other file they are the names that start with a small letter."""
    formulas = source.of_kind("soft", "hard")
    values = (v for formula in formulas for v in formula.scan_values(lambda v: v is not None))
    lower_case = not any(token.type == "VARIABLE" for token in values)
    for formula in formulas:
        _split_hyphens(formula, lower_case)
        for node in _nodes(formula, "argument", "marked", "comparison", "term"):
            for token in node.children:
                if lower_case and isinstance(token, Token) and token[0].islower():
                    token.type = "VARIABLE"
            if node.data == "marked":
                if not is_variable(token := node.children[0]):
                    raise source.error(formula, "'+' goes before a variable, on its own")
                node.data, node.children, token.type = "argument", [token, None], "MARKED"


def _value(node: Node) -> float:
    symbol = next(str(child) for child in node.children if isinstance(child, Token))
    values = [_value(child) for child in subtrees(node)]
    return _OPERATIONS[symbol, len(values)](*values) if values else float(symbol)


@dataclass(frozen=True)
class Source:
    """A file's text with plain line ends, its name for errors, its statements, and the predicates
    that it declares closed-world."""

    text: str
    name: str
    statements: list[Node]
    closed: list[str]

    @classmethod
    def parse(cls, text: str, name: str, kind: str) -> "Source":
        """`kind` is "rules" or "evidence"."""
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{name} is longer than {MAX_CHARACTERS} characters")
        text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        try:
            source = cls(text, name, subtrees(_parse(text, kind)), [])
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
        for declaration in source.of_kind("closed"):
            declaration.data = "bare"
            source.closed.append(str(declaration.children[0].children[0]))
        _find_variables(source)
        return source

    @classmethod
    def databases(cls, text: str, name: str) -> list["Source"]:
        """The parts of an evidence file between its `---` lines, without the empty ones."""
        whole = cls.parse(text, name, "evidence")
        if not whole.of_kind("separator"):
            return [whole]
        runs = itertools.groupby(whole.statements, lambda line: line.data == "separator")
        parts = [list(lines) for separates, lines in runs if not separates]
        if len(parts) > MAX_DATABASES:
            raise InputError(f"{name} holds more than {MAX_DATABASES} databases")
        texts = (whole.text[part[0].meta.start_pos : part[-1].meta.end_pos] for part in parts)
        found = [cls(each, name, part, []) for each, part in zip(texts, parts, strict=True)]
        return found or [cls("", name, [], [])]

    def error(self, node: Node, cause: str) -> InputError:
        return InputError(f"{self.name}, line {node.meta.line}: {cause}")

    def of_kind(self, *kinds: str) -> list[Node]:
        return [statement for statement in self.statements if statement.data in kinds]

    def is_fixed(self, statement: Node) -> bool:
        """Whether learning must leave this formula's weight alone."""
        return statement.data == "soft" and statement.children[0] is not None

    def marked_variables(self, statement: Node) -> list[str]:
        """The '+' variables of a formula whose weight can be learned."""
        if statement.data != "soft" or self.is_fixed(statement):
            return []
        tokens = (node.children[0] for node in _nodes(statement, "argument"))
        return list(dict.fromkeys(str(t) for t in tokens if getattr(t, "type", "") == "MARKED"))

    @property
    def weights(self) -> list[float]:
        """Of the soft formulas, in order."""
        return [self._weight(soft.children[1]) for soft in self.of_kind("soft")]

    def with_weights(
        self, weights: list[float], copies: Sequence[list[dict[str, str]]] | None = None
    ) -> str:
        """The same text, comments included, with other weights.

        A formula is written once for each of its `copies`, the constants of its '+' variables.
        """
        formulas, given, edits = self.of_kind("soft"), iter(weights), []
        copies = copies or [[{}] for _ in formulas]
        for soft, each in zip(formulas, copies, strict=True):
            lines = [self._copy(soft, next(given), constants) for constants in each]
            if not self.is_fixed(soft):
                edits.append((soft.meta.start_pos, soft.meta.end_pos, "\n".join(lines)))
        return self._edited(0, len(self.text), edits)

    def _copy(self, soft: Node, weight: float, constants: dict[str, str]) -> str:
        """A '+' variable gives way to its constant or, if it is computed with, is tied to it."""
        uses = _nodes(soft, "comparison", "term")
        tied = {str(token) for node in uses for term in node.children for token in operands(term)}
        tied |= {name for node in _nodes(soft, "quantified") for name in binder(node)[1]}
        start, formula = soft.children[1].meta.end_pos, []
        for node in _nodes(soft, "argument"):
            if is_variable(term := node.children[0]) and term in constants:
                shown = term if term in tied else spelled(constants[term])
                formula.append((node.meta.start_pos, node.meta.end_pos, shown))
        text = self._edited(start, soft.meta.end_pos, formula)
        if ties := [f"{name} = {spelled(c)}" for name, c in constants.items() if name in tied]:
            outermost = re.match(r"(\s*(?i:forall)\s+\??\w+(\s*,\s*\??\w+)*)*", text)
            text = f" {' ^ '.join(ties)} ^ ({text[outermost.end() if outermost else 0 :].strip()})"
        return repr(weight) + text

    def _edited(self, start: int, stop: int, edits: list[tuple[int, int, str]]) -> str:
        """That part of the text, with each (start, stop, new text) in place."""
        pieces = []
        for first, last, new in sorted(edits):
            pieces += [self.text[start:first], new]
            start = last
        return "".join(pieces) + self.text[start:stop]

    def _weight(self, node: Node) -> float:
        try:
            weight = _value(node.children[0])
        except (ArithmeticError, ValueError):
            raise self.error(node, "the weight has no value; for log(0) write logx(0)") from None
        if not abs(weight) <= MAX_WEIGHT:
            raise self.error(node, f"a weight is past ±{MAX_WEIGHT:g}; write a hard rule")
        return weight
