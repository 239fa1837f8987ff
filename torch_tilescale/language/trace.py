"""Turns a Python function into a tile program."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch_tilescale.language.buffers import TensorType, Tile
from torch_tilescale.language.builder import Builder, mistake, tracing
from torch_tilescale.language.flow import Flow
from torch_tilescale.language.rewrite import rewritten
from torch_tilescale.language.values import DType, Value
from torch_tilescale.lowering.dtypes import BYTES, FP8
from torch_tilescale.lowering.errors import Location, ProgramError
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.names import Names
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.lowering.ir.scalar import Var


def prim_func(function: Callable[..., None]) -> Program:
    """Trace a kernel. Each parameter is annotated with `T.Tensor(...)`, a scalar's type, or a
    tuple of those."""
    _require_definition(function, "prim_func")
    code = function.__code__
    where = Location(code.co_filename, code.co_firstlineno, code.co_name)
    types = _parameter_types(function, sys._getframe(1).f_locals)
    if len(types) != code.co_argcount:
        raise ProgramError("A kernel takes a fixed list of positional parameters.", where)
    tensors = [kind for kind in _flat(types.values()) if isinstance(kind, TensorType)]
    with tracing() as builder:
        sizes = _run_time_sizes(builder, tensors, where)
        arguments = [_argument(builder, name, kind, where) for name, kind in types.items()]
        params = tuple(a.buffer if isinstance(a, Tile) else a.expr for a in _flat(arguments))
        rewritten(function)(*arguments)
    launch = builder.launch
    if launch is None:
        raise ProgramError(f"{code.co_name} has no `with T.Kernel(...)`.", where)
    return Program(
        name=f"{Names().fresh(code.co_name)}_kernel",
        params=params,
        sizes=sizes,
        grid=launch.grid,
        block_axes=launch.axes,
        threads=launch.threads,
        thread=builder.thread,
        buffers=builder.buffers,
        body=launch.body,
        where=launch.where,
        cluster_dims=launch.cluster_dims,
        blocks_per_sm=builder.blocks_per_sm,
        barriers=builder.barriers,
        written_layouts=builder.layouts,
        schedule=builder.schedule,
        schedule_where=builder.schedule_where,
    )


def _require_definition(function: object, marker: str) -> None:
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise mistake(f"T.{marker} was given {function!r}; it needs a function made by `def`.")


def _parameter_types(function: Callable[..., None], around: Mapping[str, Any]) -> dict[str, object]:
    """Postponed annotations are strings that name the variables `around` the definition."""
    annotations = inspect.get_annotations(function)

    def evaluated(kind: object) -> object:
        if isinstance(kind, str) and kind not in BYTES:
            kind = eval(kind, function.__globals__, dict(around))
        return DType(kind) if isinstance(kind, str) and kind in BYTES else kind

    return {
        name: evaluated(annotations.get(name)) for name in inspect.signature(function).parameters
    }


def _run_time_sizes(
    builder: Builder, tensors: list[TensorType], where: Location
) -> tuple[Var, ...]:
    entries = [n.expr for t in tensors for n in t.shape + t.strides if isinstance(n, Value)]
    sizes = tuple(dict.fromkeys(expr for expr in entries if isinstance(expr, scalar.tirx.Var)))
    for size in sizes:
        if builder.names.fresh(size.name) != size.name:
            raise ProgramError(
                f"Two different run-time sizes are named {size.name}.",
                where,
                details="Call T.dynamic once, and use its result in each annotation.",
            )
    for expr in entries:
        if scalar.to_size(expr, sizes) is None:
            raise ProgramError(
                f"The size `{Value(expr)!r}` cannot be worked out from the tensors.",
                where,
                details="Each T.dynamic must be, on its own, a size or stride of some tensor.",
            )
    return sizes


def _flat(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        yield from _flat(item) if isinstance(item, (tuple, list)) else (item,)


def _argument(builder: Builder, name: str, kind: Any, where: Location) -> Any:
    if isinstance(kind, (tuple, list)):
        fields = getattr(kind, "_fields", None)
        names = fields or [f"{name}{index}" for index in range(len(kind))]
        group = tuple(_argument(builder, n, k, where) for n, k in zip(names, kind, strict=True))
        return type(kind)(*group) if fields else group
    if isinstance(kind, DType):
        if kind in FP8:
            raise ProgramError(f"The number {name} is {kind}; pass it as T.float32.", where)
        return Value(builder.variable(name, str(kind)))
    if not isinstance(kind, TensorType):
        raise ProgramError(
            f"The parameter {name} needs an annotation: T.Tensor(shape, dtype) or a type such as "
            "T.float32.",
            where,
        )
    tile = Tile(kind.shape, kind.dtype, "global", kind.strides)
    tile.hint = name
    return tile


def macro(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is inlined at each call. Buffers pass by reference, scalars by value."""
    _require_definition(function, "macro")

    @functools.wraps(function)
    def inline(*args: Any, **kwargs: Any) -> Any:
        by_value = Flow().snapshot
        positional = [by_value("argument", value) for value in args]
        named = {name: by_value(name, value) for name, value in kwargs.items()}
        return rewritten(function)(*positional, **named)

    return inline
