"""Moves each T.sync_threads to where all the threads pass, so that none can wait for ever.

A branch that only some threads take then guards each of its other statements separately.
"""

from collections.abc import Iterator
from dataclasses import replace

from torch_tilescale.lowering.errors import ProgramError
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.build import assign, registers
from torch_tilescale.lowering.ir.nodes import (
    Await,
    Body,
    For,
    If,
    Invoke,
    Program,
    Stmt,
    Sync,
    While,
)
from torch_tilescale.lowering.ir.scalar import Expr, tirx
from torch_tilescale.lowering.passes import thread_sets
from torch_tilescale.lowering.passes.thread_sets import Threads
from torch_tilescale.lowering.passes.variation import THREAD, Variation


def check_meetings(program: Program) -> Program:
    """What the tests of the thread's index show about the threads that must come together."""

    def check(body: Body, threads: Threads) -> None:
        for stmt in body:
            if isinstance(stmt, Sync) and stmt.threads not in (None, threads.sum()):
                raise ProgramError(
                    f"This waits for {stmt.threads} threads, and {threads.sum()} reach it.",
                    stmt.where,
                    details="For different branches to meet, use T.alloc_barrier.",
                )
            if isinstance(stmt, Invoke) and stmt.kind == "block" and not threads.all():
                raise ProgramError(
                    "All the block's threads do this copy together, and only some reach it.",
                    stmt.where,
                    details="A warp can use T.put_warp and T.get_warp.",
                )
            shuffles = isinstance(stmt, Invoke) and stmt.kind == "warp"
            if shuffles and not thread_sets.are_whole_warps(threads):
                raise ProgramError(
                    "A shuffle or a warp's copy needs all 32 lanes, and only some reach this one.",
                    stmt.where,
                    details="Shuffle before the branch.",
                )
            if isinstance(stmt, If) and (taken := thread_sets.taking(program, stmt)) is not None:
                check(stmt.body, threads & taken)
                check(stmt.otherwise, threads & ~taken)
            else:
                check(walk.children(stmt), threads)

    if any(isinstance(stmt, (Sync, Invoke)) for stmt in walk.walk(program.body)):
        check(program.body, thread_sets.all_threads(program))
    return program


def hoist_meetings(program: Program) -> Program:
    if not _meeting_in(program.body):
        return program
    hoister = _Hoister(program)
    body = tuple(hoister.hoisted(program.body, None))
    return replace(program, body=body, buffers=hoister.buffers)


def _meeting_in(body: Body) -> Stmt | None:
    return next((stmt for stmt in walk.walk(body) if isinstance(stmt, Sync)), None)


class _Hoister:
    def __init__(self, program: Program) -> None:
        self._variation, self.buffers = Variation(program), dict(program.buffers)

    def hoisted(self, body: Body, guard: If | None) -> Iterator[Stmt]:
        """`guard` is a branch that some threads do not take, and that stood around `body`."""
        for stmt in body:
            meeting = _meeting_in((stmt,))
            varies = THREAD in self._variation.of(walk.expressions(stmt))
            if meeting is None or meeting is stmt:
                yield replace(guard, body=(stmt,)) if guard and not meeting else stmt
            elif isinstance(stmt, If) and (varies or guard):
                yield from self._branch(stmt, guard, meeting)
            elif (varies and isinstance(stmt, (For, While))) or (guard and isinstance(stmt, While)):
                raise ProgramError(
                    "Threads may run this loop different numbers of times, so they cannot meet "
                    "in it.",
                    stmt.where,
                    meeting.where,
                    details="Give them all the same limits, and test for the end inside the loop.",
                )
            else:
                yield walk.map_bodies(stmt, lambda inner: self.hoisted(inner, guard))

    def _branch(self, branch: If, outer: If | None, meeting: Stmt) -> Iterator[Stmt]:
        waits = any(isinstance(stmt, Await) for stmt in walk.walk([branch]))
        varies = THREAD in self._variation.of([branch.condition])
        if waits or (varies and _meeting_in(branch.body) and _meeting_in(branch.otherwise)):
            raise ProgramError(
                "Threads take different paths here, so they cannot all meet at this barrier.",
                branch.where,
                meeting.where,
                details="Move T.sync_threads out of the branch.",
            )
        guards = []
        for condition in (branch.condition, tirx.Not(branch.condition))[
            : 1 + bool(branch.otherwise)
        ]:
            if outer:
                condition = self._both(outer.condition, condition)
            if scalar.loads(condition):  # The branch may change what it reads.
                held = registers(f"taken.local{len(self.buffers)}", dtype="bool")
                self.buffers[held.name] = held
                yield replace(assign(held, condition), where=branch.where)
                condition = held.load(0)
            guards.append(If(condition, (), where=branch.where))
        for guard, arm in zip(guards, (branch.body, branch.otherwise), strict=False):
            yield from self.hoisted(arm, guard)

    @staticmethod
    def _both(outer: Expr, inner: Expr) -> Expr:
        """A load must not run in a thread that would not have reached it."""
        if scalar.loads(inner):
            return tirx.if_then_else(outer, inner, scalar.lift(False))
        return tirx.And(outer, inner)
