"""The layouts that the tensor cores force on a product's result and on its left operand."""

from collections.abc import Sequence

from torch_tilescale.lowering.errors import LayoutError
from torch_tilescale.lowering.ir.nodes import Gemm, Program
from torch_tilescale.lowering.layout.fragment import (
    FragmentLayout,
    accumulator,
    left_operand,
    warpgroup_split,
)
from torch_tilescale.lowering.machine import WARPGROUP, WGMMA_ROWS


def product_layouts(
    program: Program, gemm: Gemm, threads: int, known: FragmentLayout | None
) -> tuple[FragmentLayout, FragmentLayout]:
    """The layouts of C and of an A in registers, as matrices. If C has a `known` layout that this
    product can use, it keeps it, whatever the policy."""
    m, n, k = gemm.mnk
    groups, spare = divmod(threads, WARPGROUP)
    if spare:
        raise LayoutError(
            f"T.gemm needs a multiple of {WARPGROUP} threads, and has {threads}.", gemm.where
        )
    column_step = 8 if gemm.transpose_b else gemm.b.buffer.shared_layout.slab_columns
    splits = [
        (down, groups // down)
        for down in range(groups, 0, -1)
        if groups % down == 0
        and m % (WGMMA_ROWS * down) == 0
        and (down == groups or n % (groups // down * column_step) == 0)
    ]
    asked = {"m": [(groups, 1)], "n": [(1, groups)], None: splits}[gemm.split]
    kept = [split for split in splits if known and accumulator(m, n, *split) == known.squeezed()]
    split = next((split for split in kept + asked if split in splits), None)
    if split is None:
        raise LayoutError(
            f"{groups} warpgroups cannot share this {m} x {n} product: each needs a multiple "
            f"of {WGMMA_ROWS} rows and of {column_step} columns.",
            gemm.where,
        )
    return accumulator(m, n, *split), left_operand(m, k, *split)


def widened(layout: FragmentLayout, shape: Sequence[int]) -> FragmentLayout | None:
    """If the layout is a product's, divided by rows, that of one with `shape`'s columns."""
    groups = layout.threads // WARPGROUP
    if warpgroup_split(layout) != (groups, 1) or shape[:-1] != layout.shape[:1] or shape[-1] % 8:
        return None
    return accumulator(shape[0], shape[1], groups, 1)
