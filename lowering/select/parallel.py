"""Parallel loops: each thread runs the iterations that its layout gives it."""

import math
from collections.abc import Iterator

from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.build import do, registers, repeat, when
from torch_tilescale.lowering.ir.nodes import Body, Buffer, Declare, Let, Parallel, Region, Stmt
from torch_tilescale.lowering.ir.scalar import Expr
from torch_tilescale.lowering.passes.classify import vector_width
from torch_tilescale.lowering.select.elementwise import Scalars, for_each_run, is_first_copy
from torch_tilescale.lowering.select.site import Site


def lower_parallel(site: Site, loop: Parallel) -> Body:
    layout = site.layouts[loop.key]
    buffers, first_copy = site.program.buffers, is_first_copy(site, layout)
    uses_fragments = any(buffers[name].space == "fragment" for name in walk.touches(loop.body))
    # Only a fragment has copies in several threads, which must all run the iteration.
    by_all = any(buffers[name].space == "fragment" for name in walk.writes(loop.body))
    rows = {
        load: width for load, width in _row_loads(site, loop) if math.gcd(width, layout.run) > 1
    }
    width = math.gcd(layout.run, *rows.values()) if rows else 1
    held = {load: _holder(site, buffers[load.source.name], n, width) for n, load in enumerate(rows)}

    def iteration(register: Expr, indices: list[Expr], offset: Expr) -> Body:
        def from_holder(load: Expr) -> Expr:
            found = (values for row, values in held.items() if scalar.same(row, load))
            return next((values.load(offset) for values in found), load)

        body = walk.transform(
            loop.body,
            lambda s: [walk.map_operands(s, lambda e: scalar.rewrite(e, scalar.Load, from_holder))],
        )
        in_thread_0 = map(scalar.lift, layout.element_of_first(register + offset))
        scalars = Scalars(
            site, dict(zip(loop.axes, in_thread_0, strict=True)), first_copy if by_all else True
        )
        bound = zip(loop.axes, [*indices[:-1], indices[-1] + offset], loop.extents, strict=True)
        return (*(Let(axis, index, (0, n - 1)) for axis, index, n in bound), *scalars.body(body))

    def run(register: Expr, indices: list[Expr]) -> Iterator[Stmt]:
        for load, values in held.items():
            tile, axes = buffers[load.source.name], dict(zip(loop.axes, indices, strict=True))
            offset = site.offset(tile, [scalar.substitute(index, axes) for index in load.indices])
            yield Declare(values)
            yield do(
                f"copy_vector<{width * tile.element_bytes}>",
                values.address(0),
                site.flat(tile).address(offset),
            )
        yield from repeat(
            width, lambda offset: iteration(register, indices, offset), "offset", site.bounds
        )

    body = for_each_run(site, layout, width, run, in_registers=uses_fragments)
    return body if by_all else when(first_copy, body)


def _holder(site: Site, tile: Buffer, number: int, width: int) -> Buffer:
    values = registers(f"{tile.name}.run{number}of{width}", width, tile.dtype)
    site.needs.buffers[values.name] = values
    return values


def _row_loads(site: Site, loop: Parallel) -> Iterator[tuple[Expr, int]]:
    """Loads that walk along a shared tile's rows with the last axis, and how wide they can be.

    One at a time, each 16-bit value would take a whole register while it waits to be used.
    """
    last, written = loop.axes[-1], walk.writes(loop.body)
    seen: list[Expr] = []
    exprs = [expr for stmt in walk.walk(loop.body) for expr in walk.expressions(stmt)]
    for load in (load for expr in exprs for load in scalar.loads(expr)):
        tile = site.program.buffers[load.source.name]
        if (
            tile.space != "shared"
            or tile.name in written
            or any(scalar.same(load, x) for x in seen)
        ):
            continue
        seen.append(load)
        origin = [*list(load.indices)[:-1], site.bounds.simplify(load.indices[-1] - last)]
        plain = all(
            scalar.variables(i) <= set(loop.axes[:-1]) and not scalar.loads(i) for i in origin
        )
        ranges = zip(map(site.bounds.range, load.indices), tile.extents, strict=True)
        if plain and all(low >= 0 and high < size for (low, high), size in ranges):
            row = Region(tile, tuple(origin), (*[1] * (len(origin) - 1), loop.extents[-1]))
            yield load, vector_width(site.program, site.bounds, row)
