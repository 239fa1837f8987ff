"""The facts that are compiled into a row kernel."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch_tilescale.lowering.machine import H100, Machine
from torch_tilescale.ops.reduction.tiling import Tiling

# An empty tensor that every program takes. Its length is the number of runs in a row, which tells
# the compiler that no run is cut by the row's end.
RULER = "ruler"


class Kind(NamedTuple):
    """A tensor's type, whether its last stride is 1, and whether its rows start on 16 bytes."""

    dtype: str
    packed: bool
    aligned: bool


@dataclass(frozen=True)
class Variant:
    """`program` is "module.function", for `programs_<module>.<function>_program`, which takes
    `options`. `tensors` leaves out the parameters that are absent."""

    program: str
    options: tuple[object, ...]
    tiling: Tiling
    grouped: bool  # Whether the rows need two strides.
    tensors: tuple[tuple[str, Kind], ...]
    machine: Machine = field(default=H100, repr=False)
