"""The grouped GEMM's families of kernels."""

import functools
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from torch_tilescale.lowering.machine import H100, Machine
from torch_tilescale.ops.grouped_gemm.variant import Variant
from torch_tilescale.runtime.executable import Executable
from torch_tilescale.runtime.family import Family

if TYPE_CHECKING:
    from torch_tilescale.lowering.ir.nodes import Program

TILES = {f"{m}x{n}": (m, n) for m, n in ((128, 256), (256, 128), (128, 128), (64, 128))}
_TYPICAL_SIZES = dict.fromkeys(("G", "count", "M", "N", "K"), 128)


def _trace(variant: Variant, tile: tuple[int, int]) -> "Program":
    from torch_tilescale.ops.grouped_gemm import programs

    write = programs.rows_program if variant.ragged == "rows" else programs.depth_program
    unaligned = frozenset(() if variant.aligned_output else ["c"])
    return replace(write(variant, *tile), unaligned=unaligned)


@functools.cache
def family(variant: Variant, machine: Machine = H100) -> Family:
    facts = (f"{name}={value}" for name, value in asdict(variant).items())
    programs = {name: functools.partial(_trace, variant, tile) for name, tile in TILES.items()}
    return Family(["grouped_gemm", *facts], programs, machine=machine)


@functools.cache
def preparation(program: str, option: int | str, machine: Machine) -> Executable:
    """The small kernel that `programs.<program>_program(option)` gives."""

    def trace() -> "Program":
        from torch_tilescale.ops.grouped_gemm import programs

        traced: Program = getattr(programs, f"{program}_program")(option)
        return traced

    kernels = Family([program, str(option)], {"": trace}, specialize=False, machine=machine)
    return kernels.executable_of(kernels.best(_TYPICAL_SIZES))
