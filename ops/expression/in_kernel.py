"""Computes an expression in a tile program. Importing this loads the compiler."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch_tilescale.language as T
from torch_tilescale.lowering.dtypes import is_float
from torch_tilescale.ops.expression.terms import CONSTANT, LEAVES, Term, in_order


def _keeping_nan(choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """As in torch. The language's own `min` and `max` prefer a number."""

    def apply(a: Any, b: Any) -> Any:
        if not is_float(a.dtype):
            return choose(a, b)
        return T.if_then_else((a != a) | (b != b), a + b, choose(a, b))

    return apply


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "abs": lambda x: T.if_then_else(x <= 0, 0 - x, x),
    "min": _keeping_nan(T.min),
    "max": _keeping_nan(T.max),
    "where": T.if_then_else,
    "cast": lambda x: x,
}


def evaluate(results: Sequence[Term], read: Callable[[Term], Any]) -> list[Any]:
    """`read` gives each leaf's value."""
    values: dict[Term, Any] = {}
    for term in in_order(results):
        if term.op in LEAVES:
            value = read(term)
        elif term.op == CONSTANT:
            value = term.literal
        else:
            value = _FUNCTIONS[term.op](*(values[arg] for arg in term.args))
        values[term] = T.cast(value, term.dtype)
    return [values[term] for term in results]
