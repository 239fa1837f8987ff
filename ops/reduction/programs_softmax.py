"""Softmax and its logarithm, forward and backward."""

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.ops.reduction.programs_shared import LOG2_E, Block, Exponentials, Sizes
from torch_tilescale.ops.reduction.variant import Variant


def forward_program(variant: Variant, log: bool) -> Program:
    s, streams = Sizes(variant), variant.tiling.streams

    @T.prim_func
    def softmax(ruler: s.ruler, x: s.matrix("x"), scale: T.float32, out: s.matrix("out")) -> None:
        with s.kernel() as (number, group):
            block = Block(s, number, group, out)
            values = s.tile()
            terms = s.tile() if log else values
            (factor,) = s.row_values(1)
            s.spread(values)

            sums = Exponentials(block, scale)
            for step in range(block.steps):
                block.load(x, block.left(step), values)
                sums.add(values, block.left(step), terms)
            sums.finish()

            for i in T.Parallel(block.shape[0]):
                if log:
                    factor[i] = T.log(sums.total[i])
                elif streams or variant.tiling.cluster == 1:
                    factor[i] = 1 / sums.total[i]
                else:
                    factor[i] = sums.of(sums.own_peak[i], sums.peak[i]) / sums.total[i]
            for step in range(block.steps):
                left = block.left_going_back(step)
                if streams:
                    block.load(x, left, values)
                for i, j in T.Parallel(*block.shape):
                    if log:
                        values[i, j] = (values[i, j] - sums.peak[i]) * scale - factor[i]
                    elif streams:
                        values[i, j] = sums.of(values[i, j], sums.peak[i]) * factor[i]
                    else:
                        values[i, j] *= factor[i]
                block.store(values, out, left)

    return softmax


def backward_program(variant: Variant, log: bool) -> Program:
    s, streams = Sizes(variant), variant.tiling.streams

    @T.prim_func
    def softmax_backward(
        ruler: s.ruler,
        out: s.matrix("out"),
        grad: s.matrix("grad"),
        scale: T.float32,
        dx: s.matrix("dx"),
    ) -> None:
        with s.kernel() as (number, group):
            block = Block(s, number, group, dx)
            narrow_y, narrow_dy = s.tile(out.dtype), s.tile(grad.dtype)
            y, dy = s.tile(), s.tile()
            (total,) = s.row_values(1)
            s.spread(y)

            T.clear(total)
            for step in range(block.steps):
                block.load(grad, block.left(step), narrow_dy)
                if not (log and streams):
                    block.load(out, block.left(step), narrow_y)
                T.copy(narrow_dy, dy)
                if not log:
                    T.copy(narrow_y, y)
                    for i, j in T.Parallel(*block.shape):
                        dy[i, j] *= y[i, j]
                T.reduce_sum(dy, total, dim=1, clear=False)
            T.cluster_reduce(total, "sum")

            for step in range(block.steps):
                left = block.left_going_back(step)
                if streams:
                    block.load(grad, left, narrow_dy)
                    block.load(out, left, narrow_y)
                T.copy(narrow_dy, dy)
                T.copy(narrow_y, y)
                for i, j in T.Parallel(*block.shape):
                    if log:
                        y[i, j] = (dy[i, j] - T.exp2(y[i, j] * LOG2_E) * total[i]) * scale
                    else:
                        y[i, j] = (dy[i, j] - total[i]) * y[i, j] * scale
                block.store(y, dx, left)

    return softmax_backward
