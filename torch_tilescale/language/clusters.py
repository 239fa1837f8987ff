"""What the blocks of a cluster know of each other, and how they signal and copy between them."""

import math

from torch_tilescale.language.builder import current
from torch_tilescale.language.values import Value
from torch_tilescale.lowering.ir import scalar


def block_rank_in_cluster() -> Value:
    """The block's number in its cluster, with the grid's first axis counting fastest."""
    launch = current().kernel()
    dims, rank = launch.cluster_dims, scalar.const(0)
    for number, (axis, width) in enumerate(zip(launch.axes, dims, strict=False)):
        rank = rank + axis % width * math.prod(dims[:number])
    return Value(rank)
