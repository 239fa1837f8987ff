"""Whether a fused kernel is expected to be faster than the kernels that it would replace."""

import math
from collections.abc import Sequence

from torch_tilescale.backend.candidate import value
from torch_tilescale.backend.fusion.cut import Cut
from torch_tilescale.backend.fusion.products import Product
from torch_tilescale.ops.gemm import kernels, plans
from torch_tilescale.ops.gemm.fused_arrangement import FusedArrangement

# One of Inductor's kernels: its launch, and the bytes that it moves in a microsecond.
_LAUNCH_MICROSECONDS = 1.5
_MEMORY_RATE, _L2_RATE = 3.0e6, 5.5e6
_L2_BYTES = 25 << 20


def epilogue_pays(
    fused: FusedArrangement, products: Sequence[Product], before: Cut, after: Cut
) -> bool:
    problem = fused.problem
    elements = math.prod((problem.batch, problem.m, problem.n))
    rate = _L2_RATE if before.theirs * elements < _L2_BYTES else _MEMORY_RATE
    saved = (before.theirs - after.theirs) * elements / rate
    saved += _LAUNCH_MICROSECONDS * (after.theirs == 0)
    return _is_direct(fused) and kernels.microseconds(problem) < _apart(products) + saved


def sharing_pays(fused: FusedArrangement, products: Sequence[Product]) -> bool:
    return _is_direct(fused) and kernels.microseconds(fused.problem) < _apart(products)


def _is_direct(fused: FusedArrangement) -> bool:
    """The estimates know nothing of padding copies, or of stores that TMA cannot make."""
    return fused.problem.variant.aligned_output and not any(read.padding for read in fused.reads)


def _apart(products: Sequence[Product]) -> float:
    problems = (plans.problem_of(*map(value, product.operands)) for product in products)
    return sum(kernels.microseconds(problem) for problem in problems if problem)
