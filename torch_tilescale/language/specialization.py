"""Names for a program that divides its work among warps by hand."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch_tilescale.language import clusters, operations
from torch_tilescale.language.barriers import barrier_of
from torch_tilescale.language.builder import Annotations, current, here, mistake, settle
from torch_tilescale.language.operations import Operand, pair_of
from torch_tilescale.language.remote import Peer, between_peers, is_here
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.nodes import AsyncLoad, If, RegisterBudget
from torch_tilescale.lowering.machine import WARPGROUP
from torch_tilescale.lowering.sizes import ceildiv


@contextlib.contextmanager
def ws(*groups: int) -> Iterator[None]:
    """Only these warpgroups of 128 threads run the enclosed statements."""
    builder, where = current(), here()
    threads = builder.kernel().threads
    count = ceildiv(threads, WARPGROUP)
    if not groups or not all(type(group) is int and 0 <= group < count for group in groups):
        raise mistake(
            f"T.ws was given {groups}; {threads} threads are warpgroups 0 to {count - 1}."
        )
    tests = (scalar.equals(builder.thread // WARPGROUP, group) for group in groups)
    with builder.block("branch") as frame:
        yield
    builder.emit(If(functools.reduce(scalar.tirx.Or, tests), tuple(frame.body), where=where))


def tma_copy(
    src: Operand,
    dst: Operand,
    *,
    barrier: object = None,
    cluster_mask: int | None = None,
    eviction_policy: str | None = None,
    src_pe: Peer = -1,
    dst_pe: Peer = -1,
    annotations: Annotations = None,
) -> None:
    """A load holds `barrier`'s phase open until its tile is there; the program arrives and waits.

    A store, and a load for several blocks, is done before the next statement.
    """
    source, target = between_peers(*pair_of(src, dst), src_pe, dst_pe)
    remote = not (is_here(src_pe) and is_here(dst_pe))
    if remote and cluster_mask is not None:
        raise mistake("A copy from a peer cannot be multicast, which needs a TMA descriptor.")
    spaces = source.buffer.space, target.buffer.space
    if spaces == ("shared", "global") and cluster_mask is None:
        return operations.copy(
            source,
            target,
            eviction_policy=eviction_policy,
            prefer_instruction="tma" if remote else None,
            annotations=annotations,
        )
    if spaces != ("global", "shared"):
        raise mistake(
            f"TMA copies between global and shared memory, and this goes from {spaces[0]} to "
            f"{spaces[1]}.",
            "Use T.copy.",
        )
    if barrier is None:
        raise mistake("A load by T.tma_copy needs a barrier.", "T.copy needs none.")
    signalled = barrier_of(barrier)
    if cluster_mask is not None:
        return clusters.copy_cluster(src, dst, cluster_mask=cluster_mask, annotations=annotations)
    current().emit(AsyncLoad(source, target, signalled), settle(annotations))


def async_copy(src: Operand, dst: Operand, **options: Any) -> None:
    """`T.copy` without TMA. The compiler decides how far ahead it runs, and waits for it."""
    operations.copy(src, dst, disable_tma=True, **options)


def _placed_by_the_compiler(count: int = 0) -> None:
    """The compiler waits, or fences, where the next statement needs it."""
    current()
    if type(count) is not int or count < 0:
        raise mistake(f"The count is {count!r}; it must be a constant that is not negative.")


wgmma_gemm = operations.gemm
wait_wgmma = tma_store_wait = ptx_wait_group = fence_proxy_async = _placed_by_the_compiler


def set_max_nreg(count: int, is_inc: object) -> None:
    """Gives each thread of these warpgroups `count` registers, from the start of the kernel."""
    if type(count) is not int or count % 8 or not 24 <= count <= 256:
        raise mistake(f"The count of registers is {count!r}; it is a multiple of 8 from 24 to 256.")
    current().emit(RegisterBudget(count))
