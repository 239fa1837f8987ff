"""How long a product takes on an H100, in microseconds: by each design, and by cuBLAS.

These are formulas, so neither a tile's choice nor the backend's waits for the compiler.
docs/gemm.md says how they were fitted, and how far they are off.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tilescale.lowering.dtypes import BYTES
from torch_tilescale.lowering.machine import H100
from torch_tilescale.lowering.sizes import ceildiv
from torch_tilescale.ops.expression import terms, text
from torch_tilescale.ops.expression.rewrites import cheapened
from torch_tilescale.ops.gemm.designs import LINE, Design, ring_depth
from torch_tilescale.ops.gemm.problem import AnyVariant, Problem, SideBySideVariant, Variant
from torch_tilescale.ops.gemm.tiles import Tile, fetched_bytes, products, stored_bytes


@dataclass(frozen=True)
class Rates:
    """In microseconds, or as shares. A step is 64 along K, an area is 128 x 256 results, and
    lines are the 384 rows of 128 bytes that such a tile loads in a step."""

    start: float = 5.09
    multicast_start: float = 0.372
    first_lines: float = 1.44
    # The tensor cores' time for a step of an area. The other blocks' power slows the clock.
    step: float = 0.638
    power: float = 0.15
    third_warpgroup: float = 0.057
    # What two products gain by two teams, and lose without by reading `a` twice.
    pair_in_turns: float = 0.0571
    pair_together: float = 0.01
    # Loading: alone, with every other block, and once they have drifted apart and no longer share
    # their requests to L2.
    least_step: float = 0.0877
    lines: float = 0.116
    crowded_lines: float = 0.104
    drifted_lines: float = 0.229
    # What a line counts for if it lies outside the tensor, or comes in narrow boxes.
    zero_line: float = 5.07
    narrow_line: float = 1.17
    # What lines take besides on a full GPU, if a tensor's rows start on multiples of only 16, 32 or
    # 64 bytes, and the share of that which multicast leaves.
    straddling: tuple[float, float, float] = (0.444, 0.152, 0.103)
    straddling_shared: float = 0.21
    # The loop's loss to an epilogue's inputs, which shorten the ring. Multicast makes up for it.
    shallow_ring: float = 0.0512
    between_tiles: float = 0.171
    # An area's epilogue: for each instruction, each further tensor, each halving of a store's
    # pieces, and the sum over splits. A second team hides some of it.
    instruction: float = 0.105
    further_tensor: float = 1.29
    narrow_store: float = 0.258
    split: float = 8.59
    split_latency: float = 0.337
    exposed_in_turns: float = 0.632
    last_store: float = 0.788
    # Bytes in a microsecond, and what a written one counts for.
    memory_bytes: float = 3.03e6
    written: float = 1.25


RATES = Rates()
_AREA, _LINES = 128 * 256, 384
_FUNCTION_INSTRUCTIONS, _BIAS_INSTRUCTIONS, _SCATTERED_INSTRUCTIONS = 4, 2, 16
# A cluster lies within one group of multiprocessors, so those larger than a pair leave some unused.
_CLUSTERED_MULTIPROCESSORS = 120
# The exponents of the norms by which limits combine. Infinity would take the worst alone.
_IN_A_STEP, _IN_A_KERNEL = 8, 5
_VENDOR_START, _VENDOR_FLOPS = 6.27, 826e6


def microseconds(problem: Problem, design: Design, rates: Rates = RATES) -> Any:
    """The problem's `m` or `k` may be an array, and the result then is."""
    variant, tile, in_turns = problem.variant, design.tile, design.teams > 1
    together = 2 if design.multicast else 1
    down = np.ceil(problem.m / (tile.m * together)) * together
    across = sum(ceildiv(n, tile.n) for n in (problem.n, *problem.more_n))
    blocks = problem.batch * down * across * tile.splits
    room = H100.multiprocessors if tile.splits <= 2 else _CLUSTERED_MULTIPROCESSORS
    rounds = np.maximum(np.ceil(blocks / room), 1)

    busy, drifted = blocks / rounds / H100.multiprocessors, 1 - 1 / rounds
    loop = _loop(problem, design, busy, drifted, rates)
    epilogue = _epilogue(variant, tile, rates)
    exposed = epilogue * rates.exposed_in_turns if in_turns else epilogue + rates.between_tiles
    block = loop + (rounds - 1) * np.maximum(loop + exposed, (loop + epilogue) / design.teams)
    working = _norm(block, _bytes(problem, rates.written) / rates.memory_bytes, _IN_A_KERNEL)

    first = rates.first_lines * (tile.m + products(variant) * tile.n) * tile.k / LINE / _LINES
    last = epilogue + rates.last_store * tile.m * tile.n / _AREA
    last *= 1 + rates.exposed_in_turns * in_turns
    return rates.start + rates.multicast_start * design.multicast + first + working + last


def vendor_microseconds(problem: Problem) -> float:
    """About the least that cuBLAS takes. It has so many tiles that one nearly always fits."""
    multiplying = 2 * problem.batch * problem.m * problem.n * problem.k / _VENDOR_FLOPS
    moving = _bytes(problem, RATES.written) / RATES.memory_bytes
    return _VENDOR_START + float(_norm(multiplying, moving, _IN_A_KERNEL))


@functools.cache
def operations(epilogue: str) -> tuple[str, ...]:
    """What the kernel computes for each element."""
    ordered = terms.in_order(cheapened(text.parse(epilogue)))
    return tuple(term.op for term in ordered if term.args)


def _loop(problem: Problem, design: Design, busy: Any, drifted: Any, rates: Rates) -> Any:
    """One tile's. `busy` is the share of the GPU at work, and `drifted` that of the rounds after
    the first."""
    variant, tile = problem.variant, design.tile
    pace = 1 - rates.power * (1 - busy) + rates.third_warpgroup * (design.warpgroups > 2)
    if products(variant) > 1:
        pace = pace + (-rates.pair_in_turns if design.teams > 1 else rates.pair_together)
    multiplying = products(variant) * tile.m * tile.n / _AREA * rates.step * pace

    of_a = tile.m + rates.zero_line * np.maximum(tile.m - problem.m, 0)
    of_b = tile.n + rates.zero_line * np.maximum(tile.n - problem.n, 0) * variant.transpose_b
    of_b = of_b * (rates.narrow_line if tile.n % LINE and not variant.transpose_b else 1)
    for_lines = rates.lines + busy * (rates.crowded_lines + drifted * rates.drifted_lines)
    loading = (of_a + products(variant) * of_b) / _LINES * for_lines
    loading = loading + busy * _for_straddling(problem, design, rates)
    step = _norm(multiplying, loading + rates.least_step * LINE / tile.k, _IN_A_STEP)
    if fetched_bytes(variant) and not design.multicast:
        step = step * (1 + rates.shallow_ring / max(ring_depth(variant, design) - 2, 1))
    return np.ceil(problem.k / (tile.k * tile.splits)) * (tile.k / LINE) * step


def _for_straddling(problem: Problem, design: Design, rates: Rates) -> Any:
    """What a step's loads lose when the operands' rows do not start on cache lines."""
    variant, tile = problem.variant, design.tile
    of_a = tile.m * _straddling(problem.m if variant.transpose_a else problem.k, rates)
    of_b = tile.n * _straddling(problem.k if variant.transpose_b else problem.n, rates)
    shared = rates.straddling_shared if design.multicast else 1
    return (of_a + products(variant) * of_b * shared) / _LINES


def _straddling(row_length: Any, rates: Rates) -> Any:
    """For a dense operand. One that TMA cannot read is copied to rows of whole cache lines."""
    offsets = [row_length % (2 * step) == step for step in (LINE // 8, LINE // 4, LINE // 2)]
    return sum(is_off * extra for is_off, extra in zip(offsets, rates.straddling, strict=True))


def _epilogue(variant: AnyVariant, tile: Tile, rates: Rates) -> float:
    further = (stored_bytes(variant) + fetched_bytes(variant)) / BYTES[variant.dtype] - 1
    time = _instructions(variant) * rates.instruction + max(further, 0) * rates.further_tensor
    time += rates.narrow_store * (LINE // math.gcd(tile.n, LINE) - 1)
    time += rates.split * products(variant) * (tile.splits > 1)
    return time * tile.m * tile.n / _AREA + rates.split_latency * (tile.splits > 1)


@functools.cache
def _instructions(variant: AnyVariant) -> int:
    """For each element, beyond its rounding."""
    storing = 0 if variant.aligned_output else _SCATTERED_INSTRUCTIONS
    if isinstance(variant, SideBySideVariant):
        return storing + _BIAS_INSTRUCTIONS * variant.biased
    if isinstance(variant, Variant):
        biases = {"none": 0, "row": _BIAS_INSTRUCTIONS, "strided": _SCATTERED_INSTRUCTIONS}
        return storing + biases[variant.bias]
    return storing + sum(
        _FUNCTION_INSTRUCTIONS if op == "div" or op in terms.FUNCTIONS else op != "cast"
        for op in operations(variant.epilogue)
    )


def _bytes(problem: Problem, written: float) -> Any:
    variant, m, n = problem.variant, problem.m, problem.n + sum(problem.more_n)
    operands = (m + products(variant) * n) * problem.k * BYTES[variant.dtype]
    others = m * n * (fetched_bytes(variant) + written * stored_bytes(variant))
    return problem.batch * (operands + others)


def _norm(one: Any, other: Any, exponent: int) -> Any:
    return (one**exponent + other**exponent) ** (1 / exponent)
