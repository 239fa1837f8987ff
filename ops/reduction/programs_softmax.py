"""Softmax and its logarithm, forward and backward."""

from typing import Any

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.ops.reduction.programs_shared import LOG2_E, Block, Exponentials, Sizes
from torch_tilescale.ops.reduction.variant import Variant


class _Source:
    """Where a block's tiles come from: the tensor, or the shared memory that they are parked in."""

    def __init__(self, block: Block, x: Any) -> None:
        self._block, self._x = block, x
        self._parked: Any = None
        if block.sizes.tiling.parked:
            self._park()

    @T.macro
    def _park(self) -> None:
        rows, columns = self._block.shape
        parked = T.alloc_shared((rows, columns * self._block.steps), self._x.dtype)
        self._block.load(self._x, self._block.left(0), parked)
        self._parked = parked

    def load(self, step: Any, values: Any) -> None:
        if self._parked is None:
            self._block.load(self._x, self._block.left(step), values)
        else:
            T.copy(self._parked[0, step * values.shape[1]], values)


def forward_program(variant: Variant, log: bool) -> Program:
    s, tiling = Sizes(variant), variant.tiling
    keeps_terms = not (log or tiling.streams)

    @T.prim_func
    def softmax(ruler: s.ruler, x: s.matrix("x"), scale: T.float32, out: s.matrix("out")) -> None:
        with s.kernel() as (number, group):
            block, values = Block(s, number, group, out), s.tile()
            terms = s.tile() if log else values
            (factor,) = s.row_values(1)
            s.spread(values)
            source = _Source(block, x)

            sums = Exponentials(block, scale)
            for step in range(block.steps):
                source.load(step, values)
                sums.add(values, block.left(step), terms)
            sums.finish()

            for i in T.Parallel(block.shape[0]):
                if log:
                    factor[i] = T.log(sums.total[i])
                elif keeps_terms and tiling.cluster > 1:
                    factor[i] = sums.of(sums.own_peak[i], sums.peak[i]) / sums.total[i]
                else:
                    factor[i] = 1 / sums.total[i]
            for step in range(block.steps):
                if tiling.streams:
                    source.load(block.steps - 1 - step, values)
                for i, j in T.Parallel(*block.shape):
                    if log:
                        values[i, j] = (values[i, j] - sums.peak[i]) * scale - factor[i]
                    elif keeps_terms:
                        values[i, j] *= factor[i]
                    else:
                        values[i, j] = sums.of(values[i, j], sums.peak[i]) * factor[i]
                block.store(values, out, block.left_going_back(step))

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
