"""Stores of a 16-bit tile that is laid out as an accumulator, by stmatrix.

Each warp holds whole strips of 16 rows, so it sends them to global memory through a staging
buffer of its own, and never waits for another warp.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.build import do, elected, repeat, value_of, when
from torch_tilescale.lowering.ir.nodes import Body, Buffer, Copy, Let, Stmt
from torch_tilescale.lowering.ir.scalar import Expr
from torch_tilescale.lowering.layout.shared import SharedLayout
from torch_tilescale.lowering.machine import WARP
from torch_tilescale.lowering.passes.resources import matrix_store_width
from torch_tilescale.lowering.schedule.shared_memory import STAGING_SLOT_BYTES, staging_name
from torch_tilescale.lowering.select.elementwise import Scalars
from torch_tilescale.lowering.select.site import Site
from torch_tilescale.lowering.select.tma import box_of, coordinates

CUDA_TYPES = {"bfloat16": "nv_bfloat16", "float16": "half"}

# One stmatrix writes a square of this side, from 8 registers of each thread.
_SIDE = 16
_SQUARE_REGISTERS = 8


def _corner(site: Site, copy: Copy, square: Expr) -> list[Expr]:
    """The row and column at which one of this warp's squares starts."""
    layout = site.layouts[copy.src.buffer.name].squeezed()
    corner = layout.element(site.role.warp * WARP, square * _SQUARE_REGISTERS)
    return [site.bounds.simplify(index) for index in corner]


def _store_square(
    site: Site, copy: Copy, square: Expr, address: Callable[[Expr, Expr], Expr]
) -> Stmt:
    """`address` locates a row and column counted from the square's corner."""
    source, dtype = site.flat(copy.src.buffer), copy.dst.buffer.dtype

    def pair(index: int) -> Expr:
        values = [source.load(square * _SQUARE_REGISTERS + 2 * index + half) for half in (0, 1)]
        if source.dtype == dtype:
            return value_of("join", *values, dtype="uint32")
        floats = (scalar.cast(value, "float32") for value in values)
        return value_of(f"pack<{CUDA_TYPES[dtype]}>", *floats, dtype="uint32")

    lane = site.role.thread % WARP
    return do("stmatrix", address(lane % _SIDE, lane // _SIDE * 8), *map(pair, range(4)))


def lower_to_shared(site: Site, copy: Copy) -> Body:
    tile = replace(copy.dst, origin=tuple(map(Scalars(site).value, copy.dst.origin)))

    def store(square: Expr) -> list[Stmt]:
        top, left = _corner(site, copy, square)

        def address(row: Expr, column: Expr) -> Expr:
            return site.flat(tile.buffer).address(
                site.offset(tile.buffer, tile.element([top + row, left + column]))
            )

        return [_store_square(site, copy, square, address)]

    return repeat(
        site.flat(copy.src.buffer).extents[0] // _SQUARE_REGISTERS, store, "square", site.bounds
    )


def lower_to_global(site: Site, copy: Copy) -> Body:
    width = matrix_store_width(copy, site.layouts)
    columns = next(n for n in (64, 32, 16) if width % n == 0)
    layout = SharedLayout.for_tile((_SIDE, columns), element_bytes=2)
    squares = columns // _SIDE
    pieces = site.flat(copy.src.buffer).extents[0] // _SQUARE_REGISTERS // squares
    depth = site.program.verified.schedule.store_depth
    staging = Buffer(staging_name(site.role.name), "uint16", (scalar.const(1),), "shared")
    site.needs.buffers[staging.name] = staging
    warp = site.role.team * site.warps.team_warps + site.role.warp

    def piece(number: Expr) -> Body:
        start = Let(
            scalar.var("slot_start"), (warp * depth + number % depth) * (STAGING_SLOT_BYTES // 2)
        )
        site.bounds.learn(start)

        def address(row: Expr, column: Expr) -> Expr:
            simplify = site.bounds.simplify
            return staging.address(
                start.var
                + simplify(row * columns)
                + (simplify(column) ^ simplify(layout.swizzle_mask(row)))
            )

        def stage(square: Expr) -> list[Stmt]:
            return [
                _store_square(
                    site,
                    copy,
                    number * squares + square,
                    lambda r, c: address(r, c + square * _SIDE),
                )
            ]

        corner = _corner(site, copy, number * squares)
        if copy.engine == "tma":
            tensor_map = site.tensor_map(
                copy.dst.buffer, box_of(copy.dst, _SIDE, columns), layout.swizzle
            )
            send = do(
                "tma_store",
                staging.address(start.var),
                tensor_map,
                *coordinates(site, copy.dst, *corner),
            )
            leave = (
                do("fence_proxy_async"),
                do("sync_warp"),
                *when(elected(), [send, do("tma_store_commit")]),
            )
        else:
            leave = (do("sync_warp"), *_by_lanes(site, copy, corner, columns, address))
        reuse = (
            when(number >= depth, [do(f"tma_store_wait_read<{depth - 1}>")])
            if copy.engine == "tma"
            else ()
        )
        return (
            start,
            *reuse,
            do("sync_warp"),
            *repeat(squares, stage, "square", site.bounds),
            *leave,
        )

    return (do("tma_store_wait_read<0>"), *repeat(pieces, piece, "piece", site.bounds))


def _by_lanes(
    site: Site,
    copy: Copy,
    corner: Sequence[Expr],
    columns: int,
    address: Callable[[Expr, Expr], Expr],
) -> Body:
    """Where TMA cannot reach, neighbouring lanes store neighbouring elements of a row."""
    tensor = copy.dst.buffer
    lane = site.role.thread % WARP

    def store(step: Expr) -> Body:
        position = step * WARP + lane
        row, column = (
            site.bounds.simplify(position // columns),
            site.bounds.simplify(position % columns),
        )
        at = [
            Scalars(site).value(i) for i in copy.dst.element([corner[0] + row, corner[1] + column])
        ]
        move = do(
            "copy_vector<2>",
            site.flat(tensor).address(site.offset(tensor, at)),
            address(row, column),
        )
        return when(site.inside(tensor, at), [move])

    return repeat(_SIDE * columns // WARP, store, "step", site.bounds)
