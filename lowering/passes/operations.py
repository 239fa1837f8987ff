"""Cuts a program into the operations that a schedule places, and gives each one an id.

Afterwards an `if` without an `else` guards each statement separately, so that the statements can
go to different roles, and a barrier can stand between them.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from torch_tilescale.lowering.errors import Location, ProgramError, ScheduleError
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.bounds import Bounds
from torch_tilescale.lowering.ir.names import Names
from torch_tilescale.lowering.ir.nodes import (
    Await,
    Body,
    Buffer,
    Copy,
    Fill,
    For,
    Gemm,
    Group,
    If,
    Parallel,
    Program,
    Reduce,
    Region,
    Scan,
    Signalling,
    Stmt,
    Store,
    TryCancel,
    While,
)
from torch_tilescale.lowering.ir.scalar import Expr, Var, tirx
from torch_tilescale.lowering.ir.show import show_value
from torch_tilescale.lowering.passes.check import TILE_OPERATIONS
from torch_tilescale.lowering.passes.variation import THREAD, Variation
from torch_tilescale.lowering.schedule.model import WSScope
from torch_tilescale.lowering.schedule.outline import Space

_S = TypeVar("_S", bound=Stmt)


class GivenId(str):
    """An id that the compiler made up, because the program gave none."""


def split_operations(program: Program) -> Program:
    splitter = _Splitter(program)
    body = splitter.split(walk.transform(program.body, splitter.through_shared))
    result = replace(program, body=body, buffers=splitter.buffers)
    return replace(result, body=_seal_divergence(Variation(result), program.thread, body))


class _Splitter:
    def __init__(self, program: Program) -> None:
        self.buffers = dict(program.buffers)
        self._bounds, self._thread = Bounds(program), program.thread
        self._written_layouts = program.written_layouts
        places: dict[str, Location | None] = {WSScope.ROOT: program.where}
        for stmt in walk.walk(program.body):
            if stmt.id in places:
                raise ScheduleError(
                    f"The id {stmt.id!r} is used twice.", places[stmt.id], stmt.where
                )
            if stmt.id is not None:
                places[stmt.id] = stmt.where
        self._ids = Names(places)

    def _temporary(
        self, hint: str, extents: tuple[int, ...], dtype: str, space: Space, stmt: Stmt
    ) -> Buffer:
        name = f"{hint}.{space}{len(self.buffers)}"
        shape = tuple(map(scalar.const, extents))
        self.buffers[name] = Buffer(name, dtype, shape, space, where=stmt.where)
        return self.buffers[name]

    def through_shared(self, stmt: Stmt) -> Iterator[Stmt]:
        """Send what must cross between threads through a shared tile, as one operation."""
        steps: list[Stmt] = []

        def staged(region: Region, extents: tuple[int, ...], dtype: str) -> Region:
            space: Space = "local" if region.buffer.space == "local" else "shared"
            tile = self._temporary(region.buffer.name, extents, dtype, space, stmt).whole()
            steps.append(Copy(region, tile, engine="sync", where=stmt.where))
            return tile

        if isinstance(stmt, Gemm):
            a, b = stmt.a, stmt.b
            if a.buffer.space == "fragment" and stmt.transpose_a:
                a = staged(a, a.extents, a.buffer.dtype)
            if b.buffer.space == "fragment":
                b = staged(b, b.extents, b.buffer.dtype)
            steps.append(replace(stmt, a=a, b=b, id=None))
        elif isinstance(stmt, Scan):
            steps += self._scan_in_registers(stmt)
        elif isinstance(stmt, Reduce):
            steps += self._reduce_in_registers(stmt)
        elif isinstance(stmt, Copy) and (
            self._may_overlap(stmt.src, stmt.dst) or self._changes_layout(stmt)
        ):
            tile = staged(stmt.src, stmt.src.shape, stmt.src.buffer.dtype)
            steps.append(replace(stmt, src=tile, engine="sync", id=None))
        if len(steps) > 1:
            yield Group(tuple(steps), id=stmt.id, where=stmt.where)
        else:
            yield replace(steps[0], id=stmt.id) if steps else stmt

    def _held(self, region: Region, stmt: Stmt) -> Region:
        """Reductions and scans take fragments, so a tile in memory passes through one."""
        if (buffer := region.buffer).space == "fragment":
            return region
        return self._temporary(buffer.name, region.extents, buffer.dtype, "fragment", stmt).whole()

    def _reduce_in_registers(self, reduce: Reduce) -> Iterator[Stmt]:
        src, dst = self._held(reduce.src, reduce), self._held(reduce.dst, reduce)
        yield from _moved(reduce.src, src, reduce)
        yield from [] if reduce.clear else _moved(reduce.dst, dst, reduce)
        yield replace(reduce, src=src, dst=dst, id=None)
        yield from _moved(dst, reduce.dst, reduce)

    def _scan_in_registers(self, scan: Scan) -> Iterator[Stmt]:
        tile = self._held(scan.dst, scan)
        if scan.src.buffer is not tile.buffer or scan.dim is None:
            yield from self.through_shared(Copy(scan.src, tile, engine="sync", where=scan.where))
        if scan.dim is not None:
            yield replace(scan, src=tile, dst=tile, id=None)
        yield from _moved(tile, scan.dst, scan)

    def _changes_layout(self, copy: Copy) -> bool:
        ends = (self._written_layouts.get(region.buffer.name) for region in (copy.src, copy.dst))
        return len({end[0].squeezed().merged() for end in ends if end}) > 1

    def _may_overlap(self, a: Region, b: Region) -> bool:
        if a.buffer is not b.buffer or a.size == 1 or a.buffer.space == "fragment":
            return False
        return not any(
            self._bounds.proves(a_start + a_extent <= b_start)
            or self._bounds.proves(b_start + b_extent <= a_start)
            for a_start, a_extent, b_start, b_extent in zip(
                a.origin, a.extents, b.origin, b.extents, strict=True
            )
        )

    def _read_first(self, stmt: _S) -> tuple[Body, _S]:
        """Work out beforehand each operand that the statement itself could change."""
        written, stores = walk.writes([stmt]), []

        def held(expr: Expr) -> Expr:
            if not walk.loaded([expr]) & written:
                return expr
            value = self._temporary("held", (1,), scalar.dtype_of(expr), "local", stmt)
            stores.append(Store(value, (scalar.const(0),), expr, where=stmt.where))
            return value.load(0)

        changed = walk.map_operands(stmt, held)
        return tuple(stores), changed

    def _may_race_with_itself(self, stmt: Stmt) -> bool:
        """Whether one thread could write what another has yet to read, as in `X[0] += 1`."""
        if not isinstance(stmt, Store):
            return isinstance(stmt, (Fill, Copy))
        own = [x for x in walk.own_loads(stmt) if x.source.name == stmt.buffer.name]
        elementwise = any(self._thread.same_as(index) for index in stmt.indices) and all(
            show_value(tuple(load.indices)) == show_value(stmt.indices) for load in own
        )
        return stmt.buffer.space != "local" and not elementwise

    def split(self, body: Body) -> Body:
        return tuple(operation for stmt in body for operation in self._split(stmt))

    def _split(self, stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Group) and len(stmt.body) == 1:
            (only,) = stmt.body
            if only.id is None and (not isinstance(only, If) or only.otherwise):
                stmt = replace(only, id=stmt.id)
        if isinstance(stmt, If) and not (stmt.otherwise or stmt.id or _signals_by_hand(stmt)):
            yield from self._guard_each(stmt)
            return
        if isinstance(stmt, For):
            limits, stmt = self._read_first(stmt)
            yield from self.split(limits)
        stmt = replace(stmt, id=stmt.id or GivenId(self._ids.fresh(_describe(stmt))))
        if self._may_race_with_itself(stmt):
            operands, rest = self._read_first(stmt)
            if operands:
                stmt = Group((*operands, replace(rest, id=None)), id=stmt.id, where=stmt.where)
        yield stmt if isinstance(stmt, Parallel) else walk.map_bodies(stmt, self.split)

    def _guard_each(self, branch: If) -> Iterator[Stmt]:
        operations = self.split(branch.body)
        if walk.loaded([branch.condition]) & walk.writes(operations[:-1]):
            condition, branch = self._read_first(branch)
            yield from self.split(condition)
        for operation in operations:
            yield If(branch.condition, (operation,), where=branch.where)


def _moved(src: Region, dst: Region, stmt: Stmt) -> list[Stmt]:
    return [] if src is dst else [Copy(src, dst, engine="sync", where=stmt.where)]


def _signals_by_hand(stmt: Stmt) -> bool:
    """Such threads may be waiting for each other, so no barrier may come between their steps."""
    inner = list(walk.walk([stmt]))
    return any(isinstance(s, Signalling) for s in inner) and not any(map(_is_collective, inner))


def _describe(stmt: Stmt) -> str:
    if isinstance(stmt, Signalling):
        return type(stmt).__name__.lower()
    if isinstance(stmt, For):
        return f"loop_{stmt.var.name}"
    if isinstance(stmt, While):
        return "loop"
    region = walk.target(stmt)
    written = region.buffer.name if region else min(walk.writes([stmt]), default="nothing")
    simple = region is not None and not isinstance(stmt, Store)
    return f"{type(stmt).__name__.lower() if simple else 'compute'}_{written}"


def _seal_divergence(variation: Variation, thread: Var, body: Body) -> Body:
    """Wrap each statement through which threads may take different paths."""

    def sealed(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Parallel):
            return stmt
        if isinstance(stmt, TryCancel):
            raise ProgramError(
                "Every thread would cancel a cluster here, and only one answer would be kept.",
                stmt.where,
                details="Put it under `if T.get_thread_binding() == 0`.",
            )
        if THREAD not in variation.of(walk.expressions(stmt)):
            return walk.map_bodies(stmt, lambda inner: _seal_divergence(variation, thread, inner))
        if _is_collective(stmt):
            raise ProgramError(
                "The threads do this together, so its operands cannot differ between them.",
                stmt.where,
            )
        if not isinstance(stmt, (If, For, While)):
            return stmt
        _check_private_work(stmt, _picks_one_thread(variation, thread, stmt))
        name = walk.unguard(stmt)[1].id
        inner = walk.transform((stmt,), lambda s: [replace(s, id=None)])
        return Group(inner, divergent=True, id=name, where=stmt.where)

    return _side_by_side(tuple(map(sealed, body)))


def _side_by_side(body: Body) -> Body:
    """Neighbouring branches that signal by hand may be two ends of one exchange. They become one
    operation, since a barrier between them would keep the second from ever starting."""
    joined: list[Stmt] = []
    for stmt in body:
        match joined[-1:], stmt:
            case [Group(divergent=True) as first], Group(
                divergent=True, id=GivenId()
            ) as second if _signals_by_hand(first) and _signals_by_hand(second):
                joined[-1] = replace(first, body=first.body + second.body)
            case _:
                joined.append(stmt)
    return tuple(joined)


def _is_collective(stmt: Stmt) -> bool:
    regions = walk.regions(stmt)
    by_one_thread = any(region.buffer.space == "local" for region in regions) or (
        isinstance(stmt, Copy)
        and all(r.size == 1 and r.buffer.space != "fragment" for r in regions)
    )
    return isinstance(stmt, TILE_OPERATIONS) and not by_one_thread


def _picks_one_thread(variation: Variation, thread: Var, stmt: Stmt) -> bool:
    if not isinstance(stmt, If) or stmt.otherwise or not isinstance(stmt.condition, tirx.EQ):
        return False
    return thread.same_as(stmt.condition.a) and THREAD not in variation.of([stmt.condition.b])


def _check_private_work(branch: Stmt, one_thread: bool) -> None:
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
    ordered = one_thread or any(isinstance(stmt, Await) for stmt in walk.walk([branch]))
    for stmt in () if ordered else walk.walk(walk.children(branch)):
        read = [(load.source.name, tuple(load.indices)) for load in walk.own_loads(stmt)]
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
