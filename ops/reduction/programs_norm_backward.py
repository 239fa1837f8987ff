"""The gradients of RMS and layer normalization, from the statistics of the forward pass."""

from typing import Any

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.ops.reduction.programs_shared import Block, Sizes
from torch_tilescale.ops.reduction.variant import Variant


class _Gradient:
    """One tile of a backward pass. A row's `slope` and `level` are its sums of
    `weight * grad * normalized` and of `weight * grad`."""

    def __init__(self, sizes: Sizes, centered: bool) -> None:
        self._sizes, self._centered = sizes, centered
        self._allocate()

    @T.macro
    def _allocate(self) -> None:
        s = self._sizes
        xs, dys, terms = s.tile(s.kinds["x"].dtype), s.tile(s.kinds["grad"].dtype), s.tile()
        mean, spread, slope, level = s.row_values(4)
        self.next_mean, self.next_spread = s.row_values(2)
        gains = s.column_values("weight")
        s.spread(terms)
        self.xs, self.dys, self.terms, self.gains = xs, dys, terms, gains
        self.mean, self.spread, self.slope, self.level = mean, spread, slope, level

    def normalized(self, i: Any, j: Any) -> Any:
        return (self.xs[i, j] - self.mean[i] if self._centered else self.xs[i, j]) * self.spread[i]

    def weighted(self, i: Any, j: Any) -> Any:
        return T.float32(self.dys[i, j]) * (self.gains[j] if self._sizes.has("weight") else 1)

    @T.macro
    def fetch(self, block: Block, statistics: Any) -> None:
        """Loads the statistics for the next `start`, so that other work can hide the wait."""
        for i in T.Parallel(block.shape[0]):
            self.next_mean[i] = statistics[block.group, block.top + i, 0]
            self.next_spread[i] = statistics[block.group, block.top + i, 1]

    @T.macro
    def start(self) -> None:
        T.copy(self.next_mean, self.mean)
        T.copy(self.next_spread, self.spread)
        T.clear(self.slope)
        T.clear(self.level)

    @T.macro
    def add_to_sums(self, block: Block) -> None:
        for i, j in T.Parallel(*block.shape):
            self.terms[i, j] = self.weighted(i, j) * self.normalized(i, j)
        T.reduce_sum(self.terms, self.slope, dim=1, clear=False)
        if self._centered:
            for i, j in T.Parallel(*block.shape):
                self.terms[i, j] = self.weighted(i, j)
            T.reduce_sum(self.terms, self.level, dim=1, clear=False)

    def finish_sums(self) -> None:
        T.cluster_reduce([self.slope, self.level] if self._centered else self.slope, "sum")


def row_sums_program(variant: Variant, centered: bool) -> Program:
    """The first of two passes, for rows that are too long for a cluster to hold."""
    s = Sizes(variant)

    @T.prim_func
    def norm_row_sums(
        ruler: s.ruler,
        x: s.matrix("x"),
        grad: s.matrix("grad"),
        weight: s.per_column("weight"),
        statistics: s.per_row("statistics", 2),
        sums: s.per_row("sums", 2),
    ) -> None:
        with s.kernel() as (number, group):
            block, tile = Block(s, number, group), _Gradient(s, centered)
            tile.fetch(block, statistics)
            tile.start()
            for step in range(block.steps):
                block.load(x, block.left(step), tile.xs)
                block.load(grad, block.left(step), tile.dys)
                if s.has("weight"):
                    T.copy(weight[block.left(step)], tile.gains)
                tile.add_to_sums(block)
            tile.finish_sums()
            for i in T.Parallel(block.shape[0]):
                if block.rank == 0:
                    sums[group, block.top + i, 0] = tile.slope[i]
                    sums[group, block.top + i, 1] = tile.level[i]

    return norm_row_sums


@T.macro
def _load(block: Block, tensor: Any, left: Any, tile: Any, ahead: bool) -> None:
    """With `ahead`, by way of a shared tile, which the loop's pipeline fills early."""
    if ahead:
        landing = T.alloc_shared(block.shape, tensor.dtype)
        block.load(tensor, left, landing)
        T.copy(landing, tile)
    else:
        block.load(tensor, left, tile)


def gradients_program(variant: Variant, centered: bool) -> Program:
    """A block keeps its columns, and takes every `shares`-th tile of rows. It leaves its share of
    the weight's and the bias's gradients for `column_sums_program`."""
    s, tiling = Sizes(variant), variant.tiling
    shares, shared_out = T.dynamic("shares"), s.has("weight_shares") or s.has("bias_shares")
    inputs = [s.kinds[name] for name in ("x", "grad", "grad_summed") if s.has(name)]
    whole_runs = all(kind.aligned for kind in inputs) and tiling.vector > 1
    stages = tiling.stages if shared_out and whole_runs else 0
    tiles = T.ceildiv(s.rows, tiling.rows)

    def block_of(number: Any) -> Block:
        return Block(s, number % tiles * tiling.cluster, number // tiles)

    @T.prim_func
    def norm_backward(
        ruler: s.ruler,
        x: s.matrix("x"),
        grad: s.matrix("grad"),
        grad_summed: s.matrix("grad_summed"),
        weight: s.per_column("weight"),
        statistics: s.per_row("statistics", 2),
        sums: s.per_row("sums", 2),
        dx: s.matrix("dx"),
        weight_shares: s.tensor("weight_shares", shares, s.width),
        bias_shares: s.tensor("bias_shares", shares, s.width),
    ) -> None:
        strips = T.ceildiv(s.width, tiling.columns) if s.has("sums") else 1
        with s.kernel(strips, shares if shared_out else tiles * s.groups) as (strip, share):
            tile, left = _Gradient(s, centered), strip * tiling.columns
            carried = s.tile(grad_summed.dtype)
            weight_sums, bias_sums = s.tile(), s.tile()
            line = T.alloc_fragment(tiling.columns, T.float32)
            inverse_width = 1 / s.width

            if s.has("weight"):
                T.copy(weight[left], tile.gains)
            if s.has("weight_shares"):
                T.clear(weight_sums)
            if s.has("bias_shares"):
                T.clear(bias_sums)
            step = shares if shared_out else 1
            turns = T.ceildiv(tiles * s.groups - share, step) if shared_out else 1
            tile.fetch(block_of(share), statistics)
            for turn in T.Pipelined(turns, num_stages=stages):
                block = block_of(turn * step + share)
                tile.start()
                if shared_out:
                    tile.fetch(block_of((turn + 1) * step + share), statistics)
                _load(block, x, left, tile.xs, stages > 0)
                _load(block, grad, left, tile.dys, stages > 0)
                if s.has("grad_summed"):
                    _load(block, grad_summed, left, carried, stages > 0)
                if s.has("sums"):
                    for i in T.Parallel(tiling.rows):
                        tile.slope[i] = sums[block.group, block.top + i, 0]
                        tile.level[i] = sums[block.group, block.top + i, 1]
                else:
                    tile.add_to_sums(block)
                    tile.finish_sums()
                for i, j in T.Parallel(*block.shape):
                    normalized = tile.normalized(i, j)
                    if s.has("weight_shares"):
                        weight_sums[i, j] += tile.dys[i, j] * normalized
                    if s.has("bias_shares"):
                        bias_sums[i, j] += tile.dys[i, j]
                    value = tile.weighted(i, j) - normalized * (tile.slope[i] * inverse_width)
                    value = value - tile.level[i] * inverse_width if centered else value
                    value = value * tile.spread[i]
                    tile.terms[i, j] = value + carried[i, j] if s.has("grad_summed") else value
                block.store(tile.terms, dx, left)

            if s.has("weight_shares"):
                T.reduce_sum(weight_sums, line, dim=0)
                T.copy(line, weight_shares[share, left])
            if s.has("bias_shares"):
                T.reduce_sum(bias_sums, line, dim=0)
                T.copy(line, bias_shares[share, left])

    return norm_backward


def column_sums_program(variant: Variant) -> Program:
    """Adds the blocks' shares in a fixed order. The tile's rows are the gradients' elements."""
    s, tiling = Sizes(variant), variant.tiling

    @T.macro
    def add_up(shares: Any, first: Any, result: Any) -> None:
        values = s.tile()
        (total,) = s.row_values(1)
        s.spread(values)
        T.clear(values)
        for top in range(0, s.rows, tiling.columns):
            for i, j in T.Parallel(tiling.rows, tiling.columns):
                values[i, j] += shares[0, top + j, first + i]
        T.reduce_sum(values, total, dim=1)
        for i in T.Parallel(tiling.rows):
            result[first + i] = total[i]

    @T.prim_func
    def norm_column_sums(
        ruler: s.ruler,
        weight_shares: s.matrix("weight_shares"),
        bias_shares: s.matrix("bias_shares"),
        d_weight: s.per_column("d_weight"),
        d_bias: s.per_column("d_bias"),
    ) -> None:
        count = s.has("d_weight") + s.has("d_bias")
        with s.kernel(T.ceildiv(s.width, tiling.rows), count) as (number, which):
            if s.has("d_weight") and which == 0:
                add_up(weight_shares, number * tiling.rows, d_weight)
            if s.has("d_bias") and which == count - 1:
                add_up(bias_shares, number * tiling.rows, d_bias)

    return norm_column_sums
