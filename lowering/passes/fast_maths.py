"""Trades the last bits of `T.exp2` and `T.tanh` for a single instruction each."""

from dataclasses import replace

from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.build import value_of
from torch_tilescale.lowering.ir.nodes import Program, Stmt
from torch_tilescale.lowering.ir.scalar import Expr, tvm

_FAST = {"exp2f": "fast_exp2", "tanhf": "fast_tanh"}


def use_fast_maths(program: Program) -> Program:
    def fast(call: Expr) -> Expr:
        name = call.args[0]
        if isinstance(name, tvm.ir.expr.StringImm) and name.value in _FAST:
            return value_of(_FAST[name.value], call.args[1], dtype="float32")
        return call

    def change(stmt: Stmt) -> list[Stmt]:
        return [walk.map_operands(stmt, lambda expr: scalar.rewrite(expr, tvm.ir.Call, fast))]

    return replace(program, body=walk.transform(program.body, change))
