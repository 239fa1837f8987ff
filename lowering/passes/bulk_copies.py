"""When TMA can copy to or from a peer. With no descriptor, it moves one run of bytes."""

import math
from collections.abc import Iterator, Sequence

from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.bounds import Bounds
from torch_tilescale.lowering.ir.nodes import Region
from torch_tilescale.lowering.ir.peers import at_home

_TILE_ALIGNMENT = 128


def against_bulk(bounds: Bounds, tensor: Region, tile: Region) -> Iterator[str]:
    for need in _needs_of_a_descriptor(bounds, at_home(tensor), tile):
        yield f"a peer's tensor has no TMA descriptor, and only a descriptor can {need}"


def _needs_of_a_descriptor(bounds: Bounds, tensor: Region, tile: Region) -> Iterator[str]:
    near, far = tile.buffer, tensor.buffer
    if near.space != "shared":
        yield f"take the strips of {near.name}"
        return
    if near.shared_layout.swizzle:
        yield f"swizzle {near.name}"
    packed = [math.prod(near.extents[dim + 1 :]) for dim in range(len(near.extents))]
    start = near.shared_layout.plain_offset(tile.origin) * near.element_bytes
    if not (_is_one_run(tile, packed) and bounds.divides(_TILE_ALIGNMENT, start)):
        yield f"reach a part of {near.name} that is not one run from a multiple of 128 bytes"
    if not _is_one_run(tensor, [scalar.as_int(stride) for stride in far.strides]):
        yield f"skip from row to row of {far.name}"
    for first, extent, size in zip(tensor.origin, tensor.extents, far.shape, strict=True):
        if not bounds.proves(scalar.tirx.And(first >= 0, first + extent <= size)):
            yield f"stop at the edge of {far.name}, which this tile may cross"


def _is_one_run(region: Region, strides: Sequence[int | None]) -> bool:
    extents = region.extents
    return all(n == 1 or strides[d] == math.prod(extents[d + 1 :]) for d, n in enumerate(extents))
