"""The TF32 GEMM's tile program."""

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.ops.tensor_types import strided

_STEP = 32


def tf32_program(biased: bool, stores_by_tma: bool, tile_m: int, tile_n: int) -> Program:
    """`c = a @ b.mT + bias`. A batch of one serves every `z`."""
    batch, a_batch, b_batch, M, N, K = T.dynamic("batch, a_batch, b_batch, M, N, K")
    A, B = strided("a", T.float32, a_batch, M, K), strided("b", T.float32, b_batch, N, K)
    Bias = [strided("bias", T.float32, 1, N)] * biased
    C = strided("c", T.float32, batch, M, N)

    @T.prim_func
    def tf32_gemm(a: A, b: B, bias: Bias, c: C) -> None:
        with T.Kernel(T.ceildiv(M, tile_m), T.ceildiv(N, tile_n), batch) as (m, n, z):
            a_tile = T.alloc_shared((tile_m, _STEP), T.float32)
            b_tile = T.alloc_shared((tile_n, _STEP), T.float32)
            acc = T.alloc_fragment((tile_m, tile_n), T.float32)
            row, column = m * tile_m, n * tile_n
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, _STEP)):
                # The tensor cores would truncate, which shrinks every product.
                T.copy(a[T.min(z, a_batch - 1), row, k * _STEP], a_tile, to_tf32=True)
                T.copy(b[T.min(z, b_batch - 1), column, k * _STEP], b_tile, to_tf32=True)
                T.gemm(a_tile, b_tile, acc, transpose_B=True, tf32=True)
            if biased:
                bias_tile = T.alloc_shared(tile_n, T.float32)
                T.copy(bias[0][0, column], bias_tile)
                for i, j in T.Parallel(tile_m, tile_n):
                    acc[i, j] += bias_tile[j]
            T.copy(acc, c[z, row, column], prefer_instruction="tma" if stores_by_tma else None)

    return tf32_gemm
