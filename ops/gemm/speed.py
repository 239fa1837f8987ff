"""Where cuBLAS is expected to be faster. It divides a long K among blocks, and our kernels do not.

The figures are microseconds on an H100, fitted to timings from a cold L2.
"""

from torch_tilescale.lowering.dtypes import BYTES
from torch_tilescale.lowering.sizes import ceildiv
from torch_tilescale.ops.gemm.problem import Problem

_OUR_START, _OUR_STEP, _STEP_DEPTH = 3.5, 0.25, 64
_VENDOR_START, _VENDOR_FLOPS, _VENDOR_BYTES = 6.0, 690e6, 3e6
_NOISE = 2.0


def least_microseconds(problem: Problem) -> float:
    """However few tiles there are, one block walks all of K for each."""
    return _OUR_START + _OUR_STEP * ceildiv(problem.k, _STEP_DEPTH)


def vendor_microseconds(problem: Problem) -> float | None:
    """cuBLAS's time, if it is clearly less than ours can be."""
    batch, m, n, k = problem.batch, problem.m, problem.n, problem.k
    moved = batch * (m * k + k * n + m * n) * BYTES[problem.variant.dtype]
    time = _VENDOR_START + max(2 * batch * m * n * k / _VENDOR_FLOPS, moved / _VENDOR_BYTES)
    return time if time + _NOISE < least_microseconds(problem) else None
