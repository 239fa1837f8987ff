"""Chooses the GEMM's tile size and schedule together, by the compiler's estimates."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import torch

from torch_tilescale.lowering.launch import KernelSpec
from torch_tilescale.lowering.sizes import ceildiv
from torch_tilescale.ops.gemm.problem import Problem, Variant
from torch_tilescale.runtime import tuning
from torch_tilescale.runtime.binding import Layout
from torch_tilescale.runtime.executable import Executable
from torch_tilescale.runtime.family import Family, Member

if TYPE_CHECKING:
    from torch_tilescale.lowering.ir.nodes import Program

TILES = ((128, 256, 64), (128, 192, 64), (128, 128, 64), (128, 64, 64), (64, 128, 64), (64, 64, 64))

# M is a count of tokens, which changes from call to call. These few kernels serve all its values.
_KERNELS_FOR_ANY_M = 5
_SAMPLES_OF_M = tuple(2**power for power in range(5, 16))


def _trace(variant: Variant, tile: tuple[int, int, int]) -> "Program":
    from torch_tilescale.ops.gemm.program import gemm_program

    unaligned = frozenset() if variant.aligned_output else frozenset({"c"})
    return replace(gemm_program(variant, *tile), unaligned=unaligned)


@functools.cache
def family(variant: Variant) -> Family:
    programs = {
        "x".join(map(str, tile)): functools.partial(_trace, variant, tile) for tile in TILES
    }
    return Family(
        ["gemm", *(f"{name}={value}" for name, value in asdict(variant).items())], programs
    )


def sizes_of(batch: int, m: int, n: int, k: int) -> dict[str, int]:
    return {"batch": batch, "a_batch": batch, "b_batch": batch, "M": m, "N": n, "K": k}


@functools.lru_cache(maxsize=1024)
def _menu(variant: Variant, batch: int, n: int, k: int) -> list[Member]:
    samples = [sizes_of(batch, m, n, k) for m in _SAMPLES_OF_M]
    return family(variant).shortlist(samples, _KERNELS_FOR_ANY_M)


def _sizes(problem: Problem) -> dict[str, int]:
    return sizes_of(problem.batch, problem.m, problem.n, problem.k)


def choose(problem: Problem) -> Member:
    variant, narrowest = problem.variant, min(tile[1] for tile in TILES)
    n, k = ceildiv(problem.n, narrowest) * narrowest, 1 << max(problem.k - 1, 0).bit_length()
    return family(variant).rank(_sizes(problem), among=_menu(variant, problem.batch, n, k))[0]


def select(problem: Problem) -> Executable:
    return family(problem.variant).executable_of(choose(problem))


def describe(problem: Problem) -> KernelSpec:
    return family(problem.variant).describe(choose(problem), _sizes(problem))


def select_by_timing(
    problem: Problem, layouts: Sequence[Layout], device: torch.device, candidates: int
) -> Executable:
    def random_operands() -> list[torch.Tensor]:
        generator = torch.Generator(device)  # The model's own random numbers must not move.
        return [tuning.allocate(layout, device, generator) for layout in layouts]

    kernels, default = family(problem.variant), choose(problem)
    return tuning.measured_choice(
        kernels, default, _sizes(problem), device, random_operands, candidates
    )
