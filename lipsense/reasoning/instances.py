"""All groundings of one formula, as arrays, without those that the evidence settles."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from lark import Token

from lipsense.reasoning.arithmetic import RELATIONS, evaluate
from lipsense.reasoning.circuit import Array
from lipsense.reasoning.formula import Formula, Ground, RuleGroup, substituted
from lipsense.reasoning.signature import Signature
from lipsense.reasoning.syntax import Node, Term, is_variable, terms, unquoted
from lipsense.reasoning.template import Literal, Template

MAX_LITERALS = 1 << 24
_PYTHON_COST = 8  # a literal that is handled alone counts as this many in an array
_MAX_JOINS = 16
_FALSE, _TRUE, _UNDEFINED = -1, -2, -3  # a literal is one of these, or an open atom's number
Bindings = dict[str, Array]  # by variable: its value in each grounding


def row_ids(rows: Array) -> Array:
    """Numbers the distinct rows of an integer matrix from 0."""
    if len(rows) < 2 or not rows.shape[1]:
        return np.zeros(len(rows), int)
    order, ids = np.lexsort(rows.T), np.empty(len(rows), int)
    ordered = rows[order]
    ids[order] = np.append(0, (ordered[1:] != ordered[:-1]).any(1).cumsum())
    return ids


class Instances:
    """Grounds formulas against the `known` atoms, up to MAX_LITERALS for all of them together."""

    def __init__(self, signature: Signature, known: dict[int, bool]) -> None:
        self.signature, self._spent = signature, 0
        self._value = np.arange(signature.size + 1, dtype=np.int32)
        self._value[list(known)] = np.where(list(known.values()), _TRUE, _FALSE)
        self._value[-1] = _FALSE  # the atoms that have no number
        spans = signature.numbers.items()
        self._open = {name for name, n in spans if (self._value[n.start : n.stop] >= 0).any()}

    def groups(self, template: Template, weight: int | None) -> Iterator[RuleGroup]:
        """A group for each way in which the evidence simplifies the formula. `weight` is the
        number of its first weight, and None for a hard formula."""
        if weight is not None and not template.predicates & self._open:
            return
        self._spend(template, template.size * _PYTHON_COST)
        formula, literals = template.expanded()
        joins = self._joins(formula, literals, hard=weight is None)
        count, bindings = self._bindings(template, joins)
        if not count:
            return
        values = np.empty((count, len(literals)), np.int32)
        for column, literal in enumerate(literals):
            values[:, column] = self._literal(template, literal, bindings | literal.bound)
        ids = row_ids(np.minimum(values, 0).astype(np.int8))
        self._spend(template, int(ids.max()) * len(literals) * _PYTHON_COST)
        for rows in np.split(ids.argsort(kind="stable"), np.bincount(ids).cumsum()[:-1]):
            first = values[rows[0]].tolist()
            settled = {c: v == _TRUE for c, v in enumerate(first) if v in (_TRUE, _FALSE)}
            rest, cause = substituted(formula, settled) if settled else formula, ""
            if not isinstance(rest, bool):
                rest = Formula("and", (rest,))
                columns = sorted(rest.atoms)
                if all(first[column] != _UNDEFINED for column in columns):
                    numbers = self._weights(template, weight, bindings, rows)
                    shape = rest.renamed({column: n for n, column in enumerate(columns)})
                    line = template.statement.meta.line
                    yield RuleGroup(shape, values[rows][:, columns], numbers, line)
                    continue
                cause = "a term is outside its domain, or has no value"
            elif weight is None and not rest:
                cause = "the hard rule contradicts itself or the evidence"
            if cause:
                where = template.constants({n: bindings[n][rows[0]] for n in template.free})
                cause += "".join(f", {name} = {constant}" for name, constant in where.items())
                hint = "; widen the domain, or rule that case out with a comparison"
                raise template.error(cause + hint * bool(rest))

    def _spend(self, template: Template, literals: int) -> None:
        self._spent += literals
        if self._spent > MAX_LITERALS:
            raise template.error(
                f"the rules ground to about 10^{math.log10(self._spent):.0f} literals, "
                f"past the limit of {MAX_LITERALS}"
            )

    def _weights(
        self, template: Template, first: int | None, bindings: Bindings, rows: Array
    ) -> Array | None:
        """Each grounding's weight, numbered in the order of `template.choices`."""
        if first is None:
            return None
        numbers = np.zeros(len(rows), int)
        for name, kinds in template.marked.items():
            domain = template.domain(kinds)
            numbers = numbers * len(domain) + domain.searchsorted(bindings[name][rows])
        return first + numbers

    def _joins(self, formula: Ground, literals: list[Literal], hard: bool) -> list[Bindings]:
        """For each closed-world atom without which a grounding has no effect: the values of its
        variables at which it is not false."""
        signature, found = self.signature, []
        closed = [
            (column, node)
            for column, (node, types, bound) in enumerate(literals)
            if node.data == "atom" and node.children[0] in signature.closed and not bound
            if all(
                len(types[str(t)]) == 1 if is_variable(t) else isinstance(t, str)
                for t in terms(node)
            )
        ]
        for column, node in closed[:_MAX_JOINS]:
            rest, name = substituted(formula, {column: False}), node.children[0]
            if not (rest is True or (rest is False and not hard)):
                continue
            numbers, table = signature.numbers[name], Bindings()
            kept = self._value[numbers.start : numbers.stop] != _FALSE
            kinds = signature.predicates[name].types
            for kind, term, places in zip(kinds, terms(node), signature.places(name), strict=True):
                if is_variable(term):
                    kept &= table.setdefault(str(term), places) == places
                else:
                    kept &= places == signature.domains[kind][unquoted(term)]
            found.append({variable: places[kept] for variable, places in table.items()})
        return [table for table in found if table]

    def _bindings(self, template: Template, joins: list[Bindings]) -> tuple[int, Bindings]:
        """How many groundings agree with every table of `joins`, and their variables' values."""
        count, bindings = 1, Bindings()
        while joins and count:
            joins.sort(key=lambda t: (len(t.keys() & bindings.keys()), -len(t[min(t)])))
            table = joins.pop()
            shared = [np.append(bindings[name], table[name]) for name in table if name in bindings]
            ids = row_ids(
                np.array(shared, int).reshape(len(shared), count + len(table[min(table)])).T
            )
            order = ids[count:].argsort(kind="stable")
            start, stop = (
                ids[count:][order].searchsorted(ids[:count], s) for s in ("left", "right")
            )
            self._spend(template, count := int((stop - start).sum()))
            ours = np.arange(len(start)).repeat(stop - start)
            theirs = order[np.arange(count) + (stop - (stop - start).cumsum())[ours]]
            bindings = {name: values[ours] for name, values in bindings.items()}
            bindings |= {name: values[theirs] for name, values in table.items()}
        rest = {name: kinds for name, kinds in template.free.items() if name not in bindings}
        self._spend(template, (total := count * template.count(rest)) * max(1, template.size))
        for name, kinds in rest.items() if total else ():
            domain = template.domain(kinds)
            bindings = {other: values.repeat(len(domain)) for other, values in bindings.items()}
            bindings[name], count = np.tile(domain, count), count * len(domain)
        return total, bindings

    def _literal(self, template: Template, literal: Literal, values: dict[str, Any]) -> Any:
        signature, (node, types, _) = self.signature, literal

        def number(token: Token) -> Any:
            if is_variable(token):
                return signature.integers[min(types[token])][values[token]]
            return float(unquoted(token))

        def place(term: Term, kind: str) -> Any:
            if isinstance(term, Node) or (is_variable(term) and min(types[term]) != kind):
                return signature.place(kind, evaluate(term, number))
            return values[term] if is_variable(term) else signature.domains[kind][unquoted(term)]

        if node.data == "atom":
            name = node.children[0]
            places = list(map(place, terms(node), signature.predicates[name].types))
            outside = sum(each < 0 for each in places)
            numbers = signature.number(name, [each * (outside == 0) for each in places])
            return np.where(outside, _UNDEFINED, self._value[numbers])
        if id(node) in template.numeric:
            left, right = (evaluate(term, number) for term in terms(node))
        else:
            kind = min(min(types[str(term)]) for term in terms(node) if is_variable(term))
            left, right = (place(term, kind) for term in terms(node))
        truth = np.where(RELATIONS[node.children[1]](left, right), _TRUE, _FALSE)
        return np.where(np.isnan(left + right), _UNDEFINED, truth)
