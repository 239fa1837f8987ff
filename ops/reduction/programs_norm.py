"""RMS and layer normalization.

`statistics` holds each row's mean, which is 0 unless `centered`, and its inverse deviation.
"""

from typing import Any

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.ops.reduction.programs_shared import Block, Sizes
from torch_tilescale.ops.reduction.variant import Variant


@T.macro
def _load_sum(block: Block, tensors: Any, left: Any, values: Any, first_sweep: bool) -> None:
    """`x + residual`, rounded as the stored sum is."""
    s, (x, residual, summed) = block.sizes, tensors
    if not s.has("residual"):
        block.load(x, left, values)
        return
    own, other, rounded = s.tile(x.dtype), s.tile(residual.dtype), s.tile(summed.dtype)
    block.load(x, left, own)
    block.load(residual, left, other)
    for i, j in T.Parallel(*block.shape):
        values[i, j] = T.float32(own[i, j]) + other[i, j]
    T.copy(values, rounded)
    T.copy(rounded, values)
    if first_sweep:
        block.store(rounded, summed, left)


def forward_program(variant: Variant, centered: bool) -> Program:
    s, streams = Sizes(variant), variant.tiling.streams
    # The mean's own rounding shows in float32, beside a small variance. The deviations' mean
    # measures it.
    corrected = centered and "float32" in (s.kinds["x"].dtype, s.kinds["out"].dtype)

    @T.prim_func
    def norm(
        ruler: s.ruler,
        x: s.matrix("x"),
        residual: s.matrix("residual"),
        weight: s.per_column("weight"),
        bias: s.per_column("bias"),
        eps: T.float32,
        out: s.matrix("out"),
        summed: s.matrix("summed"),
        statistics: s.per_row("statistics", 2),
    ) -> None:
        with s.kernel() as (number, group):
            block, inputs = Block(s, number, group, x), (x, residual, summed)
            values, squares = s.tile(), s.tile()
            mean, drift, spread = s.row_values(3)
            gains, offsets = s.column_values("weight"), s.column_values("bias")
            s.spread(values)

            T.clear(mean)
            T.clear(drift)
            T.clear(spread)
            if centered:
                for step in range(block.steps):
                    _load_sum(block, inputs, block.left(step), values, True)
                    T.reduce_sum(values, mean, dim=1, clear=False)
                T.cluster_reduce(mean, "sum")
                for i in T.Parallel(block.shape[0]):
                    mean[i] /= s.width

            for step in range(block.steps):
                left = block.left(step)
                if streams or not centered:
                    _load_sum(block, inputs, left, values, not centered)
                if centered:
                    for i, j in T.Parallel(*block.shape):
                        values[i, j] -= mean[i]
                    block.pad(values, left, lambda _: 0)
                if corrected:
                    T.reduce_sum(values, drift, dim=1, clear=False)
                for i, j in T.Parallel(*block.shape):
                    squares[i, j] = values[i, j] * values[i, j]
                T.reduce_sum(squares, spread, dim=1, clear=False)
            T.cluster_reduce([spread, drift] if corrected else spread, "sum")

            for i in T.Parallel(block.shape[0]):
                variance = spread[i] / s.width
                if corrected:
                    drift[i] /= s.width
                    variance = variance - drift[i] * drift[i]
                    variance = T.if_then_else(variance < 0, 0, variance)
                spread[i] = T.rsqrt(variance + eps)
                if block.rank == 0:
                    statistics[group, block.top + i, 0] = mean[i] + drift[i]
                    statistics[group, block.top + i, 1] = spread[i]

            for step in range(block.steps):
                left = block.left_going_back(step)
                if streams:
                    _load_sum(block, inputs, left, values, False)
                if s.has("weight"):
                    T.copy(weight[left], gains)
                for i, j in T.Parallel(*block.shape):
                    value = values[i, j] - mean[i] if streams else values[i, j]
                    value = (value - drift[i] if corrected else value) * spread[i]
                    values[i, j] = value * gains[j] if s.has("weight") else value
                if s.has("bias"):
                    T.copy(bias[left], offsets)
                    for i, j in T.Parallel(*block.shape):
                        values[i, j] += offsets[j]
                block.store(values, out, left)

    return norm
