"""A traced function's parameters, and the run-time sizes that they give."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch_tilescale.language.buffers import TensorType, Tile
from torch_tilescale.language.builder import Builder
from torch_tilescale.language.values import DType, Value
from torch_tilescale.lowering.dtypes import FP8
from torch_tilescale.lowering.errors import Location, ProgramError
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.scalar import Expr, Var


def flat(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        yield from flat(item) if isinstance(item, (tuple, list)) else (item,)


def run_time_entries(tensors: Iterable[TensorType | Tile]) -> list[Expr]:
    return [n.expr for t in tensors for n in t.shape + t.strides if isinstance(n, Value)]


class Parameters:
    """`sizes` are those that a tensor gives, and `numbers` the scalars that a caller passes."""

    def __init__(self, builder: Builder, where: Location) -> None:
        self._builder, self.where = builder, where
        self.sizes: dict[Var, None] = {}
        self.numbers: dict[Var, None] = {}

    def name_sizes(self, kinds: Iterable[object]) -> None:
        tensors = (kind for kind in flat(kinds) if isinstance(kind, TensorType))
        for size in run_time_entries(tensors):
            if not isinstance(size, scalar.tirx.Var) or size in self.sizes or size in self.numbers:
                continue
            if self._builder.names.fresh(size.name) != size.name:
                raise ProgramError(
                    f"Two different run-time sizes are named {size.name}.",
                    self.where,
                    details="Call T.dynamic once, and use its result in each annotation.",
                )
            self.sizes[size] = None

    def declare(self, name: str, kind: Any) -> Any:
        """What the function's body gets for a parameter with this annotation."""
        self.name_sizes([kind])
        if isinstance(kind, (tuple, list)):
            fields = getattr(kind, "_fields", None)
            names = fields or [f"{name}{index}" for index in range(len(kind))]
            group = tuple(self.declare(n, k) for n, k in zip(names, kind, strict=True))
            return type(kind)(*group) if fields else group
        if isinstance(kind, DType):
            if kind in FP8:
                problem = f"The number {name} is {kind}; pass it as T.float32."
                raise ProgramError(problem, self.where)
            number = self._builder.variable(name, str(kind))
            self.numbers[number] = None
            return Value(number)
        if not isinstance(kind, TensorType):
            raise ProgramError(
                f"The parameter {name} needs an annotation: T.Tensor(shape, dtype) or a type such "
                "as T.float32.",
                self.where,
            )
        tile = Tile(kind.shape, kind.dtype, "global", kind.strides)
        tile.hint, tile.kind = name, kind
        _ = tile.buffer  # Takes its name before anything in the body can.
        return tile
