"""Gives each overlapped product the tile and the schedule that the plain GEMM would have."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from torch_tilescale.lowering.machine import Machine
from torch_tilescale.ops.gemm import kernels as plain
from torch_tilescale.ops.gemm.problem import Problem, Variant
from torch_tilescale.ops.gemm.tiles import Tile, plain_tiles
from torch_tilescale.runtime.executable import Executable
from torch_tilescale.runtime.family import Family, Member

if TYPE_CHECKING:
    from torch_tilescale.lowering.ir.nodes import Program

Kind = Literal["gather", "scatter"]


def _trace(kind: Kind, variant: Variant, tile: Tile) -> "Program":
    from torch_tilescale.ops.collective import programs

    traced = (programs.gather_program if kind == "gather" else programs.scatter_program)(
        variant, tile
    )
    return replace(traced, unaligned=frozenset(() if variant.aligned_output else "c"))


@functools.cache
def _family(kind: Kind, variant: Variant, tile: Tile, machine: Machine) -> Family:
    programs = {tile.name: functools.partial(_trace, kind, variant, tile)}
    return Family([f"{kind}_gemm", repr(variant)], programs, machine=machine)


def sizes_of(problem: Problem) -> dict[str, int]:
    return {"ranks": problem.batch, "M": problem.m, "N": problem.n, "K": problem.k, "P": problem.k}


@functools.lru_cache(maxsize=1024)
def choose(kind: Kind, problem: Problem) -> tuple[Family, Member]:
    """The problem's batch is the ranks, and its `m` one rank's rows."""
    assert isinstance(problem.variant, Variant)
    tiles = {tile.name: tile for tile in plain_tiles(problem.machine)}
    model = plain.choose(problem, tuple(tiles.values()))
    family = _family(kind, problem.variant, tiles[model.program], problem.machine)
    alike = [member for member in family.members if member.summary == model.summary]
    return family, family.rank(sizes_of(problem), among=alike)[0]


@functools.lru_cache(maxsize=1024)
def product(kind: Kind, problem: Problem) -> Executable:
    family, member = choose(kind, problem)
    return family.executable_of(member)


@functools.cache
def summation(dtype: str, machine: Machine) -> Executable:
    def trace() -> "Program":
        from torch_tilescale.ops.collective import programs

        return programs.sum_program(dtype)

    family = Family(["sum_slots", dtype], {"": trace}, specialize=False, machine=machine)
    return family.executable_of(family.best({"ranks": 8, "runs": 1 << 20}))
