"""Makes a profiling build: each role notes the clock whenever it starts to work or to wait."""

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
    Program,
    Role,
    Stmt,
)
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
        solo = program.verified.is_solo(stmt.name)
        speaks = [block < BLOCKS, count.load(0) < MARKS_PER_WARP]
        speaks += [] if solo else [scalar.equals(stmt.thread % WARPGROUP, 0)]

        def mark(note: Stmt) -> Body:
            if not isinstance(note, Comment):
                return (note,)
            label = scalar.const(labels.setdefault(note.text, len(labels)), "int64")
            stamp = value_of("clock", dtype="int64") * (1 << LABEL_BITS) + label
            place = (block * warps + warp) * MARKS_PER_WARP + count.load(0)
            store = when(scalar.all_of(speaks), [assign(flat, stamp, place)])
            return (*store, assign(count, count.load(0) + 1))

        body = walk.transform((*_noted(stmt.body, ""), Comment("")), mark)
        return [replace(stmt, body=(Declare(count), assign(count, 0), *body))]

    instrumented = replace(
        program,
        params=(*program.params, marks),
        buffers={**program.buffers, marks.name: marks, count.name: count},
        body=walk.transform(program.body, role),
    )
    return instrumented, list(labels)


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
