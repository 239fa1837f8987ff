"""What the row programs share: their tensors' types, a block's tile, and a sum of exponentials.

A program sees each operand as groups of rows. It makes one sweep along its rows for each
reduction, and one for the result. Where the blocks hold a whole row, a sweep is a single step and
only the first one loads.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import torch_tilescale.language as T
from torch_tilescale.ops.reduction.variant import Variant

INFINITY = math.inf
LARGEST = float(np.finfo(np.float32).max)
LOG2_E = math.log2(math.e)


class Sizes:
    """The run-time sizes of one program, and the annotations of its tensors."""

    def __init__(self, variant: Variant) -> None:
        self.tiling, self.kinds = variant.tiling, dict(variant.tensors)
        self.rows, runs = T.dynamic("rows, runs")
        self.groups = T.dynamic("groups") if variant.grouped else 1
        self.width = runs * self.tiling.unit if self.tiling.unit > 1 else runs
        self.ruler = T.Tensor((runs, 0))

    def has(self, name: str) -> bool:
        return name in self.kinds

    def tensor(self, name: str, *shape: Any) -> Any:
        if not self.has(name):
            return T.Tensor(0)
        strides = [T.dynamic(f"{name}_stride{dim}") for dim in range(len(shape))]
        kind = self.kinds[name]
        return T.StridedTensor(
            shape, [*strides[:-1], 1 if kind.packed else strides[-1]], kind.dtype
        )

    def matrix(self, name: str) -> Any:
        return self.tensor(name, self.groups, self.rows, self.width)

    def per_row(self, name: str, *count: int) -> Any:
        return self.tensor(name, self.groups, self.rows, *count)

    def per_column(self, name: str) -> Any:
        return self.tensor(name, self.width)

    def kernel(self, *grid: Any) -> Any:
        """By default, a cluster for each tile of rows in each group."""
        first, *rest = grid or (T.ceildiv(self.rows, self.tiling.rows), self.groups)
        cluster, threads = self.tiling.cluster, self.tiling.threads
        return T.ClusterKernel(first * cluster, *rest, cluster_dims=cluster, threads=threads)

    def tile(self, dtype: str = "float32") -> Any:
        shape = self.tiling.rows, self.tiling.columns
        return T.alloc_fragment(shape, dtype)

    def spread(self, *tiles: Any) -> None:
        layout = T.Fragment(tiles[0].shape, forward_fn=self.tiling.place)
        T.annotate_layout(dict.fromkeys(tiles, layout))
        T.annotate_min_blocks_per_sm(self.tiling.resident)

    def row_values(self, count: int) -> Any:
        return (T.alloc_fragment(self.tiling.rows, T.float32) for _ in range(count))

    def column_values(self, name: str) -> Any:
        dtype = self.kinds[name].dtype if self.has(name) else T.float32
        return T.alloc_fragment(self.tiling.columns, dtype)


class Block:
    """Where one block's tile lies. A shifted tile suits `x`, which starts `offset` elements past a
    16-byte boundary."""

    def __init__(self, sizes: Sizes, number: Any, group: Any, x: Any = None, offset: Any = 0):
        tiling = sizes.tiling
        self.sizes, self.shape = sizes, (tiling.rows, tiling.columns)
        group = 0 if isinstance(sizes.groups, int) else group
        self.group, self.top = group, number // tiling.cluster * tiling.rows
        self.rank, self.shift = number % tiling.cluster, 0
        if tiling.shifted:
            terms = zip((group, self.top), x.strides, strict=False)
            start = sum(i % tiling.vector * (stride % tiling.vector) for i, stride in terms)
            self.shift = (offset + start) % tiling.vector
        self._start = self.rank * tiling.columns * (tiling.parked or 1) - self.shift
        self.stride = tiling.columns * (1 if tiling.parked else tiling.cluster)
        self.steps = tiling.parked or 1
        if tiling.streams and not tiling.parked:
            self.steps = T.ceildiv(sizes.width + self.shift, self.stride)

    def left(self, step: Any) -> Any:
        return step * self.stride + self._start

    def left_going_back(self, step: Any) -> Any:
        """The end of a row is the likeliest to be still in L2."""
        return self.left(self.steps - 1 - step)

    def columns_inside(self, left: Any) -> Any:
        """How many of the tile's columns lie in the row."""
        return T.max(T.min(left + self.shape[1], self.sizes.width) - T.max(left, 0), 0)

    def load(self, tensor: Any, left: Any, tile: Any) -> None:
        T.copy(tensor[self.group, self.top, left], tile, disable_tma=True)

    def store(self, tile: Any, tensor: Any, left: Any) -> None:
        T.copy(tile, tensor[self.group, self.top, left], disable_tma=True)

    @T.macro
    def pad(self, tile: Any, left: Any, value: Callable[[Any], Any]) -> None:
        """Sets the places that lie outside row `i` to `value(i)`."""
        tiling = self.sizes.tiling
        if tiling.shifted:
            before = T.max(-left, 0) % tiling.vector  # Plainly within one run.
            for i, j in T.Parallel(*self.shape):
                tile[i, j] = T.if_then_else(before <= j, tile[i, j], value(i))
        for i, j in T.Parallel(*self.shape):
            tile[i, j] = T.if_then_else(left + j < self.sizes.width, tile[i, j], value(i))


class Exponentials:
    """Each row's `peak`, and its `total` of exp(scale * (x - peak)), gathered a tile at a time.

    The peak is subtracted before scaling, which is exact however large it is. It is never -inf,
    so that a stretch of -inf adds 0 and not NaN. With `bounded` it is never inf either.
    """

    def __init__(self, block: Block, scale: Any, bounded: bool = False) -> None:
        self._block, self._rate, self._bounded = block, scale * LOG2_E, bounded
        self._start()

    @T.macro
    def _start(self) -> None:
        peak, total, own_peak = self._block.sizes.row_values(3)
        self.peak, self.total, self.own_peak = peak, total, own_peak
        T.fill(own_peak, -LARGEST)
        T.clear(total)

    def of(self, value: Any, peak: Any) -> Any:
        return T.exp2((value - peak) * self._rate)

    @T.macro
    def add(self, values: Any, left: Any, terms: Any) -> None:
        """Leaves in `terms`, which may be `values`, the exponentials relative to `own_peak`."""
        block, peak, total, own_peak = self._block, self.peak, self.total, self.own_peak
        block.pad(values, left, lambda _: -INFINITY)
        T.reduce_max(values, peak, dim=1)
        for i in T.Parallel(block.shape[0]):
            highest = T.max(peak[i], own_peak[i])
            highest = T.min(highest, LARGEST) if self._bounded else highest
            if block.sizes.tiling.streams:
                total[i] *= self.of(own_peak[i], highest)
            own_peak[i] = highest
        for i, j in T.Parallel(*block.shape):
            terms[i, j] = self.of(values[i, j], own_peak[i])
        T.reduce_sum(terms, total, dim=1, clear=False)

    @T.macro
    def finish(self) -> None:
        peak, total, own_peak = self.peak, self.total, self.own_peak
        T.copy(own_peak, peak)
        if self._block.sizes.tiling.cluster > 1:
            T.cluster_reduce(peak, "max")
            for i in T.Parallel(self._block.shape[0]):
                total[i] *= self.of(own_peak[i], peak[i])
            T.cluster_reduce(total, "sum")
