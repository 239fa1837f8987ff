"""What the compiler hands to the runtime: CUDA text and how to launch it, as plain values."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from torch_tilescale.lowering.errors import Location
from torch_tilescale.lowering.peer_arguments import PREFIX
from torch_tilescale.lowering.records import record
from torch_tilescale.lowering.schedule.model import WSSchedule
from torch_tilescale.lowering.sizes import Size
from torch_tilescale.lowering.source_lines import SourceLines

if TYPE_CHECKING:
    from torch_tilescale.lowering.schedule.choice import Choice

ALIGNMENT = 16

# Whether a kernel may start before the one before it ends, and prefetch its first tiles meanwhile.
DependentLaunch = Literal["off", "on", "prefetch"]


@record
@dataclass(frozen=True)
class TensorParam:
    """A tensor that the caller passes. A name in `shape` or `strides` binds that size.

    With `aligned`, the kernel relies on the address, and on every stride but the innermost,
    being a multiple of ALIGNMENT bytes. The stride of a dimension of one element never matters.
    """

    name: str
    dtype: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    aligned: bool
    written: bool


@record
@dataclass(frozen=True)
class ScalarParam:
    """A number that the caller passes."""

    name: str
    dtype: str


@record
@dataclass(frozen=True)
class PointerArg:
    tensor: str


@record
@dataclass(frozen=True)
class ScalarArg:
    """A ScalarParam, a size bound by a tensor, or a `value` that the host works out from those."""

    name: str
    dtype: str
    value: "Size | None" = None


@record
@dataclass(frozen=True)
class TensorMapArg:
    """A CUtensorMap over the whole tensor, by value. `box` is in torch's order, innermost last.
    With `to_tf32`, loads round float32 to TF32."""

    tensor: str
    box: tuple[int, ...]
    swizzle_bytes: int
    to_tf32: bool = False


@record
@dataclass(frozen=True)
class SharedBlock:
    name: str
    offset: int
    size: int


@record
@dataclass(frozen=True)
class KernelSpec:
    """One kernel. `params` are what a caller passes; `args` are what the CUDA function takes.

    The grid, the block and the cluster are one-dimensional, and `blocks` is a multiple of
    `cluster`. A kernel whose `schedule.grid.persistent` is set is right with any positive number
    of clusters, so launch no more than the GPU holds at once. `choice` is filled in for reports.
    `clustered_axes` pairs each extent of a T.ClusterKernel's grid with what must divide it.
    `lines` leads from `source` back to the tile program. A `dependent` kernel waits for the one
    before it by itself, so it may be started early. One that works with peers needs a group of
    from `ranks[0]` to `ranks[1]`, which agree on the `cell` of any sum. `foreign` are the lines
    that import or call CUDA text.
    """

    name: str
    source: str
    arch: str
    params: tuple[TensorParam | ScalarParam, ...]
    args: tuple[PointerArg | ScalarArg | TensorMapArg, ...]
    blocks: Size
    threads: int
    cluster: int
    shared_bytes: int
    shared: tuple[SharedBlock, ...]
    schedule: WSSchedule
    choice: "Choice | None" = None
    clustered_axes: tuple[tuple[Size, int], ...] = ()
    lines: SourceLines = ()
    dependent: bool = False
    ranks: tuple[int, int] | None = None
    foreign: tuple[Location, ...] = ()
    cell: tuple[int, int] | None = None

    @property
    def peer_arguments(self) -> list[str]:
        return [a.name for a in self.args if isinstance(a, ScalarArg) and a.name.startswith(PREFIX)]
