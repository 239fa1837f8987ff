"""The fp8 GEMM's families of kernels."""

import functools
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from torch_tilescale.ops.scaled_gemm.variant import Variant
from torch_tilescale.runtime.family import Family

if TYPE_CHECKING:
    from torch_tilescale.lowering.ir.nodes import Program

# No tile has more rows than a block of scales, or spans part of one block and part of the next.
TILES = ((128, 256), (128, 128), (128, 64), (64, 128), (64, 64))


def _trace(variant: Variant, tile: tuple[int, int]) -> "Program":
    from torch_tilescale.ops.scaled_gemm.program import scaled_program

    unaligned = frozenset(() if variant.aligned_output else ["c"])
    return replace(scaled_program(variant, *tile), unaligned=unaligned)


@functools.cache
def family(variant: Variant) -> Family:
    facts = (f"{name}={value}" for name, value in asdict(variant).items())
    programs = {f"{m}x{n}": functools.partial(_trace, variant, (m, n)) for m, n in TILES}
    return Family(["scaled_gemm", *facts], programs)
