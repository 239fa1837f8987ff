"""How a program names other ranks' memory.

An access to a peer is one to the same tensor with one more index in front, the peer's rank. So it
keeps its place among the other accesses to that tensor, which it may alias.
"""

import functools
from dataclasses import dataclass

from torch_tilescale.lowering import peer_arguments
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.nodes import Buffer, Region, Stmt
from torch_tilescale.lowering.ir.scalar import Expr, Var

RANK, RANKS = scalar.var(peer_arguments.RANK), scalar.var(peer_arguments.RANKS)
PATIENCE = scalar.var(peer_arguments.PATIENCE)
HERE = -1


@dataclass(frozen=True, eq=False, kw_only=True)
class Everywhere(Buffer):
    """A tensor on all the ranks. `own` is this rank's."""

    own: Buffer


@dataclass(frozen=True, eq=False)
class AtPeer(Buffer):
    """One peer's tensor, while the instructions of a copy are selected."""


@dataclass(frozen=True, eq=False)
class Gather(Stmt):
    """While the kernel runs, `inbox[s - 1]` becomes the `shard` of the rank `s` before this one."""

    shard: Buffer
    inbox: Buffer

    @property
    def symmetric(self) -> Buffer:
        return self.inbox

    filled = symmetric

    @property
    def counters(self) -> Var:
        return address_argument(peer_arguments.GATHERED, self.inbox.name)


@dataclass(frozen=True, eq=False)
class Sum(Stmt):
    """While the kernel runs, `out` becomes the sum of `parts[s]` of each rank `s` before this one.
    It is added up in cells of at least these rows and columns."""

    parts: Buffer
    out: Buffer
    cell: tuple[int, int]

    @property
    def symmetric(self) -> Buffer:
        return self.parts

    @property
    def filled(self) -> Buffer:
        return self.out

    @property
    def counters(self) -> Var:
        return address_argument(peer_arguments.SUMMED, self.parts.name)


Exchange = Gather | Sum


@dataclass(frozen=True, eq=False)
class GroupSize(Stmt):
    """The kernel is right only in a group of this many ranks."""

    ranks: int


@dataclass(frozen=True)
class PeerUse:
    """The group has from `ranks[0]` to `ranks[1]` ranks. `waits` is whether the kernel ever waits
    for one."""

    ranks: tuple[int, int]
    exchange: Exchange | None
    waits: bool

    @property
    def cell(self) -> tuple[int, int] | None:
        return self.exchange.cell if isinstance(self.exchange, Sum) else None

    def fills(self, tensor: Buffer) -> bool:
        return self.exchange is not None and self.exchange.filled.name == tensor.name


@functools.cache
def address_argument(kind: str, tensor: str) -> Var:
    return scalar.var(kind + tensor, "uint64")


@functools.lru_cache(maxsize=1024)
def everywhere(tensor: Buffer) -> Everywhere:
    # No constant leads from one rank's tensor to the next.
    table = address_argument(peer_arguments.TABLE, tensor.name)
    shape, strides = (RANKS, *tensor.shape), (table, *tensor.strides)
    return Everywhere(tensor.name, tensor.dtype, shape, "global", strides, tensor.where, own=tensor)


def at_peer(region: Region, peer: Expr) -> Region:
    return Region(everywhere(region.buffer), (peer, *region.origin), (1, *region.extents))


def is_remote(region: Region) -> bool:
    return isinstance(region.buffer, Everywhere)


def at_home(region: Region) -> Region:
    """The same elements of this rank's tensor."""
    if not isinstance(region.buffer, Everywhere):
        return region
    return Region(region.buffer.own, region.origin[1:], region.extents[1:])


def indexed(buffer: Buffer, indices: int) -> Buffer:
    """A load knows only its tensor's name, so its count of indices tells whether it is remote."""
    return everywhere(buffer) if indices > len(buffer.shape) else buffer


def distance(tensor: Buffer, peer: Expr, element_bytes: int | None = None) -> Expr:
    """The elements from an address in the tensor's heap to the same place at `peer`."""
    table = address_argument(peer_arguments.TABLE, tensor.name)
    name = f"ts::peer_distance<{element_bytes or tensor.element_bytes}>"
    return scalar.call("int64", name, table, peer, RANKS)
