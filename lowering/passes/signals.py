"""Prepares the synchronization that a program writes itself for the passes that follow."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from torch_tilescale.lowering.errors import ProgramError
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.build import rank_in_cluster, registers
from torch_tilescale.lowering.ir.nodes import (
    AsyncLoad,
    Body,
    Buffer,
    ClusterBarrier,
    Copy,
    Group,
    If,
    Invoke,
    Multicast,
    Program,
    Region,
    RemoteCopy,
    Signalling,
    Stmt,
)
from torch_tilescale.lowering.passes.classify import engine_of
from torch_tilescale.lowering.passes.divergence import picks_one_thread
from torch_tilescale.lowering.passes.variation import Variation

_MULTICAST_BARRIER = Buffer("multicast.full", "uint64", (scalar.const(1),), "shared")
# Stands for the cluster's barrier, so that no schedule changes the order of its uses.
_CLUSTER_BARRIER = registers("cluster.barrier")


def expand_multicasts(program: Program) -> Program:
    """The cluster meets first, since a block's tile must be free before another fills it."""
    rank = rank_in_cluster(program.block_axes, program.cluster_dims)

    def steps(copy: Copy, mask: int) -> Iterator[Stmt]:
        alone, where = replace(copy, mask=None, id=None), copy.where
        meeting = ClusterBarrier(arrives=True, waits=True, where=where)
        leader, *others = (r for r in range(program.cluster) if mask >> r & 1)

        def is_in(ranks: int) -> scalar.Expr:
            return scalar.equals(scalar.const(ranks) >> rank & 1, 1)

        yield meeting
        if engine_of(program, alone) == "tma":
            load = Multicast(copy.src, copy.dst, mask, _MULTICAST_BARRIER.whole(), where=where)
            yield If(is_in(mask), (load,), (alone,), where=where)
            return
        sends = (RemoteCopy(copy.dst, copy.dst, scalar.const(r), where=where) for r in others)
        yield If(is_in(~mask | 1 << leader), (alone,), where=where)
        yield If(scalar.equals(rank, leader), tuple(sends), where=where)
        yield meeting

    def expand(stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, Copy) or stmt.mask is None:
            return [stmt]
        return [Group(tuple(steps(stmt, stmt.mask)), id=stmt.id, where=stmt.where)]

    body = walk.transform(program.body, expand)
    if not any(isinstance(stmt, Multicast) for stmt in walk.walk(body)):
        return replace(program, body=body)
    name = _MULTICAST_BARRIER.name
    buffers = {**program.buffers, name: _MULTICAST_BARRIER}
    return replace(program, body=body, buffers=buffers, barriers={**program.barriers, name: (1,)})


def settle_async_loads(program: Program) -> Program:
    """A tile that TMA cannot fetch is copied at once, which is in time for any later arrival."""
    if not any(isinstance(stmt, AsyncLoad) for stmt in walk.walk(program.body)):
        return program
    variation = Variation(program)

    def settled(body: Body, alone: bool) -> Iterator[Stmt]:
        for stmt in body:
            if isinstance(stmt, AsyncLoad):
                copy = Copy(stmt.src, stmt.dst, where=stmt.where, id=stmt.id)
                yield replace(stmt, alone=alone) if engine_of(program, copy) == "tma" else copy
            else:
                one = alone or picks_one_thread(variation, program.thread, stmt)
                yield walk.map_bodies(stmt, functools.partial(settled, alone=one))

    return replace(program, body=tuple(settled(program.body, False)))


def note_read_only(program: Program) -> Program:
    """Before synchronization comes to count as writing what it guards."""
    names = frozenset(param.name for param in program.params)
    return replace(program, read_only=names - walk.writes(program.body))


def expose_buffers(program: Program) -> Program:
    """Every signalling statement comes to read and write all that it might be guarding: barriers,
    tiles that are filled from outside, and tensors that the blocks might pass between them."""
    statements = list(walk.walk(program.body))
    _check_barrier_uses(program, statements)
    signalling = [stmt for stmt in statements if isinstance(stmt, Signalling)]
    if not signalling and not any(map(_orders, statements)):
        return replace(program, barriers={})
    exposed = {region.buffer for stmt in signalling for region in _changed_from_outside(stmt)}
    exposed |= {_CLUSTER_BARRIER for stmt in signalling if isinstance(stmt, ClusterBarrier)}
    users = Counter(name for s in statements for name in walk.own_reads(s) | walk.own_writes(s))
    written = (program.buffers[name] for name in walk.writes(program.body))
    exposed |= {b for b in written if b.space == "global" and users[b.name] > 1}
    if program.by_hand:
        roles = Counter(name for role in program.body for name in walk.touches((role,)))
        common = (program.buffers[name] for name, count in roles.items() if count > 1)
        exposed |= {buffer for buffer in common if buffer.space == "shared"}
    in_order = tuple(sorted(exposed, key=lambda buffer: buffer.name))

    def expose(stmt: Stmt) -> list[Stmt]:
        if isinstance(stmt, Invoke) and _orders(stmt):
            tensors = (program.buffers[name] for name in sorted(walk.writes(program.body)))
            return [replace(stmt, exposed=tuple(b for b in tensors if b.space == "global"))]
        return [replace(stmt, exposed=in_order) if isinstance(stmt, Signalling) else stmt]

    return replace(
        program,
        body=walk.transform(program.body, expose),
        buffers={**program.buffers, **{buffer.name: buffer for buffer in in_order}},
        barriers={b.name: program.barriers[b.name] for b in in_order if b.name in program.barriers},
    )


def _orders(stmt: Stmt) -> bool:
    return isinstance(stmt, Invoke) and stmt.order != "relaxed"


def _changed_from_outside(stmt: Signalling) -> list[Region]:
    tiles = [stmt.dst] if isinstance(stmt, walk.FILLED_FROM_OUTSIDE) else []
    return tiles + [barrier for barrier in [getattr(stmt, "barrier", None)] if barrier]


def _check_barrier_uses(program: Program, statements: list[Stmt]) -> None:
    for stmt in statements if program.barriers else ():
        for name in sorted((walk.own_reads(stmt) | walk.own_writes(stmt)) & set(program.barriers)):
            raise ProgramError(f"{name} is a barrier, and this uses it as data.", stmt.where)
