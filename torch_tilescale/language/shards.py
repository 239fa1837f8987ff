"""Which rank of a mesh holds each element of a tensor, and copies that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_tilescale.language import maths, operations
from torch_tilescale.language.buffers import Element, Tile
from torch_tilescale.language.builder import current, here
from torch_tilescale.language.parallel_loops import each_of
from torch_tilescale.language.remote import at_peer
from torch_tilescale.language.values import Value, plain, to_expr, to_index
from torch_tilescale.lowering.ir import peers, scalar
from torch_tilescale.lowering.ir.nodes import If, Region
from torch_tilescale.lowering.ir.scalar import Expr


@dataclass(frozen=True)
class Sharding:
    """The rank at column `x` and row `y` is `y * columns + x`. Each of `splits` is an axis, or "xy"
    for both, and the dimension that it cuts as torch.chunk does. They apply one after another."""

    columns: int
    rows: int
    splits: tuple[tuple[str, int], ...]

    def parts(self, axis: str) -> int:
        return {"x": self.columns, "y": self.rows, "xy": self.columns * self.rows}[axis]

    def shard_shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """The largest shard's."""
        parts = [1] * len(shape)
        for axis, dim in self.splits:
            parts[dim] *= self.parts(axis)
        pairs = zip(shape, parts, strict=True)
        return tuple(size if count == 1 else maths.ceildiv(size, count) for size, count in pairs)


@dataclass(frozen=True)
class Shard:
    """`tensor` is the part of a `whole` that the rank `me` holds, from its first element."""

    tensor: Tile
    whole: tuple[Any, ...]
    sharding: Sharding
    me: Any

    def locate(self, origin: Sequence[Expr], extents: Sequence[int]) -> tuple[Region, Expr]:
        """The region at the rank that holds its origin, and whether all of it is there."""
        indices: list[Any] = [Value(index) for index in origin]
        sizes, columns = list(self.whole), self.sharding.columns
        owner = {"x": self.me % columns, "y": self.me // columns}
        tests = []
        for axis, dim in self.sharding.splits:
            size, parts = plain(sizes[dim]), self.sharding.parts(axis)
            tests += [indices[dim] >= 0, indices[dim] < size]
            step = maths.max(maths.ceildiv(size, parts), 1)
            owner[axis], indices[dim] = indices[dim] // step, indices[dim] % step
            is_even = isinstance(size, int) and size % parts == 0
            sizes[dim] = step if is_even else maths.min(size - owner[axis] * step, step)
            tests.append(indices[dim] + extents[dim] <= sizes[dim])
        peer = owner["xy"] if "xy" in owner else owner["y"] * columns + owner["x"]
        if not scalar.same(to_index(self.me), peers.RANK):
            peer = maths.if_then_else(Value(to_index(peer)) == self.me, peers.HERE, peer)
        region = Region(self.tensor.buffer, tuple(map(to_index, indices)), tuple(extents))
        return at_peer(region, peer, "A mesh"), scalar.all_of(map(to_expr, tests))

    def copy(self, tile: Region, other: Region, loads: bool) -> None:
        """`tile` counts in the whole. One that crosses a shard's end goes element by element, a
        path that the compiler drops where it proves that none does."""
        builder = current()
        builder.emit(peers.GroupSize(self.sharding.parts("xy")))
        there, is_in_one = self.locate(tile.origin, tile.extents)
        with builder.block("branch") as at_once:
            operations.copy(*((there, other) if loads else (other, there)))
        with builder.block("branch") as apart:
            if tile.shape == other.shape:  # If not, the first copy says so.
                self._copy_elements(tile, other, loads)
        builder.emit(If(is_in_one, tuple(at_once.body), tuple(apart.body), where=here()))

    def _copy_elements(self, tile: Region, other: Region, loads: bool) -> None:
        builder = current()
        for at in each_of(tile.shape):
            there, exists = self.locate(tile.element(at), (1,) * len(tile.extents))
            far = Element(there.buffer, there.origin)
            near = Element(other.buffer, tuple(other.element(at)))
            if loads:
                near.store(maths.if_then_else(Value(exists), far, 0))
                continue
            with builder.block("branch") as store:
                far.store(near)
            builder.emit(If(exists, tuple(store.body), where=here()))
