"""Makes a profiling build: each role notes the clock whenever it starts to work or to wait."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.build import assign, registers, value_of, when
from torch_tilescale.lowering.ir.nodes import (
    Body,
    Buffer,
    Call,
    Comment,
    Declare,
    Group,
    Let,
    Program,
    Role,
    Stmt,
    Store,
)
from torch_tilescale.lowering.ir.scalar import tirx
from torch_tilescale.lowering.machine import WARP, WARPGROUP

MARKS = "profile.marks"
BLOCKS = 4
MARKS_PER_WARP = 1 << 14
# A mark is the clock, shifted left to make room for the number of a label.
LABEL_BITS = 12
WAIT = "wait for "


def instrument(program: Program) -> tuple[Program, list[str]]:
    """Adds a last parameter, a zeroed int64 tensor of (BLOCKS, warps, MARKS_PER_WARP).
    Also returns the labels; the first stands for time that has none."""
    warps = program.verified.schedule.num_warps
    shape = tuple(map(scalar.const, (BLOCKS, warps, MARKS_PER_WARP)))
    strides = tuple(map(scalar.const, (warps * MARKS_PER_WARP, MARKS_PER_WARP, 1)))
    marks = Buffer(MARKS, "int64", shape, "global", strides)
    flat, count = replace(marks, shape=shape[:1]), registers("profile.count")
    labels = {"": 0}

    def role(stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, Role):
            return [stmt]
        block, warp = value_of("block_index"), value_of("thread_index") // WARP
        speaks = [block < BLOCKS]
        if not program.verified.is_solo(stmt.name):
            speaks.append(scalar.equals(stmt.thread % WARPGROUP, 0))
        # Worked out once, so that a mark is little more than a clock read and a store.
        first = Let(
            scalar.var("first_mark"), (tirx.min(block, BLOCKS) * warps + warp) * MARKS_PER_WARP
        )
        room = tirx.Select(scalar.all_of(speaks), scalar.const(MARKS_PER_WARP), scalar.const(0))
        end = Let(scalar.var("marks_end"), first.var + room)
        place = count.load(0)

        def mark(note: Stmt) -> Body:
            if not isinstance(note, Comment):
                return (note,)
            label = scalar.const(labels.setdefault(note.text, len(labels)), "int64")
            stamp = Let(
                scalar.var("stamp", "int64"),
                value_of("clock", dtype="int64") * (1 << LABEL_BITS) + label,
            )
            store = when(
                place < end.var, [assign(flat, stamp.var, place), assign(count, place + 1)]
            )
            return stamp, *store

        indices = list(itertools.takewhile(_is_setup, stmt.body))
        body = walk.transform((*_noted(stmt.body[len(indices) :], ""), Comment("")), mark)
        setup = (*indices, first, end, Declare(count), assign(count, first.var))
        return [replace(stmt, body=setup + body)]

    instrumented = replace(
        program,
        params=(*program.params, marks),
        buffers={**program.buffers, marks.name: marks, count.name: count},
        body=walk.transform(program.body, role),
    )
    return instrumented, list(labels)


def _is_setup(stmt: Stmt) -> bool:
    return isinstance(stmt, (Let, Declare, Store))


def _noted(body: Body, doing: str) -> Body:
    """Put a comment wherever the activity changes."""

    def notes(stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Group) and stmt.id:
            yield from (Comment(stmt.id), *_noted(stmt.body, stmt.id), Comment(doing))
        elif isinstance(stmt, Call) and (awaited := _awaited(stmt)):
            yield from (Comment(WAIT + awaited), stmt, Comment(doing))
        else:
            yield walk.map_bodies(stmt, lambda inner: _noted(inner, doing))

    noted = [new for stmt in body for new in notes(stmt)]
    following = [*noted[1:], None]
    return tuple(
        stmt
        for stmt, after in zip(noted, following, strict=False)
        if not (isinstance(stmt, Comment) and isinstance(after, Comment))
    )


def _awaited(call: Call) -> str | None:
    if call.name == "ts::wait":
        return str(scalar.operands(call.args[0])[0].source.name)
    if call.name.startswith("ts::wgmma_wait"):
        return "gemm"
    return "other warps" if call.name.endswith(">::sync") else None
