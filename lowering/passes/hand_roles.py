"""Turns branches that give tile operations to some of the warps into the roles of a schedule."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from torch_tilescale.lowering.errors import ProgramError
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.nodes import (
    Await,
    Body,
    ClusterBarrier,
    ClusterReduce,
    Group,
    If,
    Program,
    RegisterBudget,
    Stmt,
    Sync,
)
from torch_tilescale.lowering.machine import WARP, WARPGROUP_WARPS
from torch_tilescale.lowering.passes import thread_sets
from torch_tilescale.lowering.passes.divergence import is_collective
from torch_tilescale.lowering.passes.role_views import RoleViews
from torch_tilescale.lowering.passes.thread_sets import Threads
from torch_tilescale.lowering.schedule.model import WSRole, WSSchedule, WSScope
from torch_tilescale.lowering.sizes import ceildiv


def assign_roles(program: Program) -> Program:
    body = walk.transform(program.body, lambda stmt: [_thread_test_first(program, stmt)])
    arms = list(_specializing_arms(program, body, thread_sets.all_threads(program)))
    if not arms:
        return replace(program, body=_without_budgets(program.body))
    program = replace(program, body=body)
    _check_is_alone(program)
    changes = np.any([arm[1:] != arm[:-1] for arm in arms], axis=0)
    edges = [0, *(int(at) + 1 for at in np.flatnonzero(changes)), program.threads]
    roles = [range(*ends) for ends in itertools.pairwise(edges)]
    views = RoleViews(program, frozenset(roles))
    bodies = {role: body for role in roles if (body := views.body_of(role))}
    if not bodies:
        return replace(program, body=())
    names = {role: f"warps_{role.start // WARP}_to_{role.stop // WARP - 1}" for role in bodies}
    budgets = _budgets(bodies)
    schedule = WSSchedule(
        ceildiv(program.threads // WARP, WARPGROUP_WARPS) * WARPGROUP_WARPS,
        [
            WSRole(name, warps_lo=r.start // WARP, warps_hi=r.stop // WARP, max_nreg=budgets[r])
            for r, name in names.items()
        ],
        [],
        [WSScope(WSScope.ROOT, {name: [name] for name in names.values()})],
    )
    groups = (
        Group(_without_budgets(body), id=names[role], where=program.where)
        for role, body in bodies.items()
    )
    return _with_own_fragments(
        replace(program, body=tuple(groups), schedule=schedule, by_hand=True)
    )


def _with_own_fragments(program: Program) -> Program:
    """A later pass may move a fragment to shared memory, where roles would race on one name."""
    buffers, layouts, taken = dict(program.buffers), dict(program.written_layouts), set[str]()
    roles: list[Stmt] = []
    for role in program.body:
        used = {name for name in walk.touches((role,)) if buffers[name].space == "fragment"}
        own = {
            name: replace(buffers[name], name=f"{name}.{role.id}") for name in sorted(used & taken)
        }
        buffers |= {buffer.name: buffer for buffer in own.values()}
        layouts |= {own[name].name: layouts[name] for name in own if name in layouts}
        roles += walk.rename((role,), own)
        taken |= used
    return replace(program, body=tuple(roles), buffers=buffers, written_layouts=layouts)


def _thread_test_first(program: Program, stmt: Stmt) -> Stmt:
    """`if thread < 128 and k > 0` is a branch for some warps, with another inside it."""
    if (
        not isinstance(stmt, If)
        or stmt.otherwise
        or not isinstance(stmt.condition, scalar.tirx.And)
    ):
        return stmt
    for outer, inner in itertools.permutations(scalar.operands(stmt.condition)):
        on_thread = [program.thread in scalar.variables(test) for test in (outer, inner)]
        if on_thread == [True, False] and any(map(is_collective, walk.walk(stmt.body))):
            return If(outer, (replace(stmt, condition=inner),), where=stmt.where)
    return stmt


def _specializing_arms(program: Program, body: Body, threads: Threads) -> Iterator[Threads]:
    """The whole warps that run each branch whose threads work together."""
    for stmt in body:
        taken = thread_sets.taking(program, stmt)
        if taken is None or not isinstance(stmt, If):
            yield from _specializing_arms(program, walk.children(stmt), threads)
            continue
        for arm, inside in (stmt.body, threads & taken), (stmt.otherwise, threads & ~taken):
            kinds = {type(inner) for inner in walk.walk(arm)}
            together = any(map(is_collective, walk.walk(arm))) or {Sync, Await} <= kinds
            if together and thread_sets.are_whole_warps(inside):
                yield inside
                yield from _specializing_arms(program, arm, inside)


def _check_is_alone(program: Program) -> None:
    if program.machine.is_portable:
        raise ProgramError(
            f"This kernel divides its work among warps, which the target {program.arch} cannot do.",
            program.where,
            details='Compile with target="sm_90a", or give each tile operation to all the threads.',
        )
    if program.schedule is not None:
        raise ProgramError(
            "This kernel divides its work among warps by hand, so it takes no schedule.",
            program.schedule_where or program.where,
        )
    for stmt in walk.walk(program.body):
        if isinstance(stmt, (ClusterBarrier, ClusterReduce)) or getattr(stmt, "mask", None):
            raise ProgramError(
                "This needs every warp of the cluster, and the kernel divides its work among them.",
                stmt.where,
                details="Barriers from T.alloc_cluster_barrier work inside a branch.",
            )


def _without_budgets(body: Body) -> Body:
    return walk.transform(body, lambda stmt: [] if isinstance(stmt, RegisterBudget) else [stmt])


def _budgets(bodies: dict[range, Body]) -> dict[range, int]:
    """Registers go to whole warpgroups, so a role takes the most that its neighbours ask for."""
    width = WARPGROUP_WARPS * WARP
    groups = {role: {thread // width for thread in role} for role in bodies}
    asked = [
        (groups[role], stmt.count)
        for role, body in bodies.items()
        for stmt in walk.walk(body)
        if isinstance(stmt, RegisterBudget)
    ]
    return {
        role: max((count for theirs, count in asked if theirs & groups[role]), default=0)
        for role in bodies
    }
