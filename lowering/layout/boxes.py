"""How TMA cuts a shared tile into boxes."""

from dataclasses import dataclass

from torch_tilescale.lowering.layout.shared import SWIZZLE_ROWS, SharedLayout
from torch_tilescale.lowering.machine import TMA_MAX_BOX

_DESTINATION_ALIGNMENT = 128


@dataclass(frozen=True)
class Boxes:
    """`down` x `across` boxes of `rows` x `columns` elements cover a tile's last two dimensions."""

    rows: int
    columns: int
    down: int
    across: int

    @property
    def count(self) -> int:
        return self.down * self.across


def boxes_for(layout: SharedLayout, shares: int = 1) -> Boxes | None:
    """The fewest boxes, in a number that `shares` blocks can split evenly."""
    *leading, rows, columns = (1, *layout.shape)
    size = layout.element_bytes
    whole_lines = rows * columns * size % _DESTINATION_ALIGNMENT == 0
    if columns * size % 16 or (set(leading) - {1} and not whole_lines):
        return None
    options = []
    if rows == 1:
        options = [Boxes(1, columns // n, 1, n) for n in range(1, columns) if columns % n == 0]
    else:
        across, step = columns // layout.slab_columns, SWIZZLE_ROWS if layout.swizzle else 1
        downs = (n for n in range(1, rows + 1) if rows % (n * step) == 0)
        options = [Boxes(rows // n, layout.slab_columns, n, across) for n in downs]
    for boxes in options:
        aligned = (
            boxes.count == 1 or boxes.rows * boxes.columns * size % _DESTINATION_ALIGNMENT == 0
        )
        if aligned and max(boxes.rows, boxes.columns) <= TMA_MAX_BOX and boxes.count % shares == 0:
            return boxes
    return None
