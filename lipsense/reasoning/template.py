"""One first-order formula of a rule file: its variables, their types, and its literals."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from lark import Token

from lipsense.errors import InputError
from lipsense.reasoning.arithmetic import is_integer
from lipsense.reasoning.circuit import Array
from lipsense.reasoning.formula import Ground, equivalent, joined, negated
from lipsense.reasoning.signature import Signature
from lipsense.reasoning.syntax import (
    Node,
    Source,
    binder,
    is_variable,
    operands,
    subtrees,
    terms,
    unquoted,
)

# By variable: the types of the arguments that it fills. Only integer types may be mixed. A
# variable's value is a place among the constants of the first of its types.
Types = dict[str, frozenset[str]]
# A comment that reads as the rest of a term, as Python's `x // 2` would.
_DIVISION = re.compile(r"[^\S\n]*//[^\S\n]*(\??\w+)[^\S\n]*($|[-+*/%^=<>]|v\s)", re.MULTILINE)


class Literal(NamedTuple):
    """An atom or a comparison, with the types of its variables and the quantified ones' values."""

    node: Node
    types: Types
    bound: dict[str, int]


class Template:
    """A checked formula. Each grounding of its `free` variables is a rule of `size` literals."""

    def __init__(self, source: Source, statement: Node, signature: Signature) -> None:
        self.source, self.statement, self.signature = source, statement, signature
        self.body, outermost = statement.children[-1], list[str]()
        while self.body.data == "quantified" and binder(self.body)[0] == "and":
            self.body, outermost = self.body.children[1], outermost + binder(self.body)[1]
        self._bound: dict[int, Types] = {}
        self.numeric: set[int] = set()  # the ids of the comparisons of integers
        self.predicates: set[str] = set()
        self.free = dict.fromkeys(outermost, frozenset[str]()) | self._types(self.body)
        if untyped := [name for name, kinds in self.free.items() if not kinds]:
            raise self.error(f"the variable {untyped[0]} is in no atom as an argument of its own")
        self._check_hyphens()
        if both := [name for names in self._bound.values() for name in names if name in self.free]:
            raise self.error(
                f"{both[0]} is used both inside and outside its quantifier; rename one, or "
                "bracket all that the quantifier covers"
            )
        self.size = self._size(self.body, self.free)
        marked = source.marked_variables(statement)
        if inside := [name for name in marked if name not in self.free]:
            raise self.error(f"the quantified variable {inside[0]} cannot have a '+'")
        self.marked = {name: self.free[name] for name in marked}  # each value has its own weight

    def error(self, cause: str) -> InputError:
        return self.source.error(self.statement, cause)

    def domain(self, kinds: frozenset[str]) -> Array:
        """The values of a variable. One of several integer types takes those that they share."""
        first, *others = sorted(kinds)
        places = np.arange(len(self.signature.domains[first]), dtype=np.int32)
        for other in others:
            places = places[
                self.signature.place(other, self.signature.integers[first][places]) >= 0
            ]
            if not len(places):
                raise self.error(f"a variable is both a {first} and a {other}")
        return places

    def count(self, types: Types) -> int:
        """How many joint values these variables have."""
        return math.prod(len(self.domain(kinds)) for kinds in types.values())

    def choices(self, types: Types) -> Iterator[dict[str, int]]:
        for places in itertools.product(*(self.domain(k).tolist() for k in types.values())):
            yield dict(zip(types, places, strict=True))

    def constants(self, places: dict[str, int]) -> dict[str, str]:
        """The constants that these values of free variables stand for."""
        spellings = self.signature.constants
        return {name: spellings[min(self.free[name])][place] for name, place in places.items()}

    def expanded(self) -> tuple[Ground, list[Literal]]:
        """The formula with its quantifiers written out, over the numbers of its literals."""
        literals: list[Literal] = []

        def expand(node: Node, types: Types, bound: dict[str, int]) -> Ground:
            if node.data in ("atom", "comparison"):
                literals.append(Literal(node, types, bound))
                return len(literals) - 1
            if node.data == "quantified":
                new, body = self._bound[id(node)], node.children[1]
                each = [expand(body, types | new, bound | choice) for choice in self.choices(new)]
                return joined(binder(node)[0], each)
            parts = [expand(child, types, bound) for child in node.children]
            match node.data:
                case "negation":
                    return negated(parts[0])
                case "implies":
                    return joined("or", [negated(parts[0]), parts[1]])
                case "iff":
                    return equivalent(*parts)
            return joined("and" if node.data == "all" else "or", parts)

        return expand(self.body, self.free, {}), literals

    def _types(self, node: Node) -> Types:
        """The free variables. One that is only compared or computed with has no type."""
        pairs: list[tuple[str, frozenset[str]]] = []
        if node.data in ("atom", "comparison"):
            tokens = (token for term in terms(node) for token in operands(term))
            pairs = [(str(token), frozenset()) for token in tokens if is_variable(token)]
        else:
            pairs = [pair for child in subtrees(node) for pair in self._types(child).items()]
        if node.data == "atom":
            typed = self.signature.typed(self.source, node)
            self.predicates.add(str(node.children[0]))
            pairs += [(str(term), frozenset([kind])) for kind, term in typed if is_variable(term)]
        types: Types = {}
        for name, kinds in pairs:
            if any(name in self.signature.domains[kind] for kind in kinds):
                raise self.error(
                    f'{name} could be a variable or a constant; write "{name}" for the constant'
                )
            types[name] = kinds = types.get(name, kinds) | kinds
            if len(kinds) > 1 and not kinds <= self.signature.integers.keys():
                raise self.error(f"the variable {name} is both a {min(kinds)} and a {max(kinds)}")
        if node.data == "quantified":
            bound = {name: types.pop(name, frozenset()) for name in dict.fromkeys(binder(node)[1])}
            if unused := [name for name, kinds in bound.items() if not kinds]:
                raise self.error(f"{unused[0]} is not a variable of an atom in its quantifier")
            self._bound[id(node)] = bound
        return types

    def _size(self, node: Node, types: Types) -> int:
        """The literals in one grounding. This also checks the terms."""
        if node.data == "comparison":
            self._check_comparison(node, types)
        elif node.data == "atom":
            for kind, term in self.signature.typed(self.source, node):
                if isinstance(term, Node):
                    self._check_integers(operands(term), types)
                    if kind not in self.signature.integers:
                        raise self.error(f"arithmetic gives an integer, which a {kind} is not")
        else:
            bound = self._bound.get(id(node), {})
            parts = subtrees(node)
            return self.count(bound) * sum(self._size(part, types | bound) for part in parts)
        return 1

    def _check_hyphens(self) -> None:
        """A name may hold hyphens, but `i-1` for an integer is meant as a subtraction."""
        known = set(self.free).union(*self._bound.values())
        for name, kinds in self.free.items():
            parts = name.split("-")
            subtracts = len(parts) > 1 and any(is_integer(p) or p in known for p in parts)
            if subtracts and kinds <= self.signature.integers.keys():
                raise self.error(
                    f"{name} reads as a subtraction, but not each of its names is a variable that "
                    "is an argument of its own"
                )

    def _check_comparison(self, node: Node, types: Types) -> None:
        tokens = [token for term in terms(node) for token in operands(term)]
        kinds = {kind for token in tokens if is_variable(token) for kind in types[token]}
        ordered = node.children[1].type == "ORDER"
        if ordered or subtrees(node) or (kinds and kinds <= self.signature.integers.keys()):
            self._check_integers(tokens, types)
            self.numeric.add(id(node))
            after = _DIVISION.match(self.source.text, node.meta.end_pos)
            if after and (is_integer(after[1]) or after[1] in types):
                raise self.error("'//' starts a comment; to divide and round down, write '/'")
        elif len(kinds) != 1:
            raise self.error("an equality needs a variable, and sides of one type")
        else:
            for token in (token for token in tokens if not is_variable(token)):
                if unquoted(token) not in self.signature.domains[min(kinds)]:
                    raise self.error(f"{unquoted(token)} is not in the domain {min(kinds)}")

    def _check_integers(self, tokens: list[Token], types: Types) -> None:
        integers = self.signature.integers.keys()
        for token in tokens:
            if not (
                types[token] <= integers if is_variable(token) else is_integer(unquoted(token))
            ):
                raise self.error(f"{token} is not an integer, which arithmetic and order need")
