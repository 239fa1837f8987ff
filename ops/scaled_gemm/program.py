"""The fp8 GEMM's tile program."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.ops.scaled_gemm.variant import BLOCK, Scaling, Variant
from torch_tilescale.ops.tensor_types import strided

_RUNS = Scaling(by_line=True, by_step=True)


def _scales(name: str, scaling: Scaling, lines: Any) -> Any:
    steps, blocks, pitch, stride = T.dynamic(
        f"{name}_steps, {name}_blocks, {name}_pitch, {name}_stride"
    )
    if scaling.by_line:
        return T.StridedTensor((steps, lines), (pitch, 1), T.float32)
    return T.StridedTensor((steps, blocks), (pitch, stride), T.float32)


@T.macro
def _lines(x: Any, step: Any, first: Any, count: int) -> Any:
    lines = T.alloc_shared(count, x.dtype)
    T.copy(x[step, first], lines)
    return lines


@T.macro
def _fetch(scales: Any, scaling: Scaling, step: Any, first: Any, count: int) -> Any:
    """The scales of a tile's lines, as a function of a block and a line of the tile."""
    if scaling.by_line:
        lines = _lines(scales, step, first, count)
        return lambda block, line: lines[line]
    last = scales.shape[1] - 1
    blocks = [scales[step, T.min((first + at) // BLOCK, last)] for at in range(0, count, BLOCK)]
    return lambda block, line: blocks[block]


@T.macro
def _for_rows(count: int, *factors: Callable[[Any], Any]) -> Any:
    """The product of what does not vary along a row. A thread holds few rows, so this is cheap."""
    of_row = T.alloc_fragment(count, T.float32)
    for i in T.Parallel(count):
        of_row[i] = functools.reduce(operator.mul, [factor(i) for factor in factors])
    return of_row


def _each(action: Callable[[int], None], count: int) -> None:
    """A `for` in a tile program would be a run-time loop."""
    for index in range(count):
        action(index)


def scaled_program(variant: Variant, tile_m: int, tile_n: int) -> Program:
    """`c = (a * scale_a) @ (b * scale_b).T + bias`."""
    M, N, K = T.dynamic("M, N, K")
    of_a, of_b = variant.scale_a, variant.scale_b
    # A wide tile is multiplied in parts, since registers could not hold a second one.
    width = min(tile_n, BLOCK)
    # In shared memory, these would take the last of the space that the widest tile's stores need.
    a_in_registers = of_a.by_line and not variant.promoted
    b_in_blocks = of_b.by_step and not of_b.by_line

    A, B = strided("a", variant.a_dtype, M, K), strided("b", variant.b_dtype, N, K)
    ScaleA, ScaleB = _scales("scale_a", of_a, M), _scales("scale_b", of_b, N)
    Bias = [strided("bias", variant.bias_dtype, 1, N)] if variant.bias_dtype else []
    C = strided("c", variant.out_dtype, M, N)

    @T.macro
    def promote(
        a_tile: Any, b_tile: Any, acc: Any, sums: Any, a_scales: Any, b_scales: Any, part: int
    ) -> None:
        left = part * width
        T.gemm(a_tile, b_tile[left : left + width, :], sums, transpose_B=True, clear_accum=True)
        factors = [lambda i: a_scales(0, i)] * of_a.by_step
        factors = factors + [lambda i: b_scales(part, 0)] * b_in_blocks
        of_row = _for_rows(tile_m, *factors) if factors else None
        for i, j in T.Parallel(tile_m, width):
            term = sums[i, j] * b_scales(part, left + j) if of_b == _RUNS else sums[i, j]
            acc[i, left + j] += term * of_row[i] if factors else term

    @T.prim_func
    def scaled_gemm(a: A, b: B, scale_a: ScaleA, scale_b: ScaleB, bias: Bias, c: C) -> None:
        with T.Kernel(T.ceildiv(M, tile_m), T.ceildiv(N, tile_n)) as (m, n):
            a_tile = T.alloc_shared((tile_m, BLOCK), a.dtype)
            b_tile = T.alloc_shared((tile_n, BLOCK), b.dtype)
            acc = T.alloc_fragment((tile_m, tile_n), T.float32)
            row, column = m * tile_m, n * tile_n
            of_row = _for_rows(tile_m, lambda i: scale_a[0, row + i]) if a_in_registers else None
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, BLOCK)):
                T.copy(a[row, k * BLOCK], a_tile)
                T.copy(b[column, k * BLOCK], b_tile)
                if variant.promoted:
                    sums = T.alloc_fragment((tile_m, width), T.float32)
                    a_scales = of_a.by_step and _fetch(scale_a, of_a, k, row, tile_m)
                    b_scales = of_b.by_step and _fetch(scale_b, of_b, k, column, tile_n)
                    add = functools.partial(promote, a_tile, b_tile, acc, sums, a_scales, b_scales)
                    _each(add, tile_n // width)
                else:
                    T.gemm(a_tile, b_tile, acc, transpose_B=True)
            of_rows = (
                (lambda block, i: of_row[i])
                if a_in_registers
                else not of_a.by_step and _fetch(scale_a, of_a, 0, row, tile_m)
            )
            of_columns = not of_b.by_step and _fetch(scale_b, of_b, 0, column, tile_n)
            added = _lines(bias[0], 0, column, tile_n) if bias else None
            for i, j in T.Parallel(tile_m, tile_n):
                value = acc[i, j] * of_columns(0, j) if of_columns else acc[i, j]
                value = value * of_rows(0, i) if of_rows else value
                acc[i, j] = value + added[j] if bias else value
            T.copy(acc, c[row, column])

    return scaled_gemm
