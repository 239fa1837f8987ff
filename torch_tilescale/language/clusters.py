"""What the blocks of a cluster know of each other, and how they meet and copy between them."""

import math

from torch_tilescale.language.barriers import barrier_of
from torch_tilescale.language.builder import Annotations, current, mistake, settle
from torch_tilescale.language.operations import Operand, pair_of
from torch_tilescale.language.values import Value, to_index
from torch_tilescale.lowering.ir.build import rank_in_cluster
from torch_tilescale.lowering.ir.nodes import ClusterBarrier, Copy, RemoteCopy


def block_rank_in_cluster() -> Value:
    """The block's number in its cluster, with the grid's first axis counting fastest."""
    launch = current().kernel()
    return Value(rank_in_cluster(launch.axes, launch.cluster_dims))


def cluster_arrive(*, annotations: Annotations = None) -> None:
    """Says that this block has got here, and publishes what it has written."""
    current().emit(ClusterBarrier(arrives=True, waits=False), settle(annotations))


def cluster_arrive_relaxed(*, annotations: Annotations = None) -> None:
    """Says that this block has got here, and orders no access to memory."""
    current().emit(ClusterBarrier(arrives=True, waits=False, relaxed=True), settle(annotations))


def cluster_wait(*, annotations: Annotations = None) -> None:
    """Waits until every block of the cluster has arrived."""
    current().emit(ClusterBarrier(arrives=False, waits=True), settle(annotations))


def cluster_sync(*, annotations: Annotations = None) -> None:
    current().emit(ClusterBarrier(arrives=True, waits=True), settle(annotations))


def copy_cluster(
    src: Operand,
    dst: Operand,
    *,
    dst_block: int | Value | None = None,
    cluster_mask: int | None = None,
    remote_barrier: object = None,
    annotations: Annotations = None,
) -> None:
    """Copies a shared tile to block `dst_block`, where `remote_barrier` then gets one arrival. Or
    loads a tensor's tile once for all the ranks in `cluster_mask`, from the lowest one's origin."""
    builder, (source, target) = current(), pair_of(src, dst)
    if (dst_block is None) == (cluster_mask is None) or (cluster_mask and remote_barrier):
        raise mistake(
            "T.copy_cluster takes cluster_mask alone, or dst_block with or without remote_barrier."
        )
    spaces = "global" if dst_block is None else "shared", "shared"
    a, b = source.buffer, target.buffer
    if (a.space, b.space) != spaces or a.dtype != b.dtype:
        raise mistake(
            f"This copies from {spaces[0]} to shared memory without converting, and {a.name} is "
            f"{a.space} {a.dtype} and {b.name} is {b.space} {b.dtype}."
        )
    if dst_block is not None:
        barrier = None if remote_barrier is None else barrier_of(remote_barrier, remote=True)
        builder.emit(RemoteCopy(source, target, to_index(dst_block), barrier), settle(annotations))
        return
    blocks = math.prod(builder.kernel().cluster_dims)
    if type(cluster_mask) is not int or not 0 < cluster_mask < 2**blocks:
        raise mistake(
            f"cluster_mask is {cluster_mask!r}; in a cluster of {blocks} it must be a constant "
            f"from 1 to {2**blocks - 1}."
        )
    mask = cluster_mask if cluster_mask.bit_count() > 1 else None
    builder.emit(Copy(source, target, mask=mask), settle(annotations))
