"""Checks that the blocks of a cluster do together what they must."""

from torch_tilescale.lowering.errors import ProgramError
from torch_tilescale.lowering.ir import walk
from torch_tilescale.lowering.ir.nodes import ClusterReduce, For, If, Program, While
from torch_tilescale.lowering.passes.variation import THREAD, Variation


def check_clusters(program: Program) -> Program:
    if program.cluster > 1:
        _check_reductions(program)
    return program


def _check_reductions(program: Program) -> None:
    variation = Variation(program, in_cluster=True)
    for branch in walk.walk(program.body):
        if isinstance(branch, (If, For, While)) and variation.of(walk.expressions(branch)) - {
            THREAD
        }:
            for stmt in walk.walk([branch]):
                if isinstance(stmt, ClusterReduce):
                    raise ProgramError(
                        "Every block of a cluster must reach T.cluster_reduce equally often, and "
                        "this condition or limit may differ between them.",
                        branch.where,
                        stmt.where,
                        details="It may depend on sizes, on tensors that the kernel only reads, "
                        "and on a grid index that is divided by its extent in cluster_dims.",
                    )
