"""Integer arithmetic and comparisons in formulas, for many groundings at once."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from lark import Token

from lipsense.reasoning.syntax import Node, Term

MAX_INTEGER = 10**15  # float64 is exact up to here, and NaN can stand for "no value"
RELATIONS: dict[str, np.ufunc] = {
    "=": np.equal,
    "!=": np.not_equal,
    "=/=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}
_PRODUCTS: dict[str, np.ufunc] = {"*": np.multiply, "/": np.floor_divide, "%": np.mod}


def is_integer(constant: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,15}", constant))


def _exact(values: Any) -> Any:
    return np.where(np.abs(values) <= MAX_INTEGER, values, np.nan)


def evaluate(term: Term, number: Callable[[Token], Any]) -> Any:
    """The term's values, or NaN where it has none. `number` gives an operand's, as floats."""
    if not isinstance(term, Node):
        return number(term)
    total, product, sign = 0.0, evaluate(term.children[0], number), 1
    for symbol, operand in zip(term.children[1::2], term.children[2::2], strict=True):
        value = evaluate(operand, number)
        if symbol in _PRODUCTS:
            with np.errstate(divide="ignore", invalid="ignore"):
                product = _exact(_PRODUCTS[symbol](product, value))
        else:
            total, product, sign = _exact(total + sign * product), value, 1 if symbol == "+" else -1
    return _exact(total + sign * product)
