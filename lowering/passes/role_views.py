"""What each role runs, in a program that is specialized by hand. A role is a range of threads.

The program's own mbarriers order the branches that it gives to roles; with none, the block meets
around each. It also meets around any use of memory that stands outside those branches.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch_tilescale.lowering.errors import ProgramError
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.nodes import (
    Await,
    Body,
    Gemm,
    If,
    Meeting,
    Parallel,
    Program,
    Signal,
    Stmt,
    Sync,
)
from torch_tilescale.lowering.passes import thread_sets
from torch_tilescale.lowering.passes.divergence import is_collective
from torch_tilescale.lowering.passes.variation import THREAD, Variation

_Roles = frozenset[range]


@dataclass(frozen=True, eq=False)
class _Piece(Stmt):
    """Statements that these roles reach. A `joint` one is a tile operation that several do."""

    body: Body
    roles: _Roles
    joint: bool = False


class RoleViews:
    def __init__(self, program: Program, roles: _Roles) -> None:
        self._program, self._all, self._variation = program, roles, Variation(program)
        spaces = {name: buffer.space for name, buffer in program.buffers.items()}
        self._fragments = {name for name, space in spaces.items() if space == "fragment"}
        self._memory = {name for name, space in spaces.items() if space in ("shared", "global")}
        self._changing = self._memory & walk.writes(program.body)
        self._signals = any(isinstance(stmt, Await) for stmt in walk.walk(program.body))
        self._body = tuple(_merged(self._pieces(program.body, roles)))
        pieces = [stmt for stmt in walk.walk(self._body) if isinstance(stmt, _Piece)]
        self._runners = {piece: piece.roles for piece in pieces}
        self._reads = {piece: walk.reads(piece.body) & self._fragments for piece in pieces}
        self._writes = {piece: walk.writes(piece.body) for piece in pieces}
        self._place([piece for piece in pieces if piece.joint])

    def body_of(self, role: range) -> Body:
        def seen(body: Body) -> Iterator[Stmt]:
            for stmt in body:
                if isinstance(stmt, _Piece):
                    yield from stmt.body if role in self._runners[stmt] else ()
                elif walk.children(kept := walk.map_bodies(stmt, seen)):
                    yield kept

        return walk.transform(tuple(seen(self._body)), lambda s: self._within(role, s))

    def _within(self, role: range, stmt: Stmt) -> Body:
        """The thread's index comes to count from the start of its role."""
        thread, stmt = self._program.thread, replace(stmt, id=None)
        if isinstance(stmt, If) and (taken := thread_sets.taking(self._program, stmt)) is not None:
            takers = taken[role].nonzero()[0]
            if len(takers) in (0, len(role)):
                return stmt.body if len(takers) else stmt.otherwise
            if len(takers) == 1:
                return (replace(stmt, condition=scalar.equals(thread, int(takers[0]))),)
        shifted = {thread: thread + role.start}
        return (walk.map_operands(stmt, lambda expr: scalar.substitute(expr, shifted)),)

    def _pieces(self, body: Body, roles: _Roles) -> Iterator[Stmt]:
        """Only control flow that several roles follow alike stays outside a piece."""
        for stmt in body:
            nests = hasattr(stmt, "body") and not isinstance(stmt, Parallel)
            if len(roles) == 1:
                yield _Piece((stmt,), roles, where=stmt.where)
            elif arms := self._arms(stmt, roles):
                inner = [piece for arm, who in arms if who for piece in self._pieces(arm, who)]
                unordered = not self._signals and (roles == self._all or len(body) > 1)
                divides = all(who for _, who in arms)
                yield from self._met(stmt, inner, roles) if divides and unordered else inner
            elif nests and THREAD not in self._variation.of(walk.expressions(stmt)):
                yield walk.map_bodies(stmt, lambda inner: _merged(self._pieces(inner, roles)))
            elif isinstance(stmt, Sync):
                yield self._meeting(stmt, roles)
            else:
                yield from self._common(stmt, roles, nests)

    def _arms(self, stmt: Stmt, roles: _Roles) -> list[tuple[Body, _Roles]]:
        taken = thread_sets.taking(self._program, stmt)
        if taken is None or not isinstance(stmt, If):
            return []
        inside = frozenset(role for role in roles if taken[role].all())
        outside = frozenset(role for role in roles if not taken[role].any())
        return [(stmt.body, inside), (stmt.otherwise, outside)] * (inside | outside == roles)

    def _common(self, stmt: Stmt, roles: _Roles, diverges: bool) -> list[Stmt]:
        inner = list(walk.walk([stmt]))
        signals = any(isinstance(s, (Await, Signal)) for s in inner)
        exchanged = set() if signals else walk.reads([stmt]) & walk.writes([stmt]) & self._memory
        users = sum(bool((walk.own_reads(s) | walk.own_writes(s)) & exchanged) for s in inner)
        if diverges and (users > 1 or any(is_collective(s) or isinstance(s, Sync) for s in inner)):
            raise ProgramError(
                "Threads of several roles work together in here, but not all of them reach it.",
                stmt.where,
                details="Move it into one role's branch, or give each statement its own `if`.",
            )
        piece = _Piece((stmt,), roles, is_collective(stmt), where=stmt.where)
        return [piece] if signals else self._met(stmt, [piece], roles)

    def _met(self, stmt: Stmt, body: list[Stmt], roles: _Roles) -> list[Stmt]:
        if not walk.touches((stmt,)) & self._changing:
            return body
        return [self._meeting(stmt, roles), *body, self._meeting(stmt, roles)]

    def _meeting(self, stmt: Stmt, roles: _Roles) -> Stmt:
        if roles != self._all:
            raise ProgramError(
                "Only some of the roles reach this, and they would have to meet for it.",
                stmt.where,
                details="Give this to one of those branches, or to the whole block.",
            )
        return _Piece((Meeting(where=stmt.where),), roles)

    def _place(self, joint: list[_Piece]) -> None:
        """A fragment is in the registers of the roles that write it. So a joint operation runs
        where its operands are: in each role that needs its fragments, or else in just one."""
        repeatable = [
            piece
            for piece in joint
            if self._writes[piece] & self._fragments and not self._writes[piece] & self._memory
        ]
        self._follow_operands(joint)
        for piece in (piece for piece in joint if piece not in repeatable):
            widest = sorted(self._runners[piece], key=lambda role: (-len(role), role.start))
            self._runners[piece] = frozenset(widest[:1])
            self._follow_operands(joint)
        for piece, runners in self._runners.items():
            if not runners or self._holders(piece) != runners:
                raise ProgramError(
                    f"This reads {' and '.join(sorted(self._reads[piece]))}, and other warps have "
                    "the values in their registers.",
                    piece.where,
                    details="Pass them through a shared tile.",
                )
        for role in self._all:
            self._drop_unused(role, repeatable)

    def _holders(self, piece: _Piece) -> _Roles:
        """Those of its runners that have the fragments that it reads."""
        found = self._runners[piece]
        for name in self._reads[piece]:
            writers = {w: roles for w, roles in self._runners.items() if name in self._writes[w]}
            missed = ((piece if piece.joint else w).roles - roles for w, roles in writers.items())
            setters = [roles for w, roles in writers.items() if _sets(w, name)]
            found = found.intersection(itertools.chain(*setters or [found])).difference(*missed)
        return found

    def _follow_operands(self, joint: list[_Piece]) -> None:
        while moved := {p: held for p in joint if (held := self._holders(p)) != self._runners[p]}:
            self._runners.update(moved)

    def _drop_unused(self, role: range, optional: list[_Piece]) -> None:
        unused = [piece for piece in optional if role in self._runners[piece]]
        needed = {
            name
            for stmt in walk.walk(self._body)
            if walk.children(stmt)
            for name in walk.own_reads(stmt)
        }
        used = [p for p, roles in self._runners.items() if role in roles and p not in unused]
        needed = needed.union(*map(self._reads.__getitem__, used))
        while used := [piece for piece in unused if self._writes[piece] & needed]:
            needed = needed.union(*map(self._reads.__getitem__, used))
            unused = [piece for piece in unused if piece not in used]
        self._runners.update({piece: self._runners[piece] - {role} for piece in unused})


def _sets(piece: _Piece, name: str) -> bool:
    """Whether it may write the fragment without needing what that held."""
    return any(
        name in walk.own_writes(stmt)
        and (
            scalar.as_int(stmt.clear) != 0
            if isinstance(stmt, Gemm)
            else name not in walk.own_reads(stmt)
        )
        for stmt in walk.walk(piece.body)
    )


def _merged(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """One meeting serves both of its neighbours."""

    def is_meeting(stmt: Stmt) -> bool:
        return isinstance(stmt, _Piece) and isinstance(stmt.body[0], Meeting)

    for meets, run in itertools.groupby(body, key=is_meeting):
        yield from itertools.islice(run, 1 if meets else None)
