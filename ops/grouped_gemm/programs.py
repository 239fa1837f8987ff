"""The grouped GEMM's tile programs. `offs[g]` is where group `g` ends.

Offsets are clamped to their tensors, so that wrong ones can reach no other memory.
"""

from typing import Any

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.ops.grouped_gemm.variant import ENTRY, STEP, Variant, most_tiles
from torch_tilescale.ops.tensor_types import stored, strided

_WIDTH = 128


def _clamped(value: Any, low: Any, high: Any) -> Any:
    return T.min(T.max(value, low), high)


def tile_list_program(tile_m: int) -> Program:
    """Each tile's group, first row and count of rows. No tile spans two groups. The rows past the
    last offset form group G, as do the spare tiles, which have no rows."""
    G, count = T.dynamic("G, count")

    @T.prim_func
    def list_tiles(
        offs: T.Tensor(G, T.int32), tiles: T.Tensor((count, ENTRY), T.int32), M: T.int32
    ) -> None:
        with T.Kernel(T.ceildiv(count, _WIDTH), threads=_WIDTH) as block:
            ends = T.alloc_shared(_WIDTH, T.int32)
            group = T.alloc_fragment(_WIDTH, T.int32)
            start = T.alloc_fragment(_WIDTH, T.int32)
            stop = T.alloc_fragment(_WIDTH, T.int32)
            index = T.alloc_fragment(_WIDTH, T.int32)
            for i in T.Parallel(_WIDTH):
                group[i], start[i], stop[i], index[i] = -1, 0, 0, block * _WIDTH + i
            for first in T.serial(0, G + 1, _WIDTH):
                for i in T.Parallel(_WIDTH):
                    ends[i] = offs[first + i] if first + i < G else M
                for i in T.Parallel(_WIDTH):
                    for g in T.serial(T.min(G + 1 - first, _WIDTH)):
                        end = _clamped(ends[g], stop[i], M)
                        passed = T.ceildiv(stop[i] - start[i], tile_m)
                        if index[i] >= passed:
                            index[i] -= passed
                            group[i], start[i], stop[i] = first + g, stop[i], end
            for i in T.Parallel(_WIDTH):
                tile, row = block * _WIDTH + i, T.min(start[i] + index[i] * tile_m, stop[i])
                tiles[tile, 0], tiles[tile, 1], tiles[tile, 2] = group[i], row, stop[i] - row

    return list_tiles


def rows_program(variant: Variant, tile_m: int, tile_n: int) -> Program:
    """`c[rows] = a[rows] @ b[g]`, for the rows of each group. One `b` may serve all groups."""
    dtype, flip_b = variant.dtype, variant.transpose_b
    G, layers, M, N, K = T.dynamic("G, layers, M, N, K")
    count = most_tiles(M, G, tile_m, T.min)

    @T.prim_func
    def grouped_gemm(
        a: strided("a", dtype, M, K),
        b: strided("b", dtype, layers, *stored(flip_b, K, N)),
        c: strided("c", dtype, M, N),
        offs: T.Tensor(G, T.int32),
        tiles: T.Tensor((count, ENTRY), T.int32),
    ) -> None:
        with T.Kernel(T.ceildiv(N, tile_n), count) as (n, m):
            a_tile = T.alloc_shared((tile_m, STEP), dtype)
            b_tile = T.alloc_shared(stored(flip_b, STEP, tile_n), dtype)
            acc = T.alloc_fragment((tile_m, tile_n), T.float32)
            group, row, rows = tiles[m, 0], tiles[m, 1], tiles[m, 2]
            column = n * tile_n
            T.clear(acc)
            if group < G:
                for k in T.Pipelined(T.ceildiv(K, STEP)):
                    T.copy(a[row, k * STEP], a_tile)
                    T.copy(b[T.min(group, layers - 1), *stored(flip_b, k * STEP, column)], b_tile)
                    T.gemm(a_tile, b_tile, acc, transpose_B=flip_b)
            T.copy(acc, c[T.max(row, 0), column], valid_rows=rows)

    return grouped_gemm


def _span(offs: Any, group: Any, K: Any) -> tuple[Any, Any]:
    """A group's start and its length. The load before the first offset gives 0."""
    start = _clamped(offs[group - 1], 0, K)
    return start, _clamped(offs[group], start, K) - start


def _depth_tensors(dtype: str) -> tuple[Any, ...]:
    """`a` and `b` are both stored with K outermost, so that a group may start at any index."""
    G, M, N, K = T.dynamic("G, M, N, K")
    operands = strided("a", dtype, K, M), strided("b", dtype, K, N)
    tails = strided("a_tails", dtype, G, STEP, M), strided("b_tails", dtype, G, STEP, N)
    return (G, M, N, K), (*operands, *tails, T.Tensor(G, T.int32))


def tails_program(dtype: str) -> Program:
    """Copies each group's last, partial step, with zeros in place of the next group's rows.
    Zeros in one operand would not do: the other's could be NaN."""
    (G, M, N, K), (A, B, ATails, BTails, Offsets) = _depth_tensors(dtype)

    @T.macro
    def cut(x: Any, tails: Any, group: Any, row: Any, rows: Any, column: Any) -> None:
        tail = T.alloc_fragment((STEP, _WIDTH), dtype)
        T.copy(x[row, column], tail)
        for i, j in T.Parallel(STEP, _WIDTH):
            tail[i, j] = T.if_then_else(i < rows, tail[i, j], 0)
        T.copy(tail, tails[group, 0, column])

    @T.prim_func
    def copy_tails(a: A, b: B, a_tails: ATails, b_tails: BTails, offs: Offsets) -> None:
        with T.Kernel(T.ceildiv(T.max(M, N), _WIDTH), G, threads=256) as (n, group):
            start, length = _span(offs, group, K)
            rows = length % STEP
            if rows > 0:
                cut(a, a_tails, group, start + length - rows, rows, n * _WIDTH)
                cut(b, b_tails, group, start + length - rows, rows, n * _WIDTH)

    return copy_tails


def depth_program(variant: Variant, tile_m: int, tile_n: int) -> Program:
    """`c[g] = a[rows].T @ b[rows]`, for the rows of each group."""
    dtype = variant.dtype
    (G, M, N, K), (A, B, ATails, BTails, Offsets) = _depth_tensors(dtype)
    C = strided("c", dtype, G, M, N)

    @T.macro
    def load(x: Any, tails: Any, tile: Any, group: Any, row: Any, rows: Any, column: Any) -> None:
        if rows >= STEP:
            T.copy(x[row, column], tile)
        else:
            T.copy(tails[group, 0, column], tile)

    @T.prim_func
    def grouped_sums(a: A, b: B, a_tails: ATails, b_tails: BTails, offs: Offsets, c: C) -> None:
        with T.Kernel(T.ceildiv(M, tile_m), T.ceildiv(N, tile_n), G) as (m, n, group):
            a_tile = T.alloc_shared((STEP, tile_m), dtype)
            b_tile = T.alloc_shared((STEP, tile_n), dtype)
            acc = T.alloc_fragment((tile_m, tile_n), T.float32)
            start, length = _span(offs, group, K)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(length, STEP)):
                load(a, a_tails, a_tile, group, start + k * STEP, length - k * STEP, m * tile_m)
                load(b, b_tails, b_tile, group, start + k * STEP, length - k * STEP, n * tile_n)
                T.gemm(a_tile, b_tile, acc, transpose_A=True)
            T.copy(acc, c[group, m * tile_m, n * tile_n])

    return grouped_sums
