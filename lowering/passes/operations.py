"""Cuts a program into the operations that a schedule places, and gives each one an id.

Afterwards an `if` without an `else` guards each statement separately, so that the statements can
go to different roles, and a barrier can stand between them.
"""

from collections.abc import Iterator
from dataclasses import replace

from torch_tilescale.lowering.errors import Location, ProgramError, ScheduleError
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.names import Names
from torch_tilescale.lowering.ir.nodes import (
    Body,
    Buffer,
    Copy,
    For,
    Gemm,
    Group,
    If,
    Parallel,
    Program,
    Region,
    Scan,
    Stmt,
    Store,
    While,
)
from torch_tilescale.lowering.ir.show import show_value
from torch_tilescale.lowering.passes.check import TILE_OPERATIONS
from torch_tilescale.lowering.passes.variation import THREAD, Variation
from torch_tilescale.lowering.schedule.model import WSScope
from torch_tilescale.lowering.schedule.outline import Space


class GivenId(str):
    """An id that the compiler made up, because the program gave none."""


def split_operations(program: Program) -> Program:
    splitter = _Splitter(program)
    body = splitter.split(walk.transform(program.body, splitter.through_shared))
    result = replace(program, body=body, buffers=splitter.buffers)
    return replace(result, body=_seal_divergence(Variation(result), body))


class _Splitter:
    def __init__(self, program: Program) -> None:
        self.buffers = dict(program.buffers)
        places: dict[str, Location | None] = {WSScope.ROOT: program.where}
        for stmt in walk.walk(program.body):
            if stmt.id in places:
                raise ScheduleError(
                    f"The id {stmt.id!r} is used twice.", places[stmt.id], stmt.where
                )
            if stmt.id is not None:
                places[stmt.id] = stmt.where
        self._ids = Names(places)

    def _temporary(self, hint: str, like: Region | None, space: Space, stmt: Stmt) -> Buffer:
        shape = tuple(map(scalar.const, like.extents if like else (1,)))
        name = f"{hint}.{space}{len(self.buffers)}"
        dtype = like.buffer.dtype if like else "bool"
        self.buffers[name] = Buffer(name, dtype, shape, space, where=stmt.where)
        return self.buffers[name]

    def through_shared(self, stmt: Stmt) -> Iterator[Stmt]:
        """Send what must cross between threads through a shared tile, as one operation."""
        steps: list[Stmt] = []

        def staged(region: Region, like: Region) -> Region:
            tile = self._temporary(region.buffer.name, like, "shared", stmt).whole()
            steps.append(Copy(region, tile, where=stmt.where))
            return tile

        if isinstance(stmt, Gemm):
            a_in_registers = stmt.a.buffer.space == "fragment"
            a = staged(stmt.a, stmt.a) if a_in_registers and stmt.transpose_a else stmt.a
            b = staged(stmt.b, stmt.b) if stmt.b.buffer.space == "fragment" else stmt.b
            steps.append(replace(stmt, a=a, b=b, id=None))
        elif isinstance(stmt, Scan):
            tile = staged(stmt.src, Region(stmt.dst.buffer, stmt.src.origin, stmt.src.extents))
            steps += [
                replace(stmt, src=tile, dst=tile, id=None),
                Copy(tile, stmt.dst, where=stmt.where),
            ]
        yield Group(tuple(steps), id=stmt.id, where=stmt.where) if len(steps) > 1 else stmt

    def split(self, body: Body) -> Body:
        return tuple(operation for stmt in body for operation in self._split(stmt))

    def _split(self, stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Group) and len(stmt.body) == 1:
            (only,) = stmt.body
            if only.id is None and (not isinstance(only, If) or only.otherwise):
                stmt = replace(only, id=stmt.id)
        if isinstance(stmt, If) and not stmt.otherwise and stmt.id is None:
            condition = stmt.condition
            if walk.loaded([condition]) & walk.writes(stmt.body) and len(stmt.body) > 1:
                held = self._temporary("condition", None, "local", stmt)
                yield from self._split(Store(held, (scalar.const(0),), condition, where=stmt.where))
                condition = held.load(0)
            for operation in self.split(stmt.body):
                yield If(condition, (operation,), where=stmt.where)
            return
        stmt = replace(stmt, id=stmt.id or GivenId(self._ids.fresh(_describe(stmt))))
        yield stmt if isinstance(stmt, Parallel) else walk.map_bodies(stmt, self.split)


def _describe(stmt: Stmt) -> str:
    if isinstance(stmt, For):
        return f"loop_{stmt.var.name}"
    if isinstance(stmt, While):
        return "loop"
    region = walk.target(stmt)
    written = region.buffer.name if region else min(walk.writes([stmt]), default="nothing")
    simple = region is not None and not isinstance(stmt, Store)
    return f"{type(stmt).__name__.lower() if simple else 'compute'}_{written}"


def _seal_divergence(variation: Variation, body: Body) -> Body:
    """Wrap each statement through which threads may take different paths."""

    def sealed(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Parallel):
            return stmt
        if THREAD not in variation.of(walk.expressions(stmt)):
            return walk.map_bodies(stmt, lambda inner: _seal_divergence(variation, inner))
        if _is_collective(stmt):
            raise ProgramError(
                "The threads do this together, so its operands cannot differ between them.",
                stmt.where,
            )
        if not isinstance(stmt, (If, For, While)):
            return stmt
        _check_private_work(stmt)
        name = walk.unguard(stmt)[1].id
        inner = walk.transform((stmt,), lambda s: [replace(s, id=None)])
        return Group(inner, divergent=True, id=name, where=stmt.where)

    return tuple(map(sealed, body))


def _is_collective(stmt: Stmt) -> bool:
    regions = [value for value in vars(stmt).values() if isinstance(value, Region)]
    by_one_thread = any(region.buffer.space == "local" for region in regions) or (
        isinstance(stmt, Copy)
        and all(r.size == 1 and r.buffer.space != "fragment" for r in regions)
    )
    return isinstance(stmt, TILE_OPERATIONS) and not by_one_thread


def _check_private_work(branch: Stmt) -> None:
    """No barrier can stand where only some threads pass, so they must not exchange data there."""
    stores: dict[str, set[str]] = {}
    for stmt in walk.walk(walk.children(branch)):
        if _is_collective(stmt):
            raise ProgramError(
                "All the threads do a tile operation together, but only some reach this one.",
                branch.where,
                stmt.where,
            )
        if (region := walk.target(stmt)) and region.buffer.space == "shared":
            stores.setdefault(region.buffer.name, set()).add(show_value(region.origin))
    for stmt in walk.walk(walk.children(branch)):
        read = [
            (load.source.name, tuple(load.indices))
            for expr in walk.expressions(stmt)
            for load in scalar.loads(expr)
        ]
        read += [(stmt.src.buffer.name, stmt.src.origin)] if isinstance(stmt, Copy) else []
        for name, indices in read:
            if stores.get(name, set()) - {show_value(indices)}:
                raise ProgramError(
                    f"Threads exchange {name} inside a block that only some of them run, where no "
                    "barrier can stand.",
                    branch.where,
                    stmt.where,
                    details="Write and read it under separate `if` statements, with no `else`.",
                )
