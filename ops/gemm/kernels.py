"""Chooses the GEMM's tile size and schedule together, by the compiler's estimates."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import torch

from torch_tilescale.lowering.dtypes import BYTES, is_float
from torch_tilescale.lowering.launch import KernelSpec
from torch_tilescale.lowering.sizes import ceildiv
from torch_tilescale.ops.expression import text
from torch_tilescale.ops.gemm.problem import (
    AnyVariant,
    FusedVariant,
    Problem,
    SideBySideVariant,
    Variant,
)
from torch_tilescale.runtime import tuning
from torch_tilescale.runtime.binding import Layout
from torch_tilescale.runtime.executable import Executable
from torch_tilescale.runtime.family import Family, Member

if TYPE_CHECKING:
    from torch_tilescale.lowering.ir.nodes import Program

Tile = tuple[int, int, int]
TILES = ((128, 256, 64), (128, 192, 64), (128, 128, 64), (128, 64, 64), (64, 128, 64), (64, 64, 64))

# M is a count of tokens, which changes from call to call. These few kernels serve all its values.
_KERNELS_FOR_ANY_M = 5
_SAMPLES_OF_M = tuple(2**power for power in range(5, 16))

# What a block can spare for tiles: 192 registers in each of 256 threads, and the shared memory that
# staging its stores leaves.
_REGISTER_BYTES, _SHARED_BYTES = 192 << 10, 208 << 10
_SHALLOWEST_RING = 3

_NAMES = {Variant: "gemm", FusedVariant: "fused_gemm", SideBySideVariant: "gemms"}


def _trace(variant: AnyVariant, tile: Tile) -> "Program":
    from torch_tilescale.lowering.passes.fast_maths import use_accurate_shortcuts
    from torch_tilescale.ops.gemm import program

    if isinstance(variant, FusedVariant):
        traced = use_accurate_shortcuts(program.fused_program(variant, *tile))
    elif isinstance(variant, SideBySideVariant):
        traced = program.side_by_side_program(variant, *tile)
    else:
        traced = program.gemm_program(variant, *tile)
    outputs = (param.name for param in traced.params if param.name.startswith("c"))
    return replace(traced, unaligned=frozenset(() if variant.aligned_output else outputs))


def _tiles(variant: AnyVariant) -> list[Tile]:
    """Those that leave an epilogue room for its inputs and its results."""
    if not isinstance(variant, FusedVariant):
        return list(TILES)
    held = max(
        4 * variant.products, sum(BYTES[term.dtype] for term in text.parse(variant.epilogue))
    )
    fetched = sum(BYTES[dtype] for spread, dtype in variant.inputs if spread == "tile")

    def fits(m: int, n: int, k: int) -> bool:
        ring = _SHALLOWEST_RING * (m + variant.products * n) * k * BYTES[variant.dtype]
        return m * n * held <= _REGISTER_BYTES and ring + m * n * fetched <= _SHARED_BYTES

    return [tile for tile in TILES if fits(*tile)] or [TILES[-1]]


@functools.cache
def family(variant: AnyVariant) -> Family:
    programs = {
        "x".join(map(str, tile)): functools.partial(_trace, variant, tile)
        for tile in _tiles(variant)
    }
    facts = (f"{name}={value}" for name, value in asdict(variant).items())
    return Family([_NAMES[type(variant)], *facts], programs)


def _sizes(problem: Problem) -> dict[str, int]:
    variant, batch = problem.variant, problem.batch
    sizes = {"batch": batch, "a_batch": batch, "M": problem.m, "N": problem.n, "K": problem.k}
    if isinstance(variant, FusedVariant):
        sizes |= {f"b{index}_batch": batch for index in range(variant.products)}
        return sizes | {f"x{index}_batch": batch for index in range(len(variant.inputs))}
    if isinstance(variant, SideBySideVariant):
        sizes |= {f"N{index}": n for index, n in enumerate(problem.more_n, start=1)}
        return sizes | {f"bias{i}_n": n for i, n in enumerate([problem.n, *problem.more_n])}
    return sizes | {"b_batch": batch}


@functools.lru_cache(maxsize=1024)
def _menu(problem: Problem) -> list[Member]:
    samples = [_sizes(replace(problem, m=m)) for m in _SAMPLES_OF_M]
    return family(problem.variant).shortlist(samples, _KERNELS_FOR_ANY_M)


def choose(problem: Problem) -> Member:
    narrowest = min(tile[1] for tile in TILES)
    n, *more_n = (ceildiv(n, narrowest) * narrowest for n in (problem.n, *problem.more_n))
    k = 1 << max(problem.k - 1, 0).bit_length()
    menu = _menu(replace(problem, m=0, n=n, k=k, more_n=tuple(more_n)))
    return family(problem.variant).rank(_sizes(problem), among=menu)[0]


def microseconds(problem: Problem) -> float:
    """The estimate for the kernel that would be chosen."""
    return family(problem.variant).estimate(choose(problem), _sizes(problem)).microseconds


def select(problem: Problem) -> Executable:
    return family(problem.variant).executable_of(choose(problem))


def describe(problem: Problem) -> KernelSpec:
    return family(problem.variant).describe(choose(problem), _sizes(problem))


def select_by_timing(
    problem: Problem, layouts: Sequence[Layout], device: torch.device, candidates: int
) -> Executable:
    def random_operands() -> list[torch.Tensor]:
        generator = torch.Generator(device)  # The model's own random numbers must not move.
        return [
            tuning.allocate(layout, device, generator)
            if is_float(layout.dtype)
            else tuning.allocate(layout, device).fill_(1)
            for layout in layouts
        ]

    kernels, default = family(problem.variant), choose(problem)
    return tuning.measured_choice(
        kernels, default, _sizes(problem), device, random_operands, candidates
    )
