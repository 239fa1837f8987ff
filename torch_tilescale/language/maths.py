"""Scalar functions. On Python numbers the integer ones give Python numbers."""

import builtins
import math
from collections.abc import Callable
from typing import Any

from torch_tilescale.language import values
from torch_tilescale.language.builder import mistake
from torch_tilescale.language.values import Scalar, Value, common_dtype, compute, to_expr
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.scalar import Expr, tirx


def _float_function(name: str) -> Callable[[Scalar], Value]:
    def build(x: Expr) -> Expr:
        if scalar.dtype_of(x) != "float32":
            raise mistake(f"T.{name} takes floats of at most 32 bits; cast its argument first.")
        return scalar.call("float32", f"{name}f", x)

    return lambda x: compute(build, x, at_least="float32")


exp, exp2, log, log2, sqrt, rsqrt, tanh, erf = map(
    _float_function, ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "tanh", "erf")
)


def _is_static(*operands: Scalar) -> bool:
    return not any(isinstance(operand, Value) for operand in operands)


def max(a: Scalar, b: Scalar) -> Any:
    return builtins.max(a, b) if _is_static(a, b) else compute(tirx.Max, a, b)


def min(a: Scalar, b: Scalar) -> Any:
    return builtins.min(a, b) if _is_static(a, b) else compute(tirx.Min, a, b)


def ceildiv(a: Any, b: Any) -> Any:
    """`a / b` rounded up, for a positive `b`."""
    if not isinstance(b, Value) and b <= 0:
        raise mistake(f"T.ceildiv needs a positive divisor, and was given {b}.")
    return (a + (b - 1)) // b


def cast(value: Scalar, dtype: object) -> Value:
    return values.dtype(dtype)(value)


def infinity(dtype: object) -> Value:
    return cast(math.inf, dtype)


def if_then_else(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Any:
    if not isinstance(condition, Value):
        return if_true if condition else if_false
    result = common_dtype(if_true, if_false)
    choices = (to_expr(if_true, result), to_expr(if_false, result))
    return Value(tirx.if_then_else(to_expr(condition, "bool"), *choices))
