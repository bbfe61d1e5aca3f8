"""Turns first-order formulas and evidence into ground rules over the atoms that remain open."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from lark import Token

from lipsense.errors import InputError
from lipsense.reasoning.arithmetic import RELATIONS, evaluate, is_integer
from lipsense.reasoning.formula import (
    Formula,
    Ground,
    Program,
    Rule,
    Variable,
    equivalent,
    joined,
    negated,
)
from lipsense.reasoning.signature import Signature
from lipsense.reasoning.syntax import (
    Node,
    Source,
    Term,
    is_variable,
    operands,
    spelled,
    subtrees,
    terms,
    unquoted,
)

MAX_LITERALS = 2_000_000
UNDEFINED = -1  # stands for an atom or comparison whose term has no value in its domain
Names = dict[str, str]  # by variable: its constant
Types = dict[str, frozenset[str]]  # by variable: the types of the arguments that it fills


def _binder(node: Node) -> tuple[str, list[str]]:
    """A quantifier's connective and variables."""
    word, *names = re.findall(r"\w+", node.children[0])
    return "and" if word.lower() == "forall" else "or", names


class _Template:
    """One formula of the file. Each grounding of its free variables is a rule."""

    def __init__(self, source: Source, statement: Node, signature: Signature) -> None:
        self.source, self.statement, self.signature = source, statement, signature
        self.body, outermost = statement.children[-1], list[str]()
        while self.body.data == "quantified" and _binder(self.body)[0] == "and":
            self.body, outermost = self.body.children[1], outermost + _binder(self.body)[1]
        self._bound: dict[int, Types] = {}
        self._numeric: set[int] = set()  # the comparisons of integers
        self.free = dict.fromkeys(outermost, frozenset[str]()) | self._types(self.body)
        if untyped := [name for name, kinds in self.free.items() if not kinds]:
            raise self.error(f"the variable {untyped[0]} is in no atom as an argument of its own")
        if both := [name for names in self._bound.values() for name in names if name in self.free]:
            raise self.error(
                f"{both[0]} is used both inside and outside its quantifier; rename one, or "
                "bracket all that the quantifier covers"
            )
        self.literals = self._count(self.free) * self._size(self.body, self.free)

    def error(self, cause: str) -> InputError:
        return self.source.error(self.statement, cause)

    def groundings(self, known: dict[int, bool]) -> Iterator[tuple[Names, Ground]]:
        for names in self._choices(self.free):
            part = self._ground(self.body, names, known)
            if part == UNDEFINED or (isinstance(part, Formula) and UNDEFINED in part.atoms):
                where = ", ".join(f"{name} = {constant}" for name, constant in names.items())
                raise self.error(
                    f"a term is outside its domain, or has no value, at {where}; widen the "
                    "domain, or rule that case out with a comparison"
                )
            yield names, part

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
            bound = {name: types.pop(name, frozenset()) for name in dict.fromkeys(_binder(node)[1])}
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
            return self._count(bound) * sum(self._size(part, types | bound) for part in parts)
        return 1

    def _check_comparison(self, node: Node, types: Types) -> None:
        tokens = [token for term in terms(node) for token in operands(term)]
        kinds = {kind for token in tokens if is_variable(token) for kind in types[token]}
        ordered = node.children[1].type == "ORDER"
        if ordered or subtrees(node) or (kinds and kinds <= self.signature.integers.keys()):
            self._check_integers(tokens, types)
            self._numeric.add(id(node))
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

    def _domain(self, kinds: frozenset[str]) -> list[str]:
        """A variable of several integer types takes the values that they share."""
        first, *others = (self.signature.domains[kind] for kind in sorted(kinds))
        if not (shared := [c for c in first if all(c in other for other in others)]):
            raise self.error(f"a variable is both a {min(kinds)} and a {max(kinds)}")
        return shared

    def _count(self, types: Types) -> int:
        return math.prod(len(self._domain(kinds)) for kinds in types.values())

    def _choices(self, types: Types) -> Iterator[Names]:
        for constants in itertools.product(*map(self._domain, types.values())):
            yield dict(zip(types, constants, strict=True))

    def _literal(self, node: Node, names: Names, known: dict[int, bool]) -> Ground:
        def constant(term: Term) -> str:
            return names[str(term)] if is_variable(term) else unquoted(term)

        def value(term: Term) -> int:
            return evaluate(term, lambda token: int(constant(token)))

        if node.data == "comparison":
            sides = map(value if id(node) in self._numeric else constant, terms(node))
            return RELATIONS[node.children[1]](*sides)
        name, integers = node.children[0], self.signature.integers
        typed = zip(self.signature.predicates[name].types, terms(node), strict=True)
        given = [integers[k][value(t)] if isinstance(t, Node) else constant(t) for k, t in typed]
        atom = self.signature.number(name, given)
        return known.get(atom, atom)

    def _ground(self, node: Node, names: Names, known: dict[int, bool]) -> Ground:
        if node.data in ("atom", "comparison"):
            try:
                return self._literal(node, names, known)
            except (ArithmeticError, KeyError):
                return UNDEFINED
        if node.data == "quantified":
            choices, body = self._choices(self._bound[id(node)]), node.children[1]
            return joined(_binder(node)[0], (self._ground(body, names | c, known) for c in choices))
        parts = (self._ground(child, names, known) for child in node.children)
        match node.data:
            case "negation":
                return negated(next(parts))
            case "implies":
                return joined("or", itertools.chain([negated(next(parts))], parts))
            case "iff":
                return equivalent(*parts)
        return joined("and" if node.data == "all" else "or", parts)


def _facts(
    evidence: Source, signature: Signature, closed: Sequence[str], sensed: set[int]
) -> dict[int, bool]:
    stated: dict[int, bool | None] = {}
    for fact in evidence.of_kind("fact"):
        sign, atom = fact.children
        degree = {None: 1, "!": 0, "?": None}[sign] if sign in (None, "!", "?") else float(sign)
        if degree not in (0, 1, None):
            raise evidence.error(
                fact, "soft evidence is not supported; give it as a sensor's logit"
            )
        number = signature.number(atom.children[0], [unquoted(term) for term in terms(atom)])
        if stated.setdefault(number, None if degree is None else bool(degree)) != degree:
            raise evidence.error(fact, "it contradicts an earlier line")
    for name in closed:
        if name not in signature.predicates:
            raise InputError(f"the closed-world predicate {name} is not declared")
        for constants in signature.groundings(name):
            number = signature.number(name, constants)
            stated.setdefault(number, None if number in sensed else False)
    return {atom: value for atom, value in stated.items() if value is not None}


def _variables(
    signature: Signature, atoms: list[str], known: dict[int, bool], source: str
) -> Iterator[Variable]:
    """Adds to `known` the atoms that a true one excludes."""
    for name, predicate in signature.predicates.items():
        blocks: dict[str, list[int]] = {}
        for atom, constants in enumerate(signature.groundings(name), signature.first[name]):
            shown = (m or spelled(c) for m, c in zip(predicate.marks, constants, strict=True))
            label = f"{name}({','.join(shown)})" if any(predicate.marks) else atoms[atom]
            blocks.setdefault(label, []).append(atom)
        for label, block in blocks.items():
            true = sum(known.get(atom, False) for atom in block)
            rest = tuple(atom for atom in block if atom not in known)
            if true > 1 or not (true or rest or "!" not in predicate.marks):
                raise InputError(f"{source} makes {true} of the atoms {label} true")
            if true:
                known |= dict.fromkeys(rest, False)
            elif rest:
                yield Variable(label, rest, "!" not in predicate.marks)


def ground(
    rules: Source, evidence: Source, closed_world: Sequence[str], sensors: set[str]
) -> Program:
    """The atoms of a `closed_world` predicate are false unless they have evidence or a sensor."""
    signature, weights = Signature(rules, evidence), rules.weights
    templates = [_Template(rules, each, signature) for each in rules.of_kind("soft", "hard")]
    if (literals := sum(template.literals for template in templates)) > MAX_LITERALS:
        raise max(templates, key=lambda template: template.literals).error(
            f"the rules ground to about 10^{math.log10(literals):.0f} literals, "
            f"past the limit of {MAX_LITERALS}"
        )
    atoms = signature.atoms()
    sensed = {number for number, atom in enumerate(atoms) if atom in sensors}
    known = _facts(evidence, signature, closed_world, sensed)
    variables = list(_variables(signature, atoms, known, evidence.name))
    found, numbers = [], itertools.count()
    for template in templates:
        weight = next(numbers) if template.statement.data == "soft" else None
        for names, part in template.groundings(known):
            if not isinstance(part, bool):
                found.append(Rule(Formula("and", (part,)), weight, template.statement.meta.line))
            elif weight is None and not part:
                where = "".join(f", {name} = {constant}" for name, constant in names.items())
                raise template.error(f"the hard rule contradicts itself or the evidence{where}")
    return Program(atoms, known, variables, found, weights)
