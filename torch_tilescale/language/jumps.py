"""`break` and `continue` become flags that guard the rest of a loop.

No later pass meets a jump. A loop that is pipelined or shared among roles still has one way in and
one way out, so its handshakes stay balanced whichever iteration is the last to do anything.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from torch_tilescale.language.builder import current
from torch_tilescale.lowering.errors import Location
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.build import assign
from torch_tilescale.lowering.ir.nodes import Body, Buffer, For, Group, If, Parallel, Stmt, While
from torch_tilescale.lowering.ir.scalar import tirx

# A serial loop that may be longer stops at a `break`. Others run on with nothing to do, and keep an
# index that can be reasoned about.
_MOST_IDLE_TRIPS = 256


@dataclass(frozen=True, eq=False)
class Continue(Stmt):
    pass


@dataclass(frozen=True, eq=False)
class Break(Continue):
    pass


def breaks(body: Iterable[Stmt]) -> bool:
    return any(isinstance(stmt, Break) for stmt in walk.walk(body))


def _jumps(body: Iterable[Stmt]) -> bool:
    return any(isinstance(stmt, Continue) for stmt in walk.walk(body))


def emit_loop(loop: For | While | Parallel, settings: Mapping[str, object] | None = None) -> None:
    """Inner loops are already free of jumps, so any that remain are this one's."""
    builder, where = current(), loop.where
    if not _jumps(loop.body):
        return builder.emit(loop, settings)
    live = builder.register("live", "bool")
    if not breaks(loop.body):
        body = (replace(assign(live, True), where=where), *_guarded(loop.body, live, live))
        return builder.emit(replace(loop, body=body), settings)
    running = builder.register("running", "bool")
    builder.emit(assign(running, True))
    body = (replace(assign(live, True), where=where), *_guarded(loop.body, live, running))
    if isinstance(loop, For) and not _is_open_ended(loop):
        return builder.emit(replace(loop, body=_under(running, body, where)), settings)
    endless = _as_while(replace(loop, body=body)) if isinstance(loop, For) else loop
    assert isinstance(endless, While)
    condition = tirx.if_then_else(running.load(0), endless.condition, scalar.lift(False))
    body = endless.body if isinstance(loop, For) else body
    builder.emit(While(condition, body, where=where), settings)


def _guarded(body: Body, live: Buffer, running: Buffer) -> Body:
    first = next((n for n, stmt in enumerate(body) if _jumps([stmt])), None)
    if first is None:
        return body
    before, stmt, rest = body[:first], body[first], body[first + 1 :]
    if isinstance(stmt, Continue):
        flags = [running, live] if isinstance(stmt, Break) else [live]
        return (*before, *(replace(assign(flag, False), where=stmt.where) for flag in flags))
    stmt = walk.map_bodies(stmt, lambda inner: _guarded(inner, live, running))
    return (*before, stmt, *_under(live, _guarded(rest, live, running), stmt.where))


def _under(flag: Buffer, body: Body, where: Location | None) -> Body:
    """A guard that its own statements change would keep their loads out of a pipeline."""
    if flag.name not in walk.writes(body):
        return (If(flag.load(0), body, where=where),) if body else ()
    was = current().register(f"was_{flag.name}", "bool")
    return replace(assign(was, flag.load(0)), where=where), If(was.load(0), body, where=where)


def _is_open_ended(loop: For) -> bool:
    trips = scalar.as_int((loop.stop - loop.start) // loop.step)
    return loop.kind == "serial" and (trips is None or trips > _MOST_IDLE_TRIPS)


def _as_while(loop: For) -> While:
    builder = current()
    index, end = builder.register(loop.var.name), builder.register(f"{loop.var.name}_end")
    for register, limit in ((index, loop.start), (end, loop.stop)):
        # As a block it is not checked again, now that the body may have written what it reads.
        builder.emit(Group((replace(assign(register, limit), where=loop.where),), where=loop.where))
    advance = replace(assign(index, index.load(0) + loop.step), where=loop.where)
    body = walk.substitute(loop.body, {loop.var: index.load(0)})
    return While(index.load(0) < end.load(0), (*body, advance))
