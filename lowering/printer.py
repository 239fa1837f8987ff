"""Prints a fully lowered program as CUDA, by way of TVM's statements and printer."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torch_tilescale.lowering.errors import Location
from torch_tilescale.lowering.ir import nodes, scalar, walk
from torch_tilescale.lowering.ir.bounds import INT32_MAX, Bounds
from torch_tilescale.lowering.ir.names import Names
from torch_tilescale.lowering.ir.nodes import Body, Buffer, Program, Stmt
from torch_tilescale.lowering.ir.scalar import Expr, Var, tirx, tvm
from torch_tilescale.lowering.locks import ProcessLock
from torch_tilescale.lowering.machine import H100, WARP
from torch_tilescale.lowering.source_lines import MARK, SourceLines, take_marks

_COMMENT = "ts_comment"
_PRINT_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
_environment = ProcessLock()


def print_cuda(program: Program, params: Sequence[Buffer | Var]) -> tuple[str, SourceLines]:
    printer = _Printer(program)
    function = printer.function(params)
    target = tvm.target.Target({"kind": "cuda", "arch": H100.arch})
    function = function.with_attr(
        {
            "global_symbol": program.name,
            "target": target,
            "calling_conv": tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH,
        }
    )
    with _printing_only():
        module = tvm.get_global_func("target.build.cuda")(
            tvm.IRModule({program.name: function}), target
        )
    text: str = module.inspect_source()
    text = text[text.rindex('extern "C" __global__') :]  # TVM's preamble would cost NVRTC a second.
    # ptxas ignores setmaxnreg unless the bounds give a number of blocks too.
    threads = program.verified.schedule.num_warps * WARP
    bounds = f"__launch_bounds__({threads}, {program.blocks_per_sm or 1})"
    text = text.replace("void ", f"void {bounds} ", 1)
    text = re.sub(rf"{_COMMENT}\((\d+)\);", lambda m: f"// {printer.comments[int(m[1])]}", text)
    text = re.sub(r"\b(\w+)_ptr\b", lambda m: m[1] if m[1] in printer.arrays else m[0], text)
    text = (
        "\n\n".join(['#include "tilescale.cuh"', *program.sources, *program.helpers, text.strip()])
        + "\n"
    )
    return take_marks(text, printer.places)


@contextlib.contextmanager
def _printing_only() -> Iterator[None]:
    """Where it finds a GPU, TVM would compile the text as well."""
    with _environment.held():
        before = os.environ.get(_PRINT_ONLY)
        os.environ[_PRINT_ONLY] = "1"
        try:
            yield
        finally:
            if before is None:
                del os.environ[_PRINT_ONLY]
            else:
                os.environ[_PRINT_ONLY] = before


def _pointer(name: str, dtype: str) -> Var:
    return tirx.Var(name, scalar.pointer_to(dtype))


def _constant(number: Expr) -> Expr:
    """Rewrite the constants that TVM would print wrongly."""
    dtype = scalar.dtype_of(number)
    if dtype == "float32":
        rounded = np.float32(number.value)
        if 0 < abs(rounded) < np.finfo(np.float32).smallest_normal:  # NVRTC refuses the literal.
            return scalar.call(dtype, "ts::from_bits<float>", int(rounded.view(np.int32)))
        return scalar.const(float(rounded), dtype)
    if dtype == "float64" and float(f"{number.value:.15f}") != number.value:  # It gives 15 places.
        bits = scalar.const(int(np.float64(number.value).view(np.int64)), "int64")
        return scalar.call(dtype, "ts::from_bits<double>", bits)
    if (dtype, number.value) in (("int32", -(2**31)), ("int64", -(2**63))):
        # C++ negates a literal, which here would need a wider type.
        return tirx.Sub(scalar.const(number.value + 1, dtype), scalar.const(1, dtype))
    return number


class _Printer:
    """TVM wants each variable bound once, so every binding gets a new one."""

    def __init__(self, program: Program) -> None:
        self._program, self._bounds = program, Bounds(program)
        self._names = Names([program.name, _COMMENT, MARK, "condval"])
        self._variables: dict[Var, Var] = {}
        self._buffers: dict[str, Var] = {}
        self.comments: list[str] = []
        self.arrays: set[str] = set()
        self.places: list[Location] = []
        self._within, self._marked = program.where, False

    def function(self, params: Sequence[Buffer | Var]) -> Any:
        signature, declarations = [], []
        for param in params:
            if isinstance(param, Buffer):
                pointer = _pointer(self._names.fresh(param.name), param.dtype)
                signature.append(pointer)
                declarations.append(tirx.DeclBuffer(self._array(param, pointer.name), data=pointer))
            else:
                signature.append(self._bind(param))
        body = _without_unused_lets(self._program.body, set())
        for block in self._program.shared:
            if buffer := self._program.buffers.get(block.name):
                address = scalar.call("handle", "ts::shared_memory", block.offset)
                array = self._array(buffer, self._names.fresh(buffer.name))
                declarations.append(tirx.DeclBuffer(array, data=address))
        return tirx.PrimFunc(signature, self._sequence([*declarations, *self._body(body)]))

    def _array(
        self, buffer: Buffer, name: str, count: int = INT32_MAX, scope: str = "global"
    ) -> Var:
        array = tirx.decl_buffer(
            (count,), buffer.dtype, name, scope=scope, layout=None, data_alignment=16
        )
        self._buffers[buffer.name] = array
        return array

    def _bind(self, variable: Var) -> Var:
        self._variables[variable] = tirx.Var(self._names.fresh(variable.name), variable.ty)
        return self._variables[variable]

    def _expr(self, expr: Expr) -> Expr:
        def load(old: Expr) -> Expr:
            return tirx.BufferLoad(self._buffers[old.source.name], list(old.indices))

        expr = scalar.rewrite(expr, (tirx.FloorDiv, tirx.FloorMod), self._division)
        expr = scalar.rewrite(expr, (tirx.IntImm, tirx.FloatImm), _constant)
        return scalar.substitute(scalar.rewrite(expr, scalar.Load, load), self._variables)

    def _division(self, node: Expr) -> Expr:
        """C rounds towards zero, which is the same only for operands that are not negative."""
        dtype, is_quotient = scalar.dtype_of(node), isinstance(node, tirx.FloorDiv)
        divisor = scalar.as_int(node.b) or 0
        if divisor > 0 and divisor.bit_count() == 1:
            if is_quotient:
                return tirx.RShift(node.a, scalar.const(divisor.bit_length() - 1, dtype))
            return tirx.BitwiseAnd(node.a, scalar.const(divisor - 1, dtype))
        if dtype.startswith("uint"):
            return (tirx.Div if is_quotient else tirx.Mod)(node.a, node.b)
        name = "quotient" if is_quotient else "remainder"
        if (
            dtype == "int32"
            and min(self._bounds.range(node.a)[0], self._bounds.range(node.b)[0]) >= 0
        ):
            return scalar.call(dtype, f"ts::{name}", node.a, node.b)
        return scalar.call(dtype, f"ts::floor_{name}", node.a, node.b)

    def _sequence(self, statements: Sequence[Any]) -> Any:
        if not statements:
            return tirx.Evaluate(scalar.const(0))
        return statements[0] if len(statements) == 1 else tirx.SeqStmt(list(statements))

    def _body(self, body: Body) -> list[Any]:
        return [new for stmt in body for new in self._located(stmt)]

    def _located(self, stmt: Stmt) -> list[Any]:
        """A statement with no line of its own has that of the one around it."""
        outer, marks = self._within, []
        self._within = where = stmt.where or outer
        prints = not isinstance(stmt, (nodes.Group, nodes.Role, nodes.Comment))
        if where and prints and not (self._marked and self.places[-1] == where):
            marks = [tirx.Evaluate(scalar.call("void", MARK, len(self.places)))]
            self.places.append(where)
            self._marked = True
        count = len(self.places)
        # Control can reach a loop's body, or leave a block, from a line other than the last.
        if isinstance(stmt, (nodes.For, nodes.While)):
            self._marked &= all(s.where in (None, where) for s in walk.walk([stmt]))
        printed = self._statement(stmt)
        self._marked &= not prints or len(self.places) == count
        self._within = outer
        return marks + printed

    def _comment(self, text: str) -> Any:
        # A line break or a final backslash in a user's name would carry on into the code.
        self.comments.append(re.sub(r"[^ -~]|\\", "?", text))
        return tirx.Evaluate(scalar.call("void", _COMMENT, len(self.comments) - 1))

    def _statement(self, stmt: Stmt) -> list[Any]:
        expr, sequence = self._expr, self._sequence
        match stmt:
            case nodes.Let():
                value = expr(stmt.value)
                return [tirx.Bind(self._bind(stmt.var), value)]
            case nodes.Store():
                array, (offset,) = self._buffers[stmt.buffer.name], stmt.indices
                return [tirx.BufferStore(array, expr(stmt.value), [expr(offset)])]
            case nodes.Call():
                return [tirx.Evaluate(scalar.call("void", stmt.name, *map(expr, stmt.args)))]
            case nodes.Declare():
                self.arrays.add(name := self._names.fresh(stmt.buffer.name))
                array = self._array(stmt.buffer, name, stmt.buffer.extents[0], "local")
                return [tirx.AllocBuffer(array)]
            case nodes.If():
                condition, body = expr(stmt.condition), sequence(self._body(stmt.body))
                self._marked &= all(s.where in (None, self._within) for s in walk.walk([stmt]))
                rest = self._body(stmt.otherwise)
                return [tirx.IfThenElse(condition, body, sequence(rest) if rest else None)]
            case nodes.For():
                return self._loop(stmt)
            case nodes.While():
                return [tirx.While(expr(stmt.condition), sequence(self._body(stmt.body)))]
            case nodes.Comment():
                return [self._comment(stmt.text)]
            case nodes.Group() | nodes.Role():
                title = [self._comment(stmt.id)] if stmt.id else []
                return title + self._body(stmt.body)
        raise AssertionError(f"{type(stmt).__name__} was not lowered")

    def _loop(self, loop: nodes.For) -> list[Any]:
        setup = []

        def once(limit: Expr, suffix: str) -> Expr:
            if not scalar.loads(limit):
                return self._expr(limit)
            # C would read the limit again at every iteration.
            variable = scalar.var(self._names.fresh(f"{loop.var.name}_{suffix}"))
            setup.append(tirx.Bind(variable, self._expr(limit)))
            return variable

        start, stop = once(loop.start, "begin"), once(loop.stop, "end")
        step = None if scalar.as_int(loop.step) == 1 else self._expr(loop.step)
        kind = tirx.ForKind.UNROLLED if loop.kind == "unroll" else tirx.ForKind.SERIAL
        index = self._bind(loop.var)
        body = self._sequence(self._body(loop.body))
        notes = {"disable_unroll": True} if loop.kind == "rolled" else {}
        return [*setup, tirx.For(index, start, stop - start, kind, body, None, notes, step=step)]


def _without_unused_lets(body: Body, used: set[Var]) -> Body:
    """`used` gathers the variables that later statements need."""
    kept: list[Stmt] = []
    for stmt in reversed(body):
        if isinstance(stmt, nodes.Let):
            if stmt.var not in used:
                continue
            used.discard(stmt.var)
        arms: list[set[Var]] = []

        def prune(arm: Body, arms: list[set[Var]] = arms) -> Body:
            arms.append(set())
            return _without_unused_lets(arm, arms[-1])

        kept.append(walk.map_bodies(stmt, prune))
        used.update(*arms, *map(scalar.variables, walk.expressions(stmt)))
    return tuple(reversed(kept))
