"""Where cuBLAS is expected to be faster. It divides a long K among blocks.

The figures are in microseconds, and fitted to timings from a cold L2. They need no compiler. Our
own splits of K have not been timed, so they count for nothing here.
"""

from torch_tilescale.lowering.dtypes import BYTES
from torch_tilescale.lowering.machine import H100
from torch_tilescale.lowering.sizes import ceildiv
from torch_tilescale.ops.gemm.problem import Problem
from torch_tilescale.ops.gemm.tiles import PLAIN, SKINNY, Tile, has_few_rows, is_skinny, tile_count

OUR_START, _SHORTEST_STEP, _SKINNY_STEP, _BLOCK_FLOPS = 3.5, 0.25, 0.22, 6.5e6
_VENDOR_START, _VENDOR_FLOPS, MEMORY_BYTES = 6.0, 690e6, 3e6
_NOISE = 2.0


def least_step(tile: Tile) -> float:
    shortest = _SKINNY_STEP if tile.turned else _SHORTEST_STEP
    return max(2 * tile.m * tile.n * tile.k / _BLOCK_FLOPS, shortest)


def least_microseconds(problem: Problem) -> float:
    """The busiest block's time: whole tiles, with all of K for each."""

    def busiest(tile: Tile) -> float:
        rounds = ceildiv(tile_count(problem, tile), H100.multiprocessors)
        return rounds * ceildiv(problem.k, tile.k) * least_step(tile)

    return OUR_START + min(map(busiest, (SKINNY,) if is_skinny(problem) else PLAIN))


def vendor_microseconds(problem: Problem) -> float | None:
    """cuBLAS's time, if it is clearly less than ours can be."""
    batch, m, n, k = problem.batch, problem.m, problem.n, problem.k
    moved = batch * (m * k + k * n + m * n) * BYTES[problem.variant.dtype]
    time = _VENDOR_START + max(2 * batch * m * n * k / _VENDOR_FLOPS, moved / MEMORY_BYTES)
    between_tiles = has_few_rows(problem) and not is_skinny(problem)
    return time if between_tiles or time + _NOISE < least_microseconds(problem) else None
