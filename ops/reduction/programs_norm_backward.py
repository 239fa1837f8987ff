"""The gradients of RMS and layer normalization, from the statistics of the forward pass."""

from typing import Any

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.ops.reduction.programs_shared import Block, Sizes
from torch_tilescale.ops.reduction.variant import Variant


class _Gradient:
    """One tile of a backward pass. A row's `slope` and `level` are its sums of
    `weighted * normalized` and of `weighted`, which is `weight * grad`."""

    def __init__(self, sizes: Sizes, centered: bool) -> None:
        self._sizes, self._centered = sizes, centered
        self._allocate()

    @T.macro
    def _allocate(self) -> None:
        s = self._sizes
        xs, grads = s.tile(s.kinds["x"].dtype), s.tile(s.kinds["grad"].dtype)
        normalized, weighted, terms = s.tile(), s.tile(), s.tile()
        loaded_mean, loaded_spread, spread, slope, level = s.row_values(5)
        gains = s.column_values("weight")
        s.spread(normalized)
        self._loaded = xs, grads, loaded_mean, loaded_spread
        self.normalized, self.weighted, self.terms, self.gains = normalized, weighted, terms, gains
        self.spread, self.slope, self.level = spread, slope, level

    @T.macro
    def load(self, block: Block, left: Any, x: Any, grad: Any, statistics: Any) -> None:
        """Nothing waits for these until `normalize`."""
        xs, grads, mean, spread = self._loaded
        block.load(x, left, xs)
        block.load(grad, left, grads)
        for i in T.Parallel(block.shape[0]):
            mean[i] = statistics[block.group, block.top + i, 0]
            spread[i] = statistics[block.group, block.top + i, 1]

    @T.macro
    def normalize(self) -> None:
        """Leaves the plain gradient in `weighted`, until `weigh`."""
        xs, grads, mean, spread = self._loaded
        T.copy(xs, self.normalized)
        T.copy(grads, self.weighted)
        T.copy(spread, self.spread)
        for i, j in T.Parallel(*xs.shape):
            value = self.normalized[i, j]
            self.normalized[i, j] = (value - mean[i] if self._centered else value) * spread[i]

    @T.macro
    def weigh(self) -> None:
        if self._sizes.has("weight"):
            for i, j in T.Parallel(*self.weighted.shape):
                self.weighted[i, j] *= self.gains[j]

    @T.macro
    def add_up(self, clear: bool) -> None:
        for i, j in T.Parallel(*self.terms.shape):
            self.terms[i, j] = self.weighted[i, j] * self.normalized[i, j]
        T.reduce_sum(self.terms, self.slope, dim=1, clear=clear)
        if self._centered:
            T.reduce_sum(self.weighted, self.level, dim=1, clear=clear)

    def add_up_cluster(self) -> None:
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
            T.clear(tile.slope)
            T.clear(tile.level)
            for step in range(block.steps):
                tile.load(block, block.left(step), x, grad, statistics)
                if s.has("weight"):
                    T.copy(weight[block.left(step)], tile.gains)
                tile.normalize()
                tile.weigh()
                tile.add_up(clear=False)
            tile.add_up_cluster()
            for i in T.Parallel(block.shape[0]):
                if block.rank == 0:
                    sums[group, block.top + i, 0] = tile.slope[i]
                    sums[group, block.top + i, 1] = tile.level[i]

    return norm_row_sums


def gradients_program(variant: Variant, centered: bool) -> Program:
    """A block keeps its columns, and takes every `shares`-th tile of rows. It leaves its share of
    the weight's and the bias's gradients for `column_sums_program`."""
    s, tiling = Sizes(variant), variant.tiling
    assert tiling.streams == s.has("sums"), "only a cluster that holds a row can sum it"
    tiles = T.ceildiv(s.rows, tiling.rows)
    walks = s.has("weight_shares") or s.has("bias_shares")
    shares = T.dynamic("shares") if walks else tiles * s.groups

    def block_of(number: Any) -> Block:
        group, number = (number // tiles, number % tiles) if variant.grouped else (0, number)
        return Block(s, number * tiling.cluster, group)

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
        with s.kernel(strips, shares) as (strip, share):
            tile, left = _Gradient(s, centered), strip * tiling.columns
            carried, weight_sums, bias_sums = s.tile(grad_summed.dtype), s.tile(), s.tile()
            line = T.alloc_fragment(tiling.columns, T.float32)
            inverse_width = 1 / s.width

            if s.has("weight"):
                T.copy(weight[left], tile.gains)
            if s.has("weight_shares"):
                T.clear(weight_sums)
            if s.has("bias_shares"):
                T.clear(bias_sums)
            if walks:
                tile.load(block_of(share), left, x, grad, statistics)
            turns = T.ceildiv(tiles * s.groups - share, shares) if walks else 1
            for turn in range(turns):
                block = block_of(turn * shares + share)
                if not walks:
                    tile.load(block, left, x, grad, statistics)
                if s.has("grad_summed"):
                    block.load(grad_summed, left, carried)
                tile.normalize()
                if walks:
                    tile.load(block_of((turn + 1) * shares + share), left, x, grad, statistics)
                    for i, j in T.Parallel(*block.shape):
                        if s.has("weight_shares"):
                            weight_sums[i, j] += tile.weighted[i, j] * tile.normalized[i, j]
                        if s.has("bias_shares"):
                            bias_sums[i, j] += tile.weighted[i, j]
                tile.weigh()
                if s.has("sums"):
                    for i in T.Parallel(tiling.rows):
                        tile.slope[i] = sums[block.group, block.top + i, 0]
                        tile.level[i] = sums[block.group, block.top + i, 1]
                else:
                    tile.add_up(clear=True)
                    tile.add_up_cluster()
                for i, j in T.Parallel(*block.shape):
                    along = tile.normalized[i, j] * (tile.slope[i] * inverse_width)
                    value = tile.weighted[i, j] - along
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
