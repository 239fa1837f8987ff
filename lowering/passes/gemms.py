"""Checks each gemm, and decides which instruction runs it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch_tilescale.lowering.dtypes import FP8, HALF_FLOATS
from torch_tilescale.lowering.errors import ProgramError
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.bounds import Bounds
from torch_tilescale.lowering.ir.nodes import Buffer, Copy, Gemm, Group, Program, Region, Stmt
from torch_tilescale.lowering.layout.shared import SWIZZLE_ROWS, SharedLayout
from torch_tilescale.lowering.machine import MMA_COLUMNS, MMA_ROWS, WARPGROUP, WGMMA_ROWS
from torch_tilescale.lowering.passes.anchors import warpgroup_split_for

_INT8 = ("int8", "uint8")
_FLOAT_SUMS = ("float32", *HALF_FLOATS)
# The types that multiply each other, and those that can hold their sums. The first does the adding.
_SUMS: dict[tuple[str, ...], tuple[str, ...]] = {
    ("float16",): _FLOAT_SUMS,
    ("bfloat16",): _FLOAT_SUMS,
    FP8: _FLOAT_SUMS,
    ("float32",): _FLOAT_SUMS,
    ("float64",): ("float64",),
    _INT8: ("int32",),
}


def check_gemm(gemm: Gemm) -> None:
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
    if not (sums := _sums_of(gemm)):
        raise refuse(
            "T.gemm needs two operands of float16, bfloat16, float32, float64, fp8 or 8-bit "
            f"integers; {a.buffer.name} is {a.buffer.dtype} and {b.buffer.name} is "
            f"{b.buffer.dtype}."
        )
    if c.buffer.space != "fragment" or c.buffer.dtype not in sums:
        raise refuse(
            f"T.gemm accumulates {a.buffer.dtype} in a fragment of {' or '.join(sums)}, and "
            f"{c.buffer.name} is {c.buffer.space} {c.buffer.dtype}."
        )
    m, n, k = gemm.mnk
    left = a.extents[-2:][:: -1 if gemm.transpose_a else 1]
    right = b.extents[-2:][:: -1 if gemm.transpose_b else 1]
    if (left, right) != ((m, k), (k, n)):
        raise refuse(f"After any transposes, {left} @ {right} does not give ({m}, {n}).")
    if gemm.engine != "fma" and (m % MMA_ROWS or n % MMA_COLUMNS or k % gemm.depth):
        raise refuse(
            f"This product is {m} x {n} x {k}; the tensor cores need M, N and K to be multiples "
            f"of {MMA_ROWS}, {MMA_COLUMNS} and {gemm.depth}.",
            "Use larger tiles. They may hang over the edge of a tensor.",
        )


def _sums_of(gemm: Gemm) -> tuple[str, ...]:
    dtypes = {gemm.a.buffer.dtype, gemm.b.buffer.dtype}
    return next((sums for kind, sums in _SUMS.items() if dtypes <= set(kind)), ())


def classify_gemms(program: Program) -> Program:
    bounds, buffers = Bounds(program), dict(program.buffers)

    def classify(stmt: Stmt) -> Iterator[Stmt]:
        if not isinstance(stmt, Gemm):
            yield stmt
            return
        if stmt.engine == "wgmma" and not (program.machine.has_wgmma and _suits(stmt, bounds)):
            stmt = replace(stmt, engine="mma")
        result, dtype = stmt.c.buffer, _sums_of(stmt)[0]
        if result.dtype == dtype:
            yield stmt
            return
        # A 16-bit result is rounded once for each gemm.
        name, shape = f"{result.name}.wide{len(buffers)}", tuple(map(scalar.const, stmt.c.extents))
        buffers[name] = Buffer(name, dtype, shape, "fragment", where=stmt.where)
        wide = buffers[name].whole()
        widen = [Copy(stmt.c, wide, where=stmt.where)] * (scalar.as_int(stmt.clear) != 1)
        steps = (*widen, replace(stmt, c=wide, id=None), Copy(wide, stmt.c, where=stmt.where))
        yield Group(steps, id=stmt.id, where=stmt.where)

    return replace(program, body=walk.transform(program.body, classify), buffers=buffers)


def _suits(gemm: Gemm, bounds: Bounds) -> bool:
    """Whether wgmma can run it, given warpgroups that can share it."""

    def has_descriptor(region: Region, rows_along_k: bool) -> bool:
        if region.buffer.space == "fragment":  # It may pass through a shared tile of its own.
            return bool(SharedLayout.for_tile(region.extents, region.buffer.element_bytes).swizzle)
        layout = region.buffer.shared_layout
        steps = SWIZZLE_ROWS, layout.slab_columns if rows_along_k else gemm.depth
        return bool(layout.swizzle) and all(map(bounds.divides, steps, region.origin[-2:]))

    dtype = gemm.a.buffer.dtype
    return (
        gemm.mnk[0] % WGMMA_ROWS == 0
        and dtype not in _INT8
        and (dtype in HALF_FLOATS or (gemm.transpose_b and not gemm.transpose_a))
        and has_descriptor(gemm.a, gemm.transpose_a)
        and has_descriptor(gemm.b, not gemm.transpose_b)
    )


def fit_gemms(program: Program, threads: Mapping[str, range]) -> Program:
    """Leaves to mma.sync the gemms that their operation's threads cannot share as wgmma.
    If there are none, the program itself comes back."""
    unfit = {
        gemm
        for operation in walk.walk(program.body)
        if (among := threads.get(str(operation.id)))
        for gemm in walk.walk([operation])
        if isinstance(gemm, Gemm) and gemm.engine == "wgmma"
        if among.start % WARPGROUP or not warpgroup_split_for(gemm, len(among))
    }

    def fitted(stmt: Stmt) -> list[Stmt]:
        return [replace(stmt, engine="mma") if isinstance(stmt, Gemm) and stmt in unfit else stmt]

    return replace(program, body=walk.transform(program.body, fitted)) if unfit else program
