"""Turns first-order formulas and evidence into ground rules over the atoms that remain open."""

from collections.abc import Iterator, Sequence

from lipsense.errors import InputError
from lipsense.reasoning.formula import GroundRules, Program, RuleGroup, Variable
from lipsense.reasoning.instances import Instances
from lipsense.reasoning.signature import Signature
from lipsense.reasoning.syntax import Source, spelled, split_atom
from lipsense.reasoning.template import Template

MAX_WEIGHTS = 100_000  # from '+' variables


def _facts(evidence: Source, signature: Signature, sensed: set[int]) -> dict[int, bool]:
    stated: dict[int, bool | None] = {}
    for fact, number in zip(evidence.of_kind("fact"), signature.stated, strict=True):
        sign = fact.children[0]
        degree = {None: 1, "!": 0, "?": None}[sign] if sign in (None, "!", "?") else float(sign)
        if degree not in (0, 1, None):
            raise evidence.error(
                fact, "soft evidence is not supported; give it as a sensor's logit"
            )
        if stated.setdefault(number, None if degree is None else bool(degree)) != degree:
            raise evidence.error(fact, "it contradicts an earlier line")
    for name in signature.closed:
        for number in signature.numbers[name]:
            stated.setdefault(number, None if number in sensed else False)
    return {atom: value for atom, value in stated.items() if value is not None}


def _variables(
    signature: Signature, atoms: list[str], known: dict[int, bool], source: str
) -> Iterator[Variable]:
    """Adds to `known` the atoms that a true one excludes."""
    for name, predicate in signature.predicates.items():
        numbers = signature.numbers[name]
        if not any(predicate.marks):
            yield from (Variable(atoms[n], (n,), True) for n in numbers if n not in known)
            continue
        blocks: dict[str, list[int]] = {}
        for atom, constants in zip(numbers, signature.groundings(name), strict=True):
            shown = (m or spelled(c) for m, c in zip(predicate.marks, constants, strict=True))
            blocks.setdefault(f"{name}({','.join(shown)})", []).append(atom)
        for label, block in blocks.items():
            true = sum(known.get(atom, False) for atom in block)
            rest = tuple(atom for atom in block if atom not in known)
            if true > 1 or not (true or rest or "!" not in predicate.marks):
                raise InputError(f"{source} makes {true} of the atoms {label} true")
            if true:
                known |= dict.fromkeys(rest, False)
            elif rest:
                yield Variable(label, rest, "!" not in predicate.marks)


def weight_copies(templates: Sequence[Template]) -> list[list[dict[str, str]]]:
    """For each soft formula and each of its weights: the constants of its '+' variables."""
    soft = [template for template in templates if template.statement.data == "soft"]
    if sum(template.count(template.marked) - 1 for template in soft) > MAX_WEIGHTS:
        widest = max(soft, key=lambda template: template.count(template.marked))
        raise widest.error(f"the '+' variables stand for over {MAX_WEIGHTS} weights")
    return [list(map(each.constants, each.choices(each.marked))) for each in soft]


def templates_of(rules: Source, signature: Signature) -> list[Template]:
    return [Template(rules, each, signature) for each in rules.of_kind("soft", "hard")]


def ground(
    rules: Source, evidence: Source, closed_world: Sequence[str], sensors: set[str]
) -> Program:
    """The atoms of a `closed_world` predicate are false unless they have evidence or a sensor."""
    closed = {*closed_world, *rules.closed}
    named = [split_atom(atom) for atom in sensors if atom.partition("(")[0] in closed]
    signature, given = Signature(rules, evidence, closed, named), rules.weights
    templates = templates_of(rules, signature)
    copies, atoms = weight_copies(templates), signature.atoms()
    known = _facts(evidence, signature, {n for n, atom in enumerate(atoms) if atom in sensors})
    variables = list(_variables(signature, atoms, known, evidence.name))
    instances, groups = Instances(signature, known), list[RuleGroup]()
    weights, fixed, soft = list[float](), list[int](), zip(given, copies, strict=True)
    for template in templates:
        if template.statement.data == "hard":
            groups += instances.groups(template, None)
            continue
        groups += instances.groups(template, len(weights))
        weight, each = next(soft)
        fixed += [len(weights)] * rules.is_fixed(template.statement)
        weights += [weight] * len(each)
    return Program(atoms, known, variables, GroundRules(groups), weights, groups, fixed, copies)
