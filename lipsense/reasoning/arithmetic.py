"""Integer arithmetic and comparisons in formulas. Grounding evaluates them."""

import operator
import re
from collections.abc import Callable

from lark import Token

from lipsense.reasoning.syntax import Node, Term

MAX_INTEGER = 10**18
RELATIONS: dict[str, Callable[[object, object], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "=/=": operator.ne,
    "<": operator.lt,  # type: ignore[dict-item]
    "<=": operator.le,  # type: ignore[dict-item]
    ">": operator.gt,  # type: ignore[dict-item]
    ">=": operator.ge,  # type: ignore[dict-item]
}
_PRODUCTS = {"*": operator.mul, "/": operator.floordiv, "%": operator.mod}


def is_integer(constant: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}", constant))


def evaluate(term: Term, number: Callable[[Token], int]) -> int:
    """`number` gives an operand's value. Raises ArithmeticError where the term has none."""
    if not isinstance(term, Node):
        return number(term)
    total, product = 0, evaluate(term.children[0], number)
    sign = 1
    for symbol, operand in zip(term.children[1::2], term.children[2::2], strict=True):
        value = evaluate(operand, number)
        if symbol in _PRODUCTS:
            product = _PRODUCTS[symbol](product, value)
        else:
            total, product, sign = total + sign * product, value, 1 if symbol == "+" else -1
        if abs(product) > MAX_INTEGER:
            raise OverflowError
    return total + sign * product
