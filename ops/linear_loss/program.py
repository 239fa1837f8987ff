"""The tile program of the loss's gradients: a product that is kept in float32."""

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.ops.gemm.tiles import Tile
from torch_tilescale.ops.tensor_types import stored, strided


def product_program(
    dtype: str, flip_a: bool, flip_b: bool, adds: bool, has_tma: bool, tile: Tile
) -> Program:
    """`c = a @ b`, or `c += a @ b`. One block adds to each element, so the sum is repeatable."""
    M, N, K = T.dynamic("M, N, K")
    A, B = strided("a", dtype, *stored(flip_a, M, K)), strided("b", dtype, *stored(flip_b, K, N))
    C = strided("c", T.float32, M, N)

    @T.prim_func
    def wide_gemm(a: A, b: B, c: C) -> None:
        with T.Kernel(T.ceildiv(M, tile.m), T.ceildiv(N, tile.n)) as (m, n):
            a_tile = T.alloc_shared(stored(flip_a, tile.m, tile.k), dtype)
            b_tile = T.alloc_shared(stored(flip_b, tile.k, tile.n), dtype)
            acc = T.alloc_fragment((tile.m, tile.n), T.float32)
            row, column = m * tile.m, n * tile.n
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, tile.k)):
                T.copy(a[stored(flip_a, row, k * tile.k)], a_tile)
                T.copy(b[stored(flip_b, k * tile.k, column)], b_tile)
                T.gemm(a_tile, b_tile, acc, flip_a, flip_b)
            if adds:
                T.atomic_add(c[row, column], acc)
            else:
                T.copy(acc, c[row, column], prefer_instruction="tma" if has_tma else None)

    return wide_gemm
