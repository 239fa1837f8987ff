"""What decides which GEMM kernel runs."""

from dataclasses import dataclass
from typing import Literal

from torch_tilescale.lowering.machine import H100, Machine

BiasKind = Literal["none", "row", "strided"]
# Along which of a tile's axes an epilogue's input varies.
Spread = Literal["scalar", "row", "column", "tile"]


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
class FusedVariant:
    """`products` GEMMs of one `a`, and an epilogue. The tensors are `a`, each `b`, the `inputs`
    and the results. An input is aligned, and has a batch and the axes that it varies along."""

    dtype: str
    transpose_a: bool
    transpose_b: bool
    products: int
    inputs: tuple[tuple[Spread, str], ...]
    epilogue: str
    aligned_output: bool


@dataclass(frozen=True)
class SideBySideVariant:
    """`products` GEMMs of one `a`, each of its own width. The tensors are `a`, each `b`, each
    bias if `biased`, and the results. An empty bias counts as zeros."""

    dtype: str
    transpose_a: bool
    transpose_b: bool
    products: int
    biased: bool
    aligned_output: bool


AnyVariant = Variant | FusedVariant | SideBySideVariant


@dataclass(frozen=True)
class Problem:
    """`more_n` are the widths of the products that stand beside the first."""

    variant: AnyVariant
    batch: int
    m: int
    n: int
    k: int
    more_n: tuple[int, ...] = ()
    machine: Machine = H100
