"""IR as text, for people and for cache keys: it holds everything that affects the kernel."""

from collections.abc import Iterator
from typing import Any

from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.nodes import (
    Access,
    Body,
    Buffer,
    For,
    If,
    Let,
    Parallel,
    Program,
    Region,
    Stmt,
    Store,
    While,
)
from torch_tilescale.lowering.ir.scalar import Expr, tirx, tvm
from torch_tilescale.lowering.machine import H100

_SYMBOLS = {
    tirx.Add: "+",
    tirx.Sub: "-",
    tirx.Mul: "*",
    tirx.Div: "/",
    tirx.FloorDiv: "//",
    tirx.FloorMod: "%",
    tirx.LShift: "<<",
    tirx.RShift: ">>",
    tirx.BitwiseAnd: "&",
    tirx.BitwiseOr: "|",
    tirx.BitwiseXor: "^",
    tirx.EQ: "==",
    tirx.NE: "!=",
    tirx.LT: "<",
    tirx.LE: "<=",
    tirx.GT: ">",
    tirx.GE: ">=",
    tirx.And: "and",
    tirx.Or: "or",
}


def show_expr(expr: Expr, nested: bool = False) -> str:
    if isinstance(expr, tirx.Var):
        return str(expr.name)
    if isinstance(expr, tvm.ir.expr.StringImm):
        return repr(str(expr.value))
    if isinstance(expr, (tirx.IntImm, tirx.FloatImm)):
        dtype = scalar.dtype_of(expr)
        if dtype == "bool":
            return str(bool(expr.value))
        return repr(expr.value) if dtype in ("int32", "float32") else f"{dtype}({expr.value!r})"
    if type(expr) in _SYMBOLS:
        text = f"{show_expr(expr.a, True)} {_SYMBOLS[type(expr)]} {show_expr(expr.b, True)}"
        return f"({text})" if nested else text
    operands = ", ".join(map(show_expr, scalar.operands(expr)))
    if isinstance(expr, scalar.Load):
        return f"{expr.source.name}[{operands}]"
    if isinstance(expr, tvm.ir.Call):
        named = isinstance(expr.args[0], tvm.ir.expr.StringImm)
        return f"{expr.args[0].value if named else expr.op.name.split('.')[-1]}({operands})"
    name = scalar.dtype_of(expr) if isinstance(expr, tirx.Cast) else type(expr).__name__.lower()
    return f"{name}({operands})"


def show_value(value: Any) -> str:
    if isinstance(value, Region):
        if value.is_whole:
            return value.buffer.name
        starts = map(show_expr, value.origin)
        parts = (s if n == 1 else f"{s}:+{n}" for s, n in zip(starts, value.extents, strict=True))
        return f"{value.buffer.name}[{', '.join(parts)}]"
    if isinstance(value, Buffer):
        return value.name
    if isinstance(value, str) and not value.isprintable():
        return repr(value)
    if isinstance(value, Access):
        return f"{value.by} {'write' if value.writes else 'read'} {value.buffer}"
    if isinstance(value, tuple):
        return f"({', '.join(map(show_value, value))})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {show_value(item)}' for key, item in value.items())}}}"
    return show_expr(value) if scalar.is_expr(value) else str(value)


def _heading(stmt: Stmt) -> str:
    if isinstance(stmt, Let):
        return f"{stmt.var.name} = {show_expr(stmt.value)}"
    if isinstance(stmt, Store):
        element = show_expr(stmt.buffer.load(*stmt.indices))
        return f"{element} {'atomic+=' if stmt.atomic else '='} {show_expr(stmt.value)}"
    if isinstance(stmt, For):
        limits = [stmt.start, stmt.stop] + ([] if scalar.as_int(stmt.step) == 1 else [stmt.step])
        stages = "" if stmt.stages is None else f" stages={stmt.stages}"
        return f"for {stmt.var.name} in {stmt.kind}{show_value(tuple(limits))}{stages}"
    if isinstance(stmt, Parallel):
        run = f" run={stmt.run}" if stmt.run else ""
        return f"for {show_value(stmt.axes)} in parallel{show_value(stmt.extents)}{run}"
    if isinstance(stmt, (If, While)):
        return f"{type(stmt).__name__.lower()} {show_expr(stmt.condition)}"
    fields = (
        f"{name}={text}"
        for name, value in vars(stmt).items()
        if name not in ("where", "id", "body")
        and (text := show_value(value)) not in ("None", "False", "()", "{}")
    )
    return f"{type(stmt).__name__.lower()}({', '.join(fields)})"


def _lines(body: Body) -> Iterator[str]:
    for stmt in body:
        nests = hasattr(stmt, "body")
        yield _heading(stmt) + (":" if nests else "") + (f"  # {stmt.id}" if stmt.id else "")
        yield from (f"    {line}" for line in _lines(getattr(stmt, "body", ())))
        if isinstance(stmt, If) and stmt.otherwise:
            yield "else:"
            yield from (f"    {line}" for line in _lines(stmt.otherwise))


def show_body(body: Body) -> str:
    return "".join(f"{line}\n" for line in _lines(body))


def show(program: Program) -> str:
    params = (
        param.name if isinstance(param, Buffer) else f"{param.name}: {scalar.dtype_of(param)}"
        for param in program.params
    )
    lines = [
        f"kernel {program.name}({', '.join(params)})",
        f"grid {show_value(program.block_axes)} in {show_value(program.grid)}, "
        f"{program.thread.name} in {program.threads}",
    ]
    lines += [f"clusters of {program.cluster_dims}"] * bool(program.cluster_dims)
    lines += [f"{program.blocks_per_sm} blocks a multiprocessor"] * bool(program.blocks_per_sm)
    lines += [f"for {program.arch}"] * (program.arch != H100.arch)
    lines += [f"dependent launch {program.dependent_launch}"] * (program.dependent_launch != "off")
    lines += [f"source {source!r}" for source in program.sources]
    lines += [f"barriers {name}: {counts}" for name, counts in program.barriers.items()]
    lines += [f"layout {name}: {layout}" for name, (layout, _) in program.written_layouts.items()]
    for buffer in program.buffers.values():
        strides = f" strides {show_value(buffer.strides)}" if buffer.strides else ""
        shape = show_value(buffer.shape)
        lines.append(f"{buffer.space} {buffer.name}: {buffer.dtype}{shape}{strides}")
    return "\n".join([*lines, show_body(program.body)])
