"""Barriers in shared memory that a program arrives on, and waits for, by itself."""

from collections.abc import Sequence
from typing import Any

from torch_tilescale.language import values
from torch_tilescale.language.buffers import Slice, Tile
from torch_tilescale.language.builder import Annotations, current, mistake, settle
from torch_tilescale.language.values import Value, to_index
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.nodes import Await, Buffer, Region, Signal
from torch_tilescale.lowering.ir.scalar import Expr

# An mbarrier counts arrivals, and bytes, in 20 bits.
_MAX_COUNT = 2**20 - 1


class Barriers(Tile):
    """`barriers[i]` is one of them, and so is the whole, which stands for the first."""

    def __init__(self, arrive_count: int | Sequence[int], in_cluster: bool) -> None:
        current()
        counts = tuple(arrive_count) if isinstance(arrive_count, Sequence) else (arrive_count,)
        if not counts or not all(type(n) is int and 1 <= n <= _MAX_COUNT for n in counts):
            raise mistake(
                f"arrive_count is {arrive_count!r}; it must be a constant from 1 to "
                f"{_MAX_COUNT:,}, or a list of them."
            )
        super().__init__((len(counts),), values.dtype("uint64"), "shared")
        self._counts, self._in_cluster = counts, in_cluster

    def _register(self, buffer: Buffer) -> None:
        super()._register(buffer)
        builder = current()
        builder.barriers[buffer.name] = self._counts
        if self._in_cluster:
            builder.cluster_barriers.add(buffer.name)

    def __getitem__(self, key: Any) -> Any:
        return Slice(self.buffer, (to_index(key),), (1,), ())

    def __setitem__(self, key: Any, value: object) -> None:
        raise mistake(f"{self.name} is a barrier, which cannot be assigned to.")


def alloc_barrier(arrive_count: int | Sequence[int]) -> Barriers:
    """A barrier for each count. A phase ends after that many arrivals."""
    return Barriers(arrive_count, in_cluster=False)


def alloc_cluster_barrier(arrive_count: int | Sequence[int]) -> Barriers:
    """The same, for barriers that the cluster's other blocks signal. Each block has its own."""
    return Barriers(arrive_count, in_cluster=True)


def barrier_of(mbarrier: object, remote: bool = False) -> Region:
    builder, region = current(), mbarrier[0] if isinstance(mbarrier, Barriers) else mbarrier
    if not isinstance(region, Region) or region.buffer.name not in builder.barriers:
        raise mistake("This takes a barrier from T.alloc_barrier or T.alloc_cluster_barrier.")
    if remote and region.buffer.name not in builder.cluster_barriers:
        raise mistake(
            f"Another block signals {region.buffer.name}, so it must come from "
            "T.alloc_cluster_barrier."
        )
    return region


def _within(name: str, value: int | Value, most: int) -> Expr:
    index = to_index(value)
    if not 0 <= (scalar.as_int(index) or 0) <= most:
        raise mistake(f"{name} is {value}; it must be from 0 to {most:,}.")
    return index


def mbarrier_arrive(
    mbarrier: object, cta_id: int | Value | None = None, *, annotations: Annotations = None
) -> None:
    """One arrival from each thread that reaches this, on block `cta_id`'s barrier if given."""
    rank = None if cta_id is None else to_index(cta_id)
    barrier = barrier_of(mbarrier, remote=rank is not None)
    current().emit(Signal(barrier, arrives=True, rank=rank), settle(annotations))


def mbarrier_expect_tx(
    mbarrier: object, tx: int | Value, *, annotations: Annotations = None
) -> None:
    """Each thread that reaches this holds the phase open until `tx` more bytes have landed."""
    signal = Signal(barrier_of(mbarrier), arrives=False, bytes=_within("tx", tx, _MAX_COUNT))
    current().emit(signal, settle(annotations))


def mbarrier_arrive_expect_tx(
    mbarrier: object, tx: int | Value, *, annotations: Annotations = None
) -> None:
    signal = Signal(barrier_of(mbarrier), arrives=True, bytes=_within("tx", tx, _MAX_COUNT))
    current().emit(signal, settle(annotations))


def mbarrier_wait_parity(
    mbarrier: object, parity: int | Value, *, annotations: Annotations = None
) -> None:
    """Waits for the end of the phase with this parity. The first phase has parity 0."""
    current().emit(Await(barrier_of(mbarrier), _within("parity", parity, 1)), settle(annotations))


barrier_arrive, barrier_wait = mbarrier_arrive, mbarrier_wait_parity
