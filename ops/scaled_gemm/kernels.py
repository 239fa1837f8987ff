"""The fp8 GEMM's families of kernels."""

import functools
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from torch_tilescale.lowering.machine import H100, Machine
from torch_tilescale.ops.scaled_gemm.variant import Variant
from torch_tilescale.runtime.family import Family, Member

if TYPE_CHECKING:
    from torch_tilescale.lowering.ir.nodes import Program

# No tile has more rows than a block of scales, or spans part of one block and part of the next.
TILES = ((128, 256), (128, 128), (128, 64), (64, 128), (64, 64))
_LONG_K, _MANY_WAVES = 2048, 3


def wants_widest_tile(variant: Variant, m: int, n: int, k: int) -> bool:
    """The estimates favour smaller tiles for a promoted sum, and those measure 5 to 20% slower
    where the widest keeps every multiprocessor busy."""
    rows, columns = TILES[0]
    waves = m * n / (rows * columns * H100.multiprocessors)
    return variant.promoted and k >= _LONG_K and waves >= _MANY_WAVES


def is_widest(member: Member) -> bool:
    return member.program == _name(TILES[0]) and member.candidate.schedule.grid.cluster > 1


def _name(tile: tuple[int, int]) -> str:
    return "x".join(map(str, tile))


def _trace(variant: Variant, tile: tuple[int, int]) -> "Program":
    from torch_tilescale.ops.scaled_gemm.program import scaled_program

    unaligned = frozenset(() if variant.aligned_output else ["c"])
    return replace(scaled_program(variant, *tile), unaligned=unaligned)


@functools.cache
def family(variant: Variant, machine: Machine = H100) -> Family:
    facts = (f"{name}={value}" for name, value in asdict(variant).items())
    tiles = TILES[2:] if machine.is_portable else TILES  # Two sums leave no room for operands.
    programs = {_name(tile): functools.partial(_trace, variant, tile) for tile in tiles}
    return Family(["scaled_gemm", *facts], programs, machine=machine)
