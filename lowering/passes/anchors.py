"""The layouts that the tensor cores force on a product's result and on its left operand."""

from collections.abc import Sequence

from torch_tilescale.lowering.errors import LayoutError
from torch_tilescale.lowering.ir import walk
from torch_tilescale.lowering.ir.nodes import Gemm, Program, Reduce, Scan
from torch_tilescale.lowering.layout.fragment import FragmentLayout, coalesced
from torch_tilescale.lowering.layout.products import (
    accumulator,
    warp_accumulator,
    warp_columns,
    with_whole_rows,
)
from torch_tilescale.lowering.machine import MMA_COLUMNS, MMA_ROWS, WARP, WARPGROUP, WGMMA_ROWS


def product_layouts(
    program: Program, gemm: Gemm, threads: int, known: FragmentLayout | None
) -> tuple[FragmentLayout, FragmentLayout]:
    """The layouts of C and of an A in registers, as matrices. If C has a `known` layout that this
    product can use, it keeps it, whatever the policy."""
    m, n, k = gemm.mnk
    held = known and known.squeezed()
    if gemm.engine == "fma" and (m % MMA_ROWS or n % MMA_COLUMNS):
        return held or coalesced((m, n), threads, 1), coalesced((m, k), threads, 1)
    if gemm.engine != "wgmma":
        usable = held and warp_columns(held)
        result = (
            held
            if held and usable
            else warp_accumulator(m, n, *_warp_split(program, gemm, threads))
        )
    elif held and any(held == accumulator(m, n, *s) for s in _warpgroup_splits(gemm, threads)):
        result = held
    elif split := warpgroup_split_for(gemm, threads):
        result = accumulator(m, n, *split)
    else:
        raise LayoutError(
            f"{threads // WARPGROUP} warpgroups cannot share this {m} x {n} product: each needs a "
            f"multiple of {WGMMA_ROWS} rows and of {_column_step(gemm)} columns.",
            gemm.where,
        )
    return result, with_whole_rows(result, k)


def warpgroup_split_for(gemm: Gemm, threads: int) -> tuple[int, int] | None:
    """How many warpgroups go down and across, if these threads can run it by wgmma."""
    splits = _warpgroup_splits(gemm, threads)
    return splits[-1 if gemm.split == "n" else 0] if splits else None


def _warpgroup_splits(gemm: Gemm, threads: int) -> list[tuple[int, int]]:
    m, n, _ = gemm.mnk
    groups = 0 if threads % WARPGROUP else threads // WARPGROUP
    return [
        (down, groups // down)
        for down in range(groups, 0, -1)
        if groups % down == 0
        and m % (WGMMA_ROWS * down) == 0
        and (down == groups or n % (groups // down * _column_step(gemm)) == 0)
    ]


def _column_step(gemm: Gemm) -> int:
    return MMA_COLUMNS if gemm.transpose_b else gemm.b.buffer.shared_layout.slab_columns


def _warp_split(program: Program, gemm: Gemm, threads: int) -> tuple[int, int, int]:
    """How many warps go down and across, and how many make a copy of that. The policy gives way
    where it would leave warps with nothing of their own."""
    m, n, _ = gemm.mnk
    warps, axis = threads // WARP, gemm.split or ("m" if _wants_rows(program) else None)
    splits = [
        (down, across, warps // (down * across))
        for down in range(1, warps + 1)
        for across in range(1, warps + 1)
        if warps % (down * across) == m % (MMA_ROWS * down) == n % (MMA_COLUMNS * across) == 0
    ]

    def cost(split: tuple[int, int, int]) -> tuple[int, ...]:
        down, across, copies = split
        # A warp loads its rows of A and its columns of B, so a square loads least.
        return copies, {"m": across, "n": down, None: 0}[axis], m // down + n // across

    return min(splits, key=cost)


def _wants_rows(program: Program) -> bool:
    """Reductions and further products need no exchange between warps that hold whole rows."""
    return any(
        isinstance(stmt, (Reduce, Scan))
        or (isinstance(stmt, Gemm) and stmt.a.buffer.space == "fragment")
        for stmt in walk.walk(program.body)
    )


def widened(layout: FragmentLayout, shape: Sequence[int]) -> FragmentLayout | None:
    """If the layout is a product's, divided by rows, that of one with `shape`'s columns."""
    by_rows = warp_columns(layout) == layout.shape[-1]
    if not by_rows or shape[:-1] != layout.shape[:1] or shape[-1] % MMA_COLUMNS:
        return None
    return with_whole_rows(layout, shape[-1])
