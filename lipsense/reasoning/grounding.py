"""Turns first-order formulas and evidence into ground rules over the atoms that remain open."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from lark import Token

from lipsense.errors import InputError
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
from lipsense.reasoning.syntax import Node, Source, is_variable, spelled, subtrees, terms, unquoted

MAX_LITERALS = 2_000_000
Names = dict[str, str]  # by variable: its type, or its constant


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
        self._bound: dict[int, Names] = {}
        self.free = dict.fromkeys(outermost, "") | self._types(self.body)
        if untyped := [name for name, kind in self.free.items() if not kind]:
            raise self.error(f"the variable {untyped[0]} is in no atom")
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
            yield names, self._ground(self.body, names, known)

    def _types(self, node: Node) -> Names:
        """The free variables. One that is only compared has the type ""."""
        if node.data == "equality":
            return {str(term): "" for term in node.children[::2] if is_variable(term)}
        if node.data == "atom":
            typed = self.signature.typed(self.source, node)
            pairs = [(str(term), kind) for kind, term in typed if is_variable(term)]
        else:
            pairs = [pair for child in subtrees(node) for pair in self._types(child).items()]
        types: Names = {}
        for name, kind in pairs:
            if name in self.signature.domains.get(kind, ()):
                raise self.error(
                    f'{name} could be a variable or a constant; write "{name}" for the constant'
                )
            types[name] = types.get(name) or kind
            if kind not in ("", types[name]):
                raise self.error(f"the variable {name} is both a {types[name]} and a {kind}")
        if node.data == "quantified":
            bound = {name: types.pop(name, "") for name in dict.fromkeys(_binder(node)[1])}
            if unused := [name for name, kind in bound.items() if not kind]:
                raise self.error(f"{unused[0]} is not a variable of an atom in its quantifier")
            self._bound[id(node)] = bound
        return types

    def _size(self, node: Node, types: Names) -> int:
        if node.data == "equality":
            kinds = {types[term] for term in node.children[::2] if is_variable(term)}
            if len(kinds) != 1:
                raise self.error("an equality needs a variable, and sides of one type")
            for term in (term for term in node.children[::2] if not is_variable(term)):
                if any(unquoted(term) not in self.signature.domains[kind] for kind in kinds):
                    raise self.error(f"{unquoted(term)} is not in the domain {min(kinds)}")
        if node.data in ("atom", "equality"):
            return 1
        bound = self._bound.get(id(node), {})
        return self._count(bound) * sum(self._size(part, types | bound) for part in subtrees(node))

    def _count(self, types: Names) -> int:
        return math.prod(len(self.signature.domains[kind]) for kind in types.values())

    def _choices(self, types: Names) -> Iterator[Names]:
        for constants in itertools.product(*(self.signature.domains[k] for k in types.values())):
            yield dict(zip(types, constants, strict=True))

    def _ground(self, node: Node, names: Names, known: dict[int, bool]) -> Ground:
        def constant(term: Token) -> str:
            return names[term] if is_variable(term) else unquoted(term)

        first = node.children[0]
        if node.data == "atom":
            atom = self.signature.number(first, [constant(term) for term in terms(node)])
            return known.get(atom, atom)
        if node.data == "equality":
            return (constant(first) == constant(node.children[2])) == (node.children[1] == "=")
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
