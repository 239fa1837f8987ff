"""Whether a fused kernel is expected to be faster than the kernels that it would replace."""

import math
from collections.abc import Sequence

from torch_tilescale.backend.candidate import value
from torch_tilescale.backend.fusion.cut import Cut
from torch_tilescale.backend.fusion.products import Product
from torch_tilescale.lowering.dtypes import HALF_FLOATS
from torch_tilescale.ops.gemm import kernels, plans, speed
from torch_tilescale.ops.gemm.fused_arrangement import FusedArrangement
from torch_tilescale.ops.gemm.problem import Problem

# One of Inductor's kernels: its launch, and the bytes that it moves in a microsecond.
_LAUNCH_MICROSECONDS = 1.5
_MEMORY_RATE, _L2_RATE = 3.0e6, 5.5e6
_L2_BYTES = 25 << 20
# The estimates are good to a few percent, so a kernel may spend only this much of what it saves.
_SPENT = 0.75


def epilogue_pays(
    fused: FusedArrangement, products: Sequence[Product], before: Cut, after: Cut
) -> bool:
    problem = fused.problem
    elements = math.prod((problem.batch, problem.m, problem.n))
    rate = _L2_RATE if before.theirs * elements < _L2_BYTES else _MEMORY_RATE
    saved = (before.theirs - after.theirs) * elements / rate
    saved += _LAUNCH_MICROSECONDS * (after.theirs == 0)
    return _is_direct(fused) and _ours(problem) < _apart(products) + _SPENT * saved


def sharing_pays(fused: FusedArrangement, products: Sequence[Product]) -> bool:
    return _is_direct(fused) and _ours(fused.problem) < _apart(products)


def _is_direct(fused: FusedArrangement) -> bool:
    """The estimates know nothing of padding copies, or of stores that TMA cannot make."""
    narrow = all(write.layout.dtype in HALF_FLOATS for write in fused.writes)
    by_tma = narrow and fused.problem.variant.aligned_output
    return by_tma and not any(read.padding for read in fused.reads)


def _ours(problem: Problem) -> float:
    return max(kernels.microseconds(problem), speed.least_microseconds(problem))


def _apart(products: Sequence[Product]) -> float:
    problems = (plans.problem_of(*map(value, product.operands)) for product in products)
    return sum(speed.vendor_microseconds(x) or _ours(x) for x in problems if x)
