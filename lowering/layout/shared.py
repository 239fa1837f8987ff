"""How a tile is stored in shared memory, in the form that TMA writes and wgmma reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_tilescale.lowering.sizes import ceildiv

_CHUNK_BYTES = 16
_LINE_BYTES = 128
SWIZZLE_ROWS = 8


@dataclass(frozen=True)
class SharedLayout:
    """With a `swizzle`, each matrix is cut into slabs that many bytes wide, stored one after
    another, and the 16-byte chunks of each row are permuted. Without one it is row-major."""

    shape: tuple[int, ...]
    element_bytes: int
    swizzle: int

    @classmethod
    def for_tile(cls, shape: tuple[int, ...], element_bytes: int) -> "SharedLayout":
        """The widest swizzle that the shape allows, which has the fewest bank conflicts."""
        widths = (128, 64, 32) if len(shape) > 1 and shape[-2] % SWIZZLE_ROWS == 0 else ()
        swizzle = next((w for w in widths if shape[-1] * element_bytes % w == 0), 0)
        return cls(shape, element_bytes, swizzle)

    @property
    def alignment(self) -> int:
        return max(SWIZZLE_ROWS * self.swizzle, _LINE_BYTES)

    @property
    def bytes(self) -> int:
        """The distance between two versions of the tile."""
        size = math.prod(self.shape) * self.element_bytes
        return ceildiv(size, self.alignment) * self.alignment

    @property
    def slab_columns(self) -> int:
        return self.swizzle // self.element_bytes or self.shape[-1]

    @property
    def row_bytes(self) -> int:
        """The distance between rows. It holds despite the swizzle, for every eighth one."""
        return self.slab_columns * self.element_bytes

    def plain_offset(self, indices: Sequence[Any]) -> Any:
        """An element's offset before swizzling, which is what descriptors and TMA are given."""
        indices, shape = list(indices), list(self.shape)
        if self.swizzle:
            width, (row, column) = self.slab_columns, indices[-2:]
            indices[-2:] = [column // width, row, column % width]
            shape[-2:] = [shape[-1] // width, shape[-2], width]
        offset = 0
        for index, extent in zip(indices, shape, strict=True):
            offset = offset * extent + index
        return offset

    def swizzle_mask(self, row: Any) -> Any:
        """What to xor into the plain offset of an element in this row."""
        chunks = self.swizzle // _CHUNK_BYTES
        return row // (_LINE_BYTES // self.swizzle) % chunks * (_CHUNK_BYTES // self.element_bytes)
