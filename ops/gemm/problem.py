"""What decides which GEMM kernel runs."""

from dataclasses import dataclass
from typing import Literal

BiasKind = Literal["none", "row", "strided"]


@dataclass(frozen=True)
class Variant:
    """The facts that are compiled into a kernel. Its tensors, in order, are:

    - `a`: `(batch or 1, M, K)`, or `(batch or 1, K, M)` with `transpose_a`.
    - `b`: `(batch or 1, K, N)`, or `(batch or 1, N, K)` with `transpose_b`.
    - `c`: the output, `(batch, M, N)`. Unless `aligned_output`, any address and pitches will do.
    - `bias`: absent for "none"; an aligned, contiguous `(N,)` for "row"; for "strided", a
      `(batch, M, N)` with any strides, 0 included.

    `a`, `b` and `c` have an innermost stride of 1, and `a` and `b` are aligned.
    """

    dtype: str
    transpose_a: bool
    transpose_b: bool
    bias: BiasKind
    aligned_output: bool


@dataclass(frozen=True)
class Problem:
    variant: Variant
    batch: int
    m: int
    n: int
    k: int
