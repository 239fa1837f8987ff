"""Declaring tensors and on-chip buffers, and indexing them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_tilescale.language import values
from torch_tilescale.language.builder import current, here, mistake
from torch_tilescale.language.values import DType, Scalar, Value, to_expr, to_index
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.names import Names
from torch_tilescale.lowering.ir.nodes import Buffer, Region, Store
from torch_tilescale.lowering.ir.scalar import Expr, sym
from torch_tilescale.lowering.schedule.outline import Space

Shape = Sequence[int | Value] | int | Value

MAX_TILE_ELEMENTS = 1 << 18


def _dimensions(shape: Shape) -> tuple[int | Value, ...]:
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)


def dynamic(name: str, dtype: object = "int32") -> Any:
    """A size that is read from the tensors at each call. `"m, n"` gives a tuple of them."""
    if values.dtype(dtype) != "int32":
        raise mistake(f"A run-time size is an int32, and {name!r} asks for {dtype}.")
    sizes = tuple(Value(scalar.var(Names().fresh(part))) for part in name.replace(",", " ").split())
    return sizes[0] if len(sizes) == 1 else sizes


@dataclass(frozen=True, eq=False)
class TensorType:
    shape: tuple[int | Value, ...]
    strides: tuple[int | Value, ...]
    dtype: DType


def Tensor(shape: Shape, dtype: object = "float32") -> Any:
    """The annotation of a contiguous tensor in global memory."""
    sizes = _dimensions(shape)
    return StridedTensor(sizes, [math.prod(sizes[i + 1 :]) for i in range(len(sizes))], dtype)


def StridedTensor(shape: Shape, strides: Shape, dtype: object = "float32") -> Any:
    """The annotation of a tensor in global memory, with strides in elements."""
    sizes, steps = _dimensions(shape), _dimensions(strides)
    if len(sizes) != len(steps) or not sizes:
        raise mistake(f"A tensor has {len(sizes)} sizes and {len(steps)} strides.")
    if any(isinstance(n, int) and n < 0 for n in sizes + steps):
        raise mistake(f"A tensor has sizes {sizes} and strides {steps}; none may be negative.")
    return TensorType(sizes, steps, values.dtype(dtype))


class Element(Value):
    """`X[i, j]`: a value, and also the origin of a tile in a copy."""

    def __init__(self, buffer: Buffer, indices: tuple[Expr, ...]) -> None:
        super().__init__(buffer.load(*indices))
        self.buffer = buffer
        self.indices = indices


class Tile:
    """A buffer. It takes the name of the first variable that it is assigned to."""

    def __init__(
        self,
        shape: tuple[int | Value, ...],
        dtype: DType,
        space: Space,
        strides: tuple[int | Value, ...] = (),
    ) -> None:
        self.shape, self.dtype, self.strides = shape, dtype, strides
        self.hint: str | None = None
        self._space, self._where = space, here()

    @functools.cached_property
    def buffer(self) -> Buffer:
        builder = current()
        name = builder.names.fresh(self.hint or self._space)
        shape = tuple(map(to_index, self.shape))
        strides = tuple(map(to_expr, self.strides))
        buffer = Buffer(name, str(self.dtype), shape, self._space, strides, self._where)
        builder.buffers[name] = buffer
        return buffer

    @property
    def name(self) -> str:
        return self.buffer.name

    def __getitem__(self, key: Any) -> Any:
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) != len(self.shape):
            raise mistake(f"{self.name} has {len(self.shape)} dimensions, and got {len(keys)}.")
        if not any(isinstance(k, slice) for k in keys):
            return Element(self.buffer, tuple(map(to_index, keys)))
        origin, extents = zip(*map(self._span, keys, self.shape), strict=True)
        return Region(self.buffer, origin, extents)

    def _span(self, key: Any, size: int | Value) -> tuple[Expr, int]:
        if not isinstance(key, slice):
            return to_index(key), 1
        start = to_index(0 if key.start is None else key.start)
        stop = to_index(size if key.stop is None else key.stop)
        extent = scalar.as_int(sym.Analyzer().simplify(stop - start))
        if key.step not in (None, 1) or extent is None or extent < 1:
            raise mistake(f"A slice of {self.name} needs a constant, positive length and no step.")
        return start, extent

    def __setitem__(self, key: Any, value: Scalar) -> None:
        element = self[key]
        if not isinstance(element, Element):
            raise mistake("A slice cannot be assigned to.", "Use T.copy or T.fill.")
        current().emit(Store(self.buffer, element.indices, to_expr(value, self.dtype)))

    def __repr__(self) -> str:
        return f"the {self._space} buffer {self.hint or ''}{self.shape}"


class Variable(Value):
    """A scalar in each thread. Assigning to its name stores to it."""

    def __init__(self, dtype: DType) -> None:
        self.tile = Tile((1,), dtype, "local")
        self.initial: Scalar | None = None

    @property
    def expr(self) -> Expr:
        self.initialize()
        return self.tile.buffer.load(0)

    def initialize(self) -> None:
        initial, self.initial = self.initial, None
        if initial is not None:
            self.tile[0] = initial


def _allocate(shape: Shape, dtype: object, space: Space) -> Tile:
    sizes = _dimensions(shape)
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise mistake(f"A {space} buffer has shape {sizes}; it needs constant, positive sizes.")
    if math.prod(sizes) > MAX_TILE_ELEMENTS:
        raise mistake(f"A {space} buffer of shape {sizes} has over {MAX_TILE_ELEMENTS:,} elements.")
    return Tile(sizes, values.dtype(dtype), space)


def alloc_shared(shape: Shape, dtype: object) -> Tile:
    """An uninitialized tile in the block's shared memory."""
    return _allocate(shape, dtype, "shared")


def alloc_fragment(shape: Shape, dtype: object) -> Tile:
    """An uninitialized tile, spread over the threads' registers."""
    return _allocate(shape, dtype, "fragment")


def alloc_local(shape: Shape, dtype: object) -> Tile:
    """An uninitialized array in each thread."""
    return _allocate(shape, dtype, "local")


def alloc_var(dtype: object, init: "Scalar | None" = None) -> Any:
    """A mutable scalar in each thread."""
    variable = Variable(values.dtype(dtype))
    variable.initial = init
    return variable
