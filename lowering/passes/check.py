"""Finds the mistakes that a program holds whatever its schedule: shapes, types and regions."""

from torch_tilescale.lowering.dtypes import HALF_FLOATS
from torch_tilescale.lowering.errors import ProgramError
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.bounds import Bounds
from torch_tilescale.lowering.ir.nodes import (
    Body,
    Copy,
    Fill,
    Gemm,
    Parallel,
    Program,
    Region,
    Scan,
    Stmt,
    Store,
)
from torch_tilescale.lowering.ir.show import show_expr, show_value
from torch_tilescale.lowering.machine import WGMMA_DEPTH, WGMMA_ROWS

TILE_OPERATIONS = (Copy, Fill, Gemm, Scan, Parallel)


def check(program: Program) -> Program:
    for extent in program.grid:
        if scalar.to_size(extent, program.sizes) is None:
            raise ProgramError(
                f"The grid's extent `{show_expr(extent)}` must follow from the tensors' sizes.",
                program.where,
            )
    _check_body(program, Bounds(program), program.body, in_parallel=False)
    return program


def _check_body(program: Program, bounds: Bounds, body: Body, in_parallel: bool) -> None:
    for stmt in body:
        if in_parallel and isinstance(stmt, TILE_OPERATIONS):
            raise ProgramError("A T.Parallel loop can hold only scalar statements.", stmt.where)
        _check_regions(program, bounds, stmt, in_parallel)
        if isinstance(stmt, (Copy, Scan)):
            _check_copy(stmt)
        elif isinstance(stmt, Gemm):
            _check_gemm(stmt)
        elif isinstance(stmt, Store) and stmt.atomic:
            _check_atomic(stmt)
        _check_body(program, bounds, walk.children(stmt), in_parallel or isinstance(stmt, Parallel))


def _check_regions(program: Program, bounds: Bounds, stmt: Stmt, in_parallel: bool) -> None:
    tiles = [value for value in vars(stmt).values() if isinstance(value, Region)]
    elements = [
        Region(program.buffers[load.source.name], tuple(load.indices), (1,) * len(load.indices))
        for expr in walk.expressions(stmt)
        for load in scalar.loads(expr)
    ]
    if isinstance(stmt, Store):
        elements.append(Region(stmt.buffer, stmt.indices, (1,) * len(stmt.indices)))
    for region in tiles + elements:
        buffer = region.buffer
        if buffer.space == "global":
            continue
        for start, extent, size in zip(region.origin, region.extents, buffer.extents, strict=True):
            low, high = bounds.range(start)
            if high < 0 or low + extent > size or extent > size:
                raise ProgramError(
                    f"{show_value(region)} lies outside {buffer.name}, whose shape is "
                    f"{buffer.extents}.",
                    stmt.where,
                )
        by_element = region in elements
        if buffer.space == "fragment" and not (in_parallel if by_element else region.is_whole):
            raise ProgramError(
                f"{buffer.name} is spread over the threads, so it is used either whole or by "
                "element inside T.Parallel.",
                stmt.where,
            )


def _check_copy(stmt: Copy | Scan) -> None:
    src, dst = stmt.src, stmt.dst
    if src.shape != dst.shape:
        raise ProgramError(
            f"This takes a tile of shape {src.extents} from {src.buffer.name}, and needs one of "
            f"shape {dst.extents} for {dst.buffer.name}.",
            stmt.where,
        )
    spaces = {src.buffer.space, dst.buffer.space}
    if "local" in spaces and ("fragment" in spaces or isinstance(stmt, Scan)):
        raise ProgramError("A thread's local array cannot stand for a block's tile.", stmt.where)


def _check_atomic(stmt: Store) -> None:
    buffer = stmt.buffer
    if buffer.space not in ("global", "shared") or buffer.dtype not in ("float32", "int32"):
        raise ProgramError(
            f"T.atomic_add needs global or shared float32 or int32, and {buffer.name} is "
            f"{buffer.space} {buffer.dtype}.",
            stmt.where,
        )


def _check_gemm(gemm: Gemm) -> None:
    def refuse(problem: str, details: str = "") -> ProgramError:
        return ProgramError(problem, gemm.where, details=details)

    a, b, c = gemm.a, gemm.b, gemm.c
    for region in (a, b, c):
        if len(region.extents) < 2 or set(region.extents[:-2]) - {1}:
            raise refuse(f"T.gemm takes matrices, and {region.buffer.name} is {region.extents}.")
    for buffer in (a.buffer, b.buffer):
        if buffer.space not in ("shared", "fragment"):
            raise refuse(
                f"T.gemm reads shared tiles and fragments, and {buffer.name} is {buffer.space}.",
                "Copy it to a tile from T.alloc_shared first.",
            )
    if a.buffer.dtype != b.buffer.dtype or a.buffer.dtype not in HALF_FLOATS:
        raise refuse(
            f"T.gemm needs two float16 or two bfloat16 operands; {a.buffer.name} is "
            f"{a.buffer.dtype} and {b.buffer.name} is {b.buffer.dtype}."
        )
    if (c.buffer.space, c.buffer.dtype) != ("fragment", "float32"):
        raise refuse(
            f"T.gemm accumulates in a float32 fragment, and {c.buffer.name} is "
            f"{c.buffer.space} {c.buffer.dtype}."
        )
    m, n, k = gemm.mnk
    left = a.extents[-2:][:: -1 if gemm.transpose_a else 1]
    right = b.extents[-2:][:: -1 if gemm.transpose_b else 1]
    if (left, right) != ((m, k), (k, n)):
        raise refuse(f"After any transposes, {left} @ {right} does not give ({m}, {n}).")
    if m % WGMMA_ROWS or n % 8 or k % WGMMA_DEPTH:
        raise refuse(
            f"This product is {m} x {n} x {k}; the tensor cores need M, N and K to be multiples "
            f"of {WGMMA_ROWS}, 8 and {WGMMA_DEPTH}.",
            "Use larger tiles. They may hang over the edge of a tensor.",
        )
