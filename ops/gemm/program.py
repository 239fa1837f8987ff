"""The GEMM tile program."""

from typing import Any

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.ops.gemm.problem import Variant


def gemm_program(variant: Variant, tile_m: int, tile_n: int, tile_k: int) -> Program:
    """`c = a @ b + bias`, for any sizes. `Variant` describes the tensors."""
    dtype, flip_a, flip_b = variant.dtype, variant.transpose_a, variant.transpose_b
    batch, a_batch, b_batch, M, N, K = T.dynamic("batch, a_batch, b_batch, M, N, K")

    def stored(flipped: bool, *pair: Any) -> tuple[Any, ...]:
        return pair[::-1] if flipped else pair

    def matrices(name: str, *shape: Any) -> Any:
        return T.StridedTensor(shape, (*T.dynamic(f"{name}_step, {name}_pitch"), 1), dtype)

    A = matrices("a", a_batch, *stored(flip_a, M, K))
    B = matrices("b", b_batch, *stored(flip_b, K, N))
    C = matrices("c", batch, M, N)
    Row = T.Tensor(N, dtype)
    Strided = T.StridedTensor((batch, M, N), T.dynamic("bias_z, bias_m, bias_n"), dtype)
    Bias = Row if variant.bias == "row" else Strided

    @T.macro
    def product(a: Any, b: Any, c: Any, bias: Any) -> None:
        with T.Kernel(T.ceildiv(M, tile_m), T.ceildiv(N, tile_n), batch) as (m, n, z):
            a_tile = T.alloc_shared(stored(flip_a, tile_m, tile_k), dtype)
            b_tile = T.alloc_shared(stored(flip_b, tile_k, tile_n), dtype)
            acc = T.alloc_fragment((tile_m, tile_n), T.float32)
            row, column = m * tile_m, n * tile_n
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, tile_k)):
                T.copy(a[T.min(z, a_batch - 1), *stored(flip_a, row, k * tile_k)], a_tile)
                T.copy(b[T.min(z, b_batch - 1), *stored(flip_b, k * tile_k, column)], b_tile)
                T.gemm(a_tile, b_tile, acc, transpose_A=flip_a, transpose_B=flip_b)
            if variant.bias == "row":
                bias_tile = T.alloc_shared(tile_n, dtype)
                T.copy(bias[column], bias_tile)
                for i, j in T.Parallel(tile_m, tile_n):
                    acc[i, j] += bias_tile[j]
            elif variant.bias == "strided":
                for i, j in T.Parallel(tile_m, tile_n):
                    acc[i, j] += bias[z, row + i, column + j]
            T.copy(acc, c[z, row, column])

    def gemm(a: A, b: B, c: C) -> None:  # type: ignore[valid-type]
        product(a, b, c, None)

    def gemm_bias(a: A, b: B, c: C, bias: Bias) -> None:  # type: ignore[valid-type]
        product(a, b, c, bias)

    return T.prim_func(gemm if variant.bias == "none" else gemm_bias)
