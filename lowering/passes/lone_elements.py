"""Lets statements outside T.Parallel use elements of a fragment, which other threads may hold."""

from collections.abc import Sequence
from dataclasses import replace

from torch_tilescale.lowering.errors import LayoutError
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.nodes import (
    Buffer,
    ClusterReduce,
    Copy,
    For,
    Gemm,
    Parallel,
    Program,
    Stmt,
    Store,
    While,
)
from torch_tilescale.lowering.ir.scalar import Expr
from torch_tilescale.lowering.passes.rewriting import (
    Additions,
    as_one,
    is_lone_value,
    moved,
    statements_outside_parallel,
)
from torch_tilescale.lowering.passes.variation import THREAD, Variation


def share_indexed_fragments(program: Program) -> Program:
    """Such a fragment becomes a shared tile. One that must stay in registers lends a copy."""
    while tables := [s for s in program.body if isinstance(s, Copy) and _is_looked_up(program, s)]:
        program = _read_from_source(program, tables[0])
    outside = statements_outside_parallel(program.body)
    used = {name: stmt for stmt in outside for name in _indexed(program, stmt)}
    if not used:
        return program
    new, in_registers = Additions(program), _in_registers(program)
    tiles = {
        name: new.tile(program.buffers[name], program.buffers[name].extents, "shared", stmt)
        for name, stmt in used.items()
    }
    for name in tiles.keys() - in_registers:
        del new.buffers[name]
    body = walk.rename(program.body, {n: t for n, t in tiles.items() if n not in in_registers})
    program = replace(program, body=body, buffers=new.buffers)
    variation = Variation(program)

    def lend(stmt: Stmt) -> Sequence[Stmt]:
        """Around the outermost loop or branch that can do with the copy."""
        inner = statements_outside_parallel((stmt,))
        names = sorted({name for s in inner for name in _indexed(program, s)})
        is_whole = isinstance(stmt, (For, While)) or THREAD in variation.of(walk.expressions(stmt))
        lent = [
            n
            for n in names
            if (is_whole and _only_indexed(stmt, n)) or n in _indexed(program, stmt)
        ]
        pairs = [(program.buffers[name], tiles[name]) for name in lent]
        before = [moved(fragment, tile, stmt) for fragment, tile in pairs]
        after = []
        for fragment, tile in pairs:
            if _only_indexed(stmt, fragment.name):
                (stmt,) = walk.rename((stmt,), {fragment.name: tile})
                after += [moved(tile, fragment, stmt)] * (tile.name in walk.writes([stmt]))
            else:
                stmt = _with_heading_from(tile, fragment, stmt)
        if len(lent) < len(names) or walk.children(stmt):
            stmt = stmt if isinstance(stmt, Parallel) else walk.map_bodies(stmt, lend_each)
        return as_one(stmt, [*before, stmt, *after]) if pairs else [stmt]

    def lend_each(body: Sequence[Stmt]) -> tuple[Stmt, ...]:
        return tuple(new for stmt in body for new in lend(stmt))

    return replace(program, body=lend_each(body))


def _is_looked_up(program: Program, copy: Copy) -> bool:
    """Whether it fills a table from a tensor that never changes, and the rest only index that."""
    table, at = copy.dst.buffer, program.body.index(copy)
    before, after = program.body[:at], program.body[at + 1 :]
    return (
        (copy.src.buffer.space, table.space) == ("global", "fragment")
        and copy.dst.is_whole
        and copy.id is None
        and not is_lone_value(table)
        and all(_only_indexed(stmt, table.name) for stmt in after)
        and table.name not in walk.touches(before) | walk.writes(after)
        and walk.own_reads(copy).isdisjoint(walk.writes(program.body))
    )


def _read_from_source(program: Program, copy: Copy) -> Program:
    """A producer can read a tensor too, so loads that depend on the table can run ahead."""
    src, table = copy.src, copy.dst.buffer

    def load(old: Expr) -> Expr:
        if old.source.name != table.name:
            return old
        position = [i for i, n in zip(old.indices, table.extents, strict=True) if n != 1]
        return scalar.cast(src.buffer.load(*src.element(position)), table.dtype)

    def changed(stmt: Stmt) -> list[Stmt]:
        return [walk.map_operands(stmt, lambda expr: scalar.rewrite(expr, scalar.Load, load))]

    rest = tuple(stmt for stmt in program.body if stmt is not copy)
    return replace(program, body=walk.transform(rest, changed))


def _indexed(program: Program, stmt: Stmt) -> list[str]:
    names = walk.loaded(walk.expressions(stmt))
    names |= {stmt.buffer.name} if isinstance(stmt, Store) else set()
    buffers = (program.buffers[name] for name in sorted(names))
    return [b.name for b in buffers if b.space == "fragment" and not is_lone_value(b)]


def _in_registers(program: Program) -> set[str]:
    pinned = (stmt for stmt in walk.walk(program.body) if isinstance(stmt, (Gemm, ClusterReduce)))
    return walk.writes(pinned) | set(program.written_layouts)


def _only_indexed(stmt: Stmt, name: str) -> bool:
    """Whether no tile operation in the statement needs the fragment itself."""
    return not any(
        any(region.buffer.name == name for region in walk.regions(inner))
        or (isinstance(inner, (Parallel, ClusterReduce)) and name in walk.touches((inner,)))
        for inner in walk.walk([stmt])
    )


def _with_heading_from(tile: Buffer, fragment: Buffer, stmt: Stmt) -> Stmt:
    if isinstance(stmt, While) and fragment.name in walk.writes([stmt]):
        raise LayoutError(
            f"This loop's condition reads {fragment.name}, which is spread over the threads and "
            "changes in the loop.",
            stmt.where,
            details="Keep that element in a T.alloc_var, and update it at the loop's end.",
        )

    def load(old: Expr) -> Expr:
        return tile.load(*old.indices) if old.source.name == fragment.name else old

    return walk.map_operands(stmt, lambda expr: scalar.rewrite(expr, scalar.Load, load))
