"""The programs that give one number for each row: cross-entropy, and the plain reductions.

Cross-entropy's `statistics` are each row's peak, its total of exponentials, and its mass: the sum
over the classes of the smoothed target times the class's weight.
"""

from typing import Any

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.ops.reduction.programs_shared import (
    INFINITY,
    LOG2_E,
    Block,
    Exponentials,
    Sizes,
)
from torch_tilescale.ops.reduction.variant import Variant


def reduce_program(variant: Variant, kind: str) -> Program:
    s = Sizes(variant)

    @T.prim_func
    def reduce_rows(
        ruler: s.ruler,
        x: s.matrix("x"),
        offset: T.int32,
        scale: T.float32,
        out: s.per_row("out"),
        unrounded: s.per_row("unrounded"),
    ) -> None:
        with s.kernel() as (number, group):
            block, values = Block(s, number, group, x, offset), s.tile()
            (result,) = s.row_values(1)
            s.spread(values)

            if kind == "logsumexp":
                sums = Exponentials(block, scale, bounded=True)
                for step in range(block.steps):
                    block.load(x, block.left(step), values)
                    sums.add(values, block.left(step), values)
                sums.finish()
                for i in T.Parallel(block.shape[0]):
                    peak = T.if_then_else(sums.total[i] == 0, 0, sums.peak[i])
                    result[i] = peak * scale + T.log(sums.total[i])
            elif kind == "amax":
                T.fill(result, -INFINITY)
                for step in range(block.steps):
                    block.load(x, block.left(step), values)
                    block.pad(values, block.left(step), lambda _: -INFINITY)
                    T.reduce_max(values, result, dim=1, clear=False, nan_propagate=True)
                T.cluster_reduce(result, "max", nan_propagate=True)
                for i in T.Parallel(block.shape[0]):
                    result[i] *= scale
            else:
                T.clear(result)
                for step in range(block.steps):
                    block.load(x, block.left(step), values)
                    T.reduce_sum(values, result, dim=1, clear=False)
                T.cluster_reduce(result, "sum")
                for i in T.Parallel(block.shape[0]):
                    result[i] = (result[i] / s.width if kind == "mean" else result[i]) * scale

            for i in T.Parallel(block.shape[0]):
                if block.rank == 0:
                    out[group, block.top + i] = result[i]
                    unrounded[group, block.top + i] = result[i]

    return reduce_rows


def _share(s: Sizes, weight: Any, label: Any, ignored: Any) -> Any:
    """What a row counts for in the mean."""
    return T.if_then_else(label == ignored, 0.0, T.float32(weight[label] if s.has("weight") else 1))


def _widening(weights: Any, old_peak: Any, peak: Any) -> Any:
    """What a higher peak adds to a weighted sum of the gaps below it."""
    return T.if_then_else(weights == 0, 0, weights * (peak - old_peak))


def forward_program(variant: Variant, smooth: bool) -> Program:
    """Gives each row's `loss`, or for `total_program` to add up, its loss and share in `parts`.

    Smoothing sums the logits' gaps below the peak, so that no large terms have to cancel.
    """
    s = Sizes(variant)

    @T.prim_func
    def cross_entropy(
        ruler: s.ruler,
        x: s.matrix("x"),
        target: s.per_row("target"),
        weight: s.per_column("weight"),
        offset: T.int32,
        scale: T.float32,
        ignored: T.int64,
        smoothing: T.float32,
        loss: s.per_row("loss"),
        parts: s.per_row("parts", 2),
        statistics: s.per_row("statistics", 3),
    ) -> None:
        with s.kernel() as (number, group):
            block, values, terms = Block(s, number, group, x, offset), s.tile(), s.tile()
            labels = T.alloc_fragment(block.shape[0], T.int64)
            picked = T.alloc_fragment(block.shape[0], x.dtype)
            gaps, weights, old_peak = s.row_values(3)
            gains = s.column_values("weight")
            s.spread(values)

            for i in T.Parallel(block.shape[0]):
                labels[i] = target[group, block.top + i]
                if smooth:
                    gaps[i] = 0
                    weights[i] = 0

            sums = Exponentials(block, scale)
            for step in range(block.steps):
                left = block.left(step)
                block.load(x, left, values)
                for i in T.Parallel(block.shape[0]):  # Its wait for the label hides behind that.
                    picked[i] = x[group, block.top + i, labels[i]]
                if smooth:
                    T.copy(sums.own_peak, old_peak)
                sums.add(values, left, terms)
                if smooth:
                    for i in T.Parallel(block.shape[0]):
                        gaps[i] += _widening(weights[i], old_peak[i], sums.own_peak[i])
                        if not s.has("weight"):
                            weights[i] += block.columns_inside(left)
                    if s.has("weight"):
                        T.copy(weight[left], gains)
                        for i, j in T.Parallel(*block.shape):
                            terms[i, j] = gains[j]
                        T.reduce_sum(terms, weights, dim=1, clear=False)
                    for i, j in T.Parallel(*block.shape):
                        gap = sums.own_peak[i] - values[i, j]
                        terms[i, j] = gap * gains[j] if s.has("weight") else gap
                    block.pad(terms, left, lambda _: 0)
                    T.reduce_sum(terms, gaps, dim=1, clear=False)
            sums.finish()
            if smooth:
                for i in T.Parallel(block.shape[0]):
                    gaps[i] += _widening(weights[i], sums.own_peak[i], sums.peak[i])
                T.cluster_reduce([gaps, weights], "sum")

            for i in T.Parallel(block.shape[0]):
                row, label, peak = block.top + i, labels[i], sums.peak[i]
                if (block.rank == 0) & (row < s.rows):
                    T.device_assert(
                        (label == ignored) | ((label >= 0) & (label < s.width)),
                        "cross_entropy: a target is out of range; each must be ignore_index, or "
                        "from 0 to the number of classes less one",
                    )
                    share, log_total = _share(s, weight, label, ignored), T.log(sums.total[i])
                    value = share * ((peak - picked[i]) * scale + log_total)
                    mass = share
                    if smooth:
                        each = smoothing / s.width
                        everyone = weights[i] * log_total + gaps[i] * scale
                        value = (1 - smoothing) * value + each * everyone
                        mass = (1 - smoothing) * share + each * weights[i]
                    value = T.if_then_else(label == ignored, 0, value)
                    if s.has("loss"):
                        loss[group, row] = value
                    else:
                        parts[group, row, 0] = value
                        parts[group, row, 1] = share
                    statistics[group, row, 0] = peak
                    statistics[group, row, 1] = sums.total[i]
                    statistics[group, row, 2] = mass

    return cross_entropy


def total_program(variant: Variant) -> Program:
    """Adds the rows' losses in a fixed order. Given a `divisor` to fill, it takes their mean."""
    s = Sizes(variant)

    @T.prim_func
    def cross_entropy_total(
        ruler: s.ruler,
        parts: s.matrix("parts"),
        loss: s.tensor("loss", 1),
        divisor: s.tensor("divisor", 1),
    ) -> None:
        with s.kernel(1) as number:
            block, losses, shares = Block(s, number, 0), s.tile(), s.tile()
            total, count = s.row_values(2)
            s.spread(losses)

            T.clear(losses)
            T.clear(shares)
            for top in range(block.left(0), s.rows, block.stride):
                for i, j in T.Parallel(*block.shape):
                    losses[i, j] += parts[0, top + j, 0]
                    shares[i, j] += parts[0, top + j, 1]
            T.reduce_sum(losses, total, dim=1)
            T.reduce_sum(shares, count, dim=1)
            T.cluster_reduce([total, count], "sum")
            for i in T.Parallel(1):
                if block.rank == 0:
                    loss[i] = total[i] / count[i] if s.has("divisor") else total[i]
                    if s.has("divisor"):
                        divisor[i] = count[i]

    return cross_entropy_total


def backward_program(variant: Variant, smooth: bool) -> Program:
    """It reduces nothing, so each tile of a row has a block of its own. With no `x`, it works in
    place."""
    s, tiling = Sizes(variant), variant.tiling

    @T.prim_func
    def cross_entropy_backward(
        ruler: s.ruler,
        x: s.matrix("x"),
        target: s.per_row("target"),
        weight: s.per_column("weight"),
        statistics: s.per_row("statistics", 3),
        grad: s.per_row("grad"),
        divisor: s.tensor("divisor", 1),
        scale: T.float32,
        ignored: T.int64,
        smoothing: T.float32,
        dx: s.matrix("dx"),
    ) -> None:
        steps = T.ceildiv(s.width + (tiling.vector - 1) * tiling.shifted, tiling.columns)
        with s.kernel(steps, T.ceildiv(s.rows, tiling.rows), s.groups) as (step, number, group):
            block, values = Block(s, number, group, dx), s.tile()
            left, gains = block.left(step), s.column_values("weight")
            labels = T.alloc_fragment(tiling.rows, T.int64)
            flows = T.alloc_fragment(tiling.rows, grad.dtype)
            peak, total, mass, count = s.row_values(4)
            factor, pull, even_pull = s.row_values(3)
            place = T.alloc_fragment(tiling.rows, T.int32)
            s.spread(values)

            for i in T.Parallel(tiling.rows):
                row = block.top + i
                labels[i] = target[group, row]
                flows[i] = grad[group, row]
                peak[i] = statistics[group, row, 0]
                total[i] = statistics[group, row, 1]
                mass[i] = statistics[group, row, 2]
                count[i] = divisor[0] if s.has("divisor") else 1
            block.load(x if s.has("x") else dx, left, values)
            if smooth and s.has("weight"):
                T.copy(weight[left], gains)
            for i in T.Parallel(tiling.rows):
                flow = T.if_then_else(labels[i] == ignored, 0, flows[i] * scale / count[i])
                factor[i] = flow * mass[i] / total[i]
                pull[i] = flow * (1 - smoothing) * _share(s, weight, labels[i], ignored)
                even_pull[i] = flow * smoothing / s.width
                place[i] = labels[i] - left
            for i, j in T.Parallel(*block.shape):
                value = T.exp2((values[i, j] - peak[i]) * (scale * LOG2_E)) * factor[i]
                if smooth:
                    value = value - even_pull[i] * (gains[j] if s.has("weight") else 1)
                values[i, j] = T.if_then_else(place[i] == j, value - pull[i], value)
            block.store(values, dx, left)

    return cross_entropy_backward
