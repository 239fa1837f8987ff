"""The statements of a tile program, and the lower-level ones that passes turn them into."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias

from torch_tilescale.lowering.dtypes import BYTES
from torch_tilescale.lowering.errors import Location
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.scalar import Expr, Var, tirx
from torch_tilescale.lowering.launch import DependentLaunch, SharedBlock, TensorMapArg
from torch_tilescale.lowering.layout.fragment import FragmentLayout
from torch_tilescale.lowering.layout.shared import SharedLayout
from torch_tilescale.lowering.machine import H100, MACHINES, MMA_DEPTH_BYTES, Machine
from torch_tilescale.lowering.schedule.model import WSSchedule
from torch_tilescale.lowering.schedule.outline import Space
from torch_tilescale.lowering.schedule.plan import Plan
from torch_tilescale.lowering.sizes import Size

if TYPE_CHECKING:
    from torch_tilescale.lowering.ir.peers import PeerUse
    from torch_tilescale.lowering.passes.exchanges import Exchanges

Engine = Literal["tma", "cp_async", "sync"]
# A NaN loses to a number in "max" and "min", and wins in their other forms.
Operator = Literal["sum", "max", "min", "max_or_nan", "min_or_nan", "and", "or", "xor"]
Order = Literal["relaxed", "acquire", "release", "acq_rel", "seq_cst"]
# The primitive that reads a TryCancel's answer.
CANCELLED_BLOCK = "cancelled_block"


@dataclass(frozen=True, eq=False)
class Buffer:
    """Names are unique in a program; the compiler's own hold a dot, which a user's cannot.
    Only a global buffer has strides or run-time sizes."""

    name: str
    dtype: str
    shape: tuple[Expr, ...]
    space: Space
    strides: tuple[Expr, ...] = ()
    where: Location | None = None

    @functools.cached_property
    def extents(self) -> tuple[int, ...]:
        return tuple(int(scalar.lift(size).value) for size in self.shape)

    @property
    def element_bytes(self) -> int:
        return BYTES[self.dtype]

    @functools.cached_property
    def shared_layout(self) -> SharedLayout:
        return SharedLayout.for_tile(self.extents, self.element_bytes)

    @functools.cached_property
    def _handle(self) -> Var:
        return tirx.decl_buffer((1,) * len(self.shape), self.dtype, self.name, layout=None)

    def load(self, *indices: Expr | int) -> Expr:
        return tirx.BufferLoad(self._handle, [scalar.lift(index) for index in indices])

    def address(self, *indices: Expr | int) -> Expr:
        return tirx.address_of(self.load(*indices))

    def whole(self) -> "Region":
        return Region(self, (scalar.const(0),) * len(self.shape), self.extents)


@dataclass(frozen=True, eq=False)
class Region:
    buffer: Buffer
    origin: tuple[Expr, ...]
    extents: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents, without the dimensions of one element."""
        return tuple(extent for extent in self.extents if extent != 1)

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def is_whole(self) -> bool:
        at_start = all(scalar.as_int(start) == 0 for start in self.origin)
        return self.buffer.space != "global" and at_start and self.extents == self.buffer.extents

    def element(self, indices: Sequence[Expr | int]) -> list[Expr]:
        """The buffer's indices for a position in `shape`."""
        rest = iter(indices)
        pairs = zip(self.origin, self.extents, strict=True)
        return [start if extent == 1 else start + next(rest) for start, extent in pairs]


@dataclass(frozen=True, eq=False, kw_only=True)
class Stmt:
    """`id` is the name by which a schedule places the statement."""

    where: Location | None = None
    id: str | None = None


Body: TypeAlias = tuple[Stmt, ...]


@dataclass(frozen=True, eq=False)
class Let(Stmt):
    """`within` is a range that the value is known to lie in, both ends included."""

    var: Var
    value: Expr
    within: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    """With `atomic`, the value is added to the element."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    atomic: bool = False


@dataclass(frozen=True, eq=False)
class Copy(Stmt):
    """`prefer` is the user's demand; `engine` is the best that the copy is allowed to use.
    With `atomic`, the elements are added to `dst`'s. The ranks in `mask` all get the tile that
    the lowest of them names. Only the first `valid_rows` rows are stored, if it is given.
    With `to_tf32`, TMA rounds what it loads."""

    src: Region
    dst: Region
    prefer: Engine | None = None
    engine: Engine = "tma"
    atomic: bool = False
    mask: int | None = None
    valid_rows: Expr | None = None
    to_tf32: bool = False


@dataclass(frozen=True, eq=False)
class Fill(Stmt):
    dst: Region
    value: Expr


@dataclass(frozen=True, eq=False)
class Scan(Stmt):
    """`dim` counts in the regions' `shape`. None stands for a dimension of one element."""

    src: Region
    dst: Region
    operator: Literal["sum", "max"]
    dim: int | None
    reverse: bool


@dataclass(frozen=True, eq=False)
class Reduce(Stmt):
    """Combines `src`, or its `absolute` values, along `dim`; unless `clear`, with `dst`'s too."""

    src: Region
    dst: Region
    operator: Operator
    dim: int
    clear: bool
    absolute: bool = False


@dataclass(frozen=True, eq=False)
class ClusterReduce(Stmt):
    """Combines each fragment, in place, with its namesakes in the cluster's other blocks."""

    fragments: tuple[Buffer, ...]
    operators: tuple[Operator, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Signalling(Stmt):
    """Synchronization that the program writes itself. Others may use the `exposed` buffers at
    any such statement, so each counts as reading and writing them all."""

    exposed: tuple[Buffer, ...] = ()


@dataclass(frozen=True, eq=False)
class ClusterBarrier(Signalling):
    arrives: bool
    waits: bool
    relaxed: bool = False


@dataclass(frozen=True, eq=False)
class Signal(Signalling):
    """Each thread arrives on an mbarrier, its own block's or `rank`'s, or expects `bytes` on it."""

    barrier: Region
    arrives: bool
    bytes: Expr | None = None
    rank: Expr | None = None


@dataclass(frozen=True, eq=False)
class Await(Signalling):
    barrier: Region
    parity: Expr


@dataclass(frozen=True, eq=False)
class RemoteCopy(Signalling):
    """`dst` and `barrier`, which gets one arrival when the tile is there, are block `rank`'s."""

    src: Region
    dst: Region
    rank: Expr
    barrier: Region | None = None


@dataclass(frozen=True, eq=False)
class Multicast(Signalling):
    """The ranks in `mask` wait on `barrier` for a tile that the lowest of them loads by TMA."""

    src: Region
    dst: Region
    mask: int
    barrier: Region


@dataclass(frozen=True, eq=False)
class AsyncLoad(Signalling):
    """A TMA load that counts its bytes on `barrier`. If `alone`, one thread reaches it."""

    src: Region
    dst: Region
    barrier: Region
    alone: bool = False


@dataclass(frozen=True, eq=False)
class Meeting(Signalling):
    """The roles of a program that is specialized by hand all wait for each other."""


@dataclass(frozen=True, eq=False)
class TryCancel(Signalling):
    """Asks for the work of a cluster that has not started. The answer lands in `dst`."""

    dst: Region
    barrier: Region
    multicast: bool


@dataclass(frozen=True, eq=False)
class Sync(Stmt):
    """The threads of one role meet. The program may say how many `threads` reach it."""

    threads: int | None = None


@dataclass(frozen=True, eq=False)
class RegisterBudget(Stmt):
    count: int


@dataclass(frozen=True, eq=False)
class Invoke(Stmt):
    """Each thread calls a function, and keeps any `result` in a register. A region among `args`
    stands for its address, through which the call may change the `written` buffers. An atomic with
    an `order` counts as reading and writing the `exposed` tensors, which it may be guarding. With
    `system`, that order holds between GPUs too, though it may be needed only `within_gpu`."""

    name: str
    args: tuple[Expr | Region | str, ...]
    kind: Literal["atomic", "fence", "warp", "block", "print", "extern"]
    written: tuple[Buffer, ...] = ()
    result: Buffer | None = None
    order: Order = "relaxed"
    exposed: tuple[Buffer, ...] = ()
    system: bool = False
    within_gpu: bool = False

    @property
    def addresses(self) -> list[Region]:
        return [arg for arg in self.args if isinstance(arg, Region)]


@dataclass(frozen=True, eq=False)
class Assert(Stmt):
    condition: Expr
    message: str


@dataclass(frozen=True, eq=False)
class Gemm(Stmt):
    """`c += a @ b`, or `c = a @ b` where `clear` holds. `split` is the axis for warps.
    `engine` is the best instruction that it may use; only "fma" keeps all of a float32."""

    a: Region
    b: Region
    c: Region
    transpose_a: bool
    transpose_b: bool
    clear: Expr
    split: Literal["m", "n"] | None = None
    engine: Literal["wgmma", "mma", "fma"] = "wgmma"

    @property
    def depth(self) -> int:
        """How much of K one instruction takes."""
        return MMA_DEPTH_BYTES // self.a.buffer.element_bytes

    @property
    def mnk(self) -> tuple[int, int, int]:
        m, n = self.c.extents[-2:]
        return m, n, self.a.extents[-2 if self.transpose_a else -1]


@dataclass(frozen=True, eq=False)
class Parallel(Stmt):
    """`key` names the loop in the table of layouts. Where no fragment decides its layout, each
    thread takes `run` neighbouring iterations at a time, if that is given."""

    axes: tuple[Var, ...]
    extents: tuple[int, ...]
    body: Body
    run: int | None = None

    @property
    def key(self) -> str:
        return f"loop {self.axes[0].name}"


@dataclass(frozen=True, eq=False)
class For(Stmt):
    """`stages` is how many versions a pipelined loop asks for; None leaves it to the compiler.
    A "rolled" loop is one that NVRTC must not unroll."""

    var: Var
    start: Expr
    stop: Expr
    body: Body
    step: Expr = field(default_factory=lambda: scalar.const(1))
    kind: Literal["serial", "unroll", "pipelined", "rolled"] = "serial"
    stages: int | None = None


@dataclass(frozen=True, eq=False)
class While(Stmt):
    condition: Expr
    body: Body


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True, eq=False)
class Group(Stmt):
    """Statements that a schedule places as one. If `divergent`, threads may take different paths
    through them, so no barrier can stand inside. They change nothing if all `flags` are false."""

    body: Body
    divergent: bool = False
    flags: Buffer | None = None


@dataclass(frozen=True, eq=False)
class Role(Stmt):
    """What one role's threads run. `thread` and `warp` count within a team."""

    name: str
    thread: Var
    warp: Var
    team: Expr
    body: Body


@dataclass(frozen=True, eq=False)
class Placed(Stmt):
    """Statements at their place in a role's list, `lag` steps behind the loop.

    `slots` gives the version of each pipeline's buffers to use, and `produces` names those that
    it holds as their producer. An `asynchronous` load signals any `barrier`, and with a
    `multicast_rank` this block loads its share for the whole cluster. With a `piece`, a staged
    store sends only that one.
    """

    body: Body
    slots: Mapping[str, Expr] = field(default_factory=dict)
    produces: tuple[str, ...] = ()
    lag: int = 0
    in_turn: bool = False
    asynchronous: bool = False
    barrier: Expr | None = None
    multicast_rank: Expr | None = None
    piece: Expr | None = None


@dataclass(frozen=True, eq=False)
class Boundary(Stmt):
    """A software pipeline moves on one step, a scope begins or ends, or a tile ends."""

    of: Literal["step", "scope", "tile"]


@dataclass(frozen=True)
class Access:
    """`by` is the agent. "apart" accesses cannot disturb each other: atomics, or each warp in its
    own part. A "handoff" gives a pipeline's slot to the other side. The "cluster" barrier takes
    in every thread, so it needs no barrier around it. A "noted" access has happened already, so
    only later ones need a barrier."""

    buffer: str
    writes: bool
    by: Literal["threads", "apart", "tma", "wgmma", "handoff", "cluster", "noted"] = "threads"
    as_producer: bool = False


@dataclass(frozen=True, eq=False)
class Block(Stmt):
    """Selected instructions, with the accesses from which waits and fences are placed."""

    body: Body
    accesses: tuple[Access, ...]
    lag: int = 0
    in_turn: bool = False


@dataclass(frozen=True, eq=False)
class Call(Stmt):
    name: str
    args: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Declare(Stmt):
    """Registers, from here to the end of the enclosing block."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Comment(Stmt):
    text: str


@dataclass(frozen=True, eq=False)
class Program:
    """A kernel at any stage. Tracing fills the fields down to the schedule, and passes the rest.
    `barriers` gives the arrival counts of the program's own mbarriers, and `sources` its own CUDA,
    which the `foreign` lines import or call. If it is specialized `by_hand`, it orders its roles
    itself."""

    name: str
    params: tuple[Buffer | Var, ...]
    sizes: tuple[Var, ...]
    grid: tuple[Expr, ...]
    block_axes: tuple[Var, ...]
    threads: int
    thread: Var
    buffers: Mapping[str, Buffer]
    body: Body
    where: Location | None = None
    cluster_dims: tuple[int, ...] = ()
    blocks_per_sm: int | None = None
    barriers: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    sources: tuple[str, ...] = ()
    foreign: tuple[Location, ...] = ()
    arch: str = H100.arch
    dependent_launch: DependentLaunch = "off"
    written_layouts: Mapping[str, tuple[FragmentLayout, Location | None]] = field(
        default_factory=dict
    )

    schedule: WSSchedule | None = None
    schedule_where: Location | None = None
    by_hand: bool = False
    read_only: frozenset[str] = frozenset()
    peers: "PeerUse | None" = None
    unaligned: frozenset[str] = frozenset()
    copied: frozenset[str] = frozenset()
    plan: Plan | None = None
    fragment_layouts: Mapping[str, Mapping[str, FragmentLayout]] = field(default_factory=dict)
    exchanges: Mapping[str, "Exchanges"] = field(default_factory=dict)
    shared: tuple[SharedBlock, ...] = ()
    blocks: Expr | None = None
    reciprocals: Mapping[Var, Size] = field(default_factory=dict)
    tensor_maps: Mapping[Var, TensorMapArg] = field(default_factory=dict)
    helpers: tuple[str, ...] = ()

    @property
    def cluster(self) -> int:
        """How many blocks the program itself puts in a cluster."""
        return math.prod(self.cluster_dims)

    @property
    def machine(self) -> Machine:
        return MACHINES[self.arch]

    @property
    def verified(self) -> Plan:
        assert self.plan is not None, "this pass runs after the schedule is verified"
        return self.plan
