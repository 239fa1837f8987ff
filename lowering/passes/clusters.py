"""Checks that the blocks of a cluster do together what they must."""

from torch_tilescale.lowering.errors import ProgramError
from torch_tilescale.lowering.ir import walk
from torch_tilescale.lowering.ir.bounds import Bounds
from torch_tilescale.lowering.ir.nodes import (
    Body,
    ClusterBarrier,
    ClusterReduce,
    For,
    If,
    Program,
    RemoteCopy,
    Signal,
    Stmt,
    While,
)
from torch_tilescale.lowering.ir.show import show_expr
from torch_tilescale.lowering.passes.variation import THREAD, Variation


def check_clusters(program: Program) -> Program:
    _check_ranks(program)
    if arrival := _pending_arrival(program.body, None):
        raise ProgramError("This arrival has no T.cluster_wait after it.", arrival.where)
    if program.cluster > 1:
        _check_in_step(program)
    return program


def _check_ranks(program: Program) -> None:
    for stmt in walk.walk(program.body):
        if isinstance(stmt, (Signal, RemoteCopy)) and stmt.rank is not None:
            low, high = Bounds(program).range(stmt.rank)
            if high < 0 or low >= program.cluster:
                raise ProgramError(
                    f"This targets rank {show_expr(stmt.rank)}, and the cluster's ranks are 0 to "
                    f"{program.cluster - 1}.",
                    stmt.where,
                )


def _pending_arrival(body: Body, arrival: Stmt | None) -> Stmt | None:
    """The arrival on the cluster's barrier that is still to be waited for after `body`."""
    for stmt in body:
        if isinstance(stmt, ClusterBarrier):
            if stmt.arrives == bool(arrival):
                raise ProgramError(
                    "A block must arrive on the cluster's barrier and wait for it in turn, and "
                    f"this {'arrives again' if arrival else 'waits with no arrival'}.",
                    arrival.where if arrival else None,
                    stmt.where,
                )
            arrival = None if stmt.waits else stmt
        elif isinstance(stmt, (If, For, While)):
            arms = stmt.body, stmt.otherwise if isinstance(stmt, If) else ()
            arrival, other = (_pending_arrival(arm, arrival) for arm in arms)
            if bool(arrival) != bool(other):
                raise ProgramError(
                    "A block must arrive on the cluster's barrier and wait for it in turn, and "
                    "some paths through this statement do only one of the two.",
                    stmt.where,
                )
        else:
            arrival = _pending_arrival(walk.children(stmt), arrival)
    return arrival


def _check_in_step(program: Program) -> None:
    variation = Variation(program, in_cluster=True)
    for branch in walk.walk(program.body):
        if not isinstance(branch, (If, For, While)):
            continue
        joint = [s for s in walk.walk([branch]) if isinstance(s, (ClusterReduce, ClusterBarrier))]
        if joint and variation.of(walk.expressions(branch)) - {THREAD}:
            reduces = isinstance(joint[0], ClusterReduce)
            raise ProgramError(
                f"Every block of a cluster must reach {'T.cluster_reduce' if reduces else 'this'} "
                "equally often, and this condition or limit may differ between them.",
                branch.where,
                joint[0].where,
                details="It may depend on sizes, on tensors that the kernel only reads, on a grid "
                "index that is divided by its extent in cluster_dims, and on an answer from "
                "T.clc_try_cancel_multicast.",
            )
