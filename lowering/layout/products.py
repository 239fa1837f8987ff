"""The layouts of the tensor cores' results, which are made of warps' pieces of 16 x 8."""

from dataclasses import replace

from torch_tilescale.lowering.layout.fragment import Digit, FragmentLayout
from torch_tilescale.lowering.machine import (
    MMA_COLUMNS,
    MMA_ROWS,
    WARP,
    WARPGROUP,
    WARPGROUP_WARPS,
    WGMMA_ROWS,
)

PIECE_REGISTERS = 4
_PIECE_ROWS = (Digit(2, 2, in_thread=False), Digit(8, 4, in_thread=True))
_PIECE_COLUMNS = (Digit(4, 1, in_thread=True), Digit(2, 1, in_thread=False))


def _strips(count: int, columns: int) -> Digit:
    return Digit(count, columns // MMA_COLUMNS * PIECE_REGISTERS, in_thread=False)


def _along_strip(columns: int) -> tuple[Digit, ...]:
    return Digit(columns // MMA_COLUMNS, PIECE_REGISTERS, in_thread=False), *_PIECE_COLUMNS


def accumulator(rows: int, columns: int, down: int, across: int) -> FragmentLayout:
    """wgmma's result, with `down` x `across` warpgroups each holding a rectangle."""
    row_digits = (
        Digit(down, WARPGROUP, in_thread=True),
        _strips(rows // down // WGMMA_ROWS, columns // across),
        Digit(WARPGROUP_WARPS, WARP, in_thread=True),
        *_PIECE_ROWS,
    )
    sideways = Digit(across, WARPGROUP * down, in_thread=True)
    digits = row_digits, (sideways, *_along_strip(columns // across))
    return FragmentLayout((rows, columns), WARPGROUP * down * across, digits)


def warp_accumulator(
    rows: int, columns: int, down: int, across: int, copies: int = 1
) -> FragmentLayout:
    """mma.sync's result, with `down` x `across` warps each holding a rectangle."""
    strips = _strips(rows // down // MMA_ROWS, columns // across)
    row_digits = Digit(down, WARP, in_thread=True), strips, *_PIECE_ROWS
    sideways = Digit(across, WARP * down, in_thread=True)
    digits = row_digits, (sideways, *_along_strip(columns // across))
    return FragmentLayout((rows, columns), WARP * down * across * copies, digits)


def with_whole_rows(result: FragmentLayout, columns: int) -> FragmentLayout:
    """Each warp holds the same rows as it does of a result, over all of these columns. That is
    how a 16-bit A lies in registers."""
    outer = result.digits[0][: -len(_PIECE_ROWS)]
    rows = (digit if digit.in_thread else _strips(digit.extent, columns) for digit in outer)
    digits = (*rows, *_PIECE_ROWS), _along_strip(columns)
    return replace(result, shape=(result.shape[0], columns), digits=digits)


def warpgroup_split(layout: FragmentLayout) -> tuple[int, int] | None:
    """The (down, across) that make this the layout of a wgmma's result, if any do."""
    groups = layout.threads // WARPGROUP
    for down in range(1, groups + 1):
        across = groups // down
        if len(layout.shape) == 2 and layout == accumulator(*layout.shape, down, across):
            return (down, across) if layout.covered == layout.shape else None
    return None


def warp_columns(layout: FragmentLayout) -> int:
    """How many neighbouring columns each warp holds of a result; 0 for any other layout.

    Registers then go along a strip of 16 rows, piece by piece, and on to the next strip.
    """
    if len(layout.shape) != 2 or layout.part or layout.covered != layout.shape:
        return 0
    rows, columns = layout.digits
    if (rows[-2:], columns[-2:]) != (_PIECE_ROWS, _PIECE_COLUMNS):
        return 0
    outer, pieces = [*columns[:-2]], 1
    if outer and not outer[-1].in_thread and outer[-1].stride == PIECE_REGISTERS:
        pieces = outer.pop().extent
    strips = sum(not digit.in_thread for digit in rows[:-2])
    return pieces * MMA_COLUMNS if strips <= 1 and all(d.in_thread for d in outer) else 0
