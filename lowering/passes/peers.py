"""Checks a program's use of other ranks, and keeps at home what it proves to be there."""

from dataclasses import replace

from torch_tilescale.lowering import peer_arguments
from torch_tilescale.lowering.errors import ProgramError
from torch_tilescale.lowering.ir import peers, scalar, walk
from torch_tilescale.lowering.ir.bounds import Bounds
from torch_tilescale.lowering.ir.nodes import (
    AsyncLoad,
    Body,
    Copy,
    For,
    If,
    Invoke,
    Program,
    Region,
    Stmt,
    While,
)
from torch_tilescale.lowering.ir.peers import Exchange, GroupSize, PeerUse
from torch_tilescale.lowering.ir.scalar import Var
from torch_tilescale.lowering.passes.bulk_copies import against_bulk
from torch_tilescale.lowering.passes.check import regions_and_elements
from torch_tilescale.lowering.passes.storage import Stored

_NUMBERS = (peers.RANK, peers.RANKS, peers.PATIENCE)
_ADVICE = "Use T.copy, which picks an instruction that fits."


def works_with_peers(program: Program) -> bool:
    return any(
        isinstance(stmt, Exchange | GroupSize)
        or _remote_regions(program, stmt)
        or _uses(stmt, *_NUMBERS)
        for stmt in walk.walk(program.body)
    )


def _uses(stmt: Stmt, *numbers: Var) -> bool:
    return any(scalar.variables(expr) & set(numbers) for expr in walk.expressions(stmt))


def place_accesses(program: Program) -> Program:
    if not works_with_peers(program):
        return program
    waits = (isinstance(s, Exchange) or _uses(s, peers.PATIENCE) for s in walk.walk(program.body))
    use = PeerUse(_group_sizes(program), _exchange(program), any(waits))
    bounds = Bounds(program := replace(program, peers=use))

    def placed(stmt: Stmt) -> tuple[Stmt, ...]:
        if isinstance(stmt, Exchange | GroupSize):
            return ()
        if isinstance(stmt, If) and stmt.id is None and bounds.proves(stmt.condition):
            return stmt.body
        if isinstance(stmt, (Copy, AsyncLoad)):
            stmt = replace(stmt, src=_nearest(bounds, stmt.src), dst=_nearest(bounds, stmt.dst))
        if isinstance(stmt, AsyncLoad) and peers.is_remote(stmt.src):
            for obstacle in against_bulk(bounds, stmt.src, stmt.dst):
                raise ProgramError(f"This needs TMA, but {obstacle}.", stmt.where, details=_ADVICE)
        return (stmt,)

    body = walk.transform(program.body, placed)
    remote = {r.buffer.name for stmt in walk.walk(body) for r in _remote_regions(program, stmt)}
    remote |= {use.exchange.symmetric.name} if use.exchange else set()
    for stmt in walk.walk(body):
        if isinstance(stmt, Stored) and stmt.buffer.name in remote:
            raise ProgramError(f"{stmt.buffer.name} is remote, so it takes no layout.", stmt.where)
    addresses = [peers.address_argument(peer_arguments.TABLE, name) for name in sorted(remote)]
    addresses += [use.exchange.counters] if use.exchange else []
    sources = ('#include "give_up.cuh"', *program.sources)
    params = (*program.params, *_NUMBERS, *addresses)
    return replace(program, body=body, params=params, sources=sources)


def expose_to_peers(program: Program) -> Program:
    """A peer may have written any tensor, even one that this kernel only reads. So an acquire
    counts as writing them all, and no load runs ahead of it.

    A release lets a peer overwrite what was read before it. So it counts as writing what a producer
    could still be loading: the tensors that the kernel or the loops around it copy from."""
    touched = {name: program.buffers[name] for name in sorted(walk.touches(program.body))}
    tensors = {name: buffer for name, buffer in touched.items() if buffer.space == "global"}

    def exposed(stmt: Stmt, loading: set[str]) -> Stmt:
        if isinstance(stmt, Invoke) and stmt.system and stmt.order != "relaxed":
            names = loading if stmt.order == "release" else tensors
            return replace(stmt, exposed=tuple(tensors[name] for name in tensors if name in names))
        if isinstance(stmt, (For, While)):
            loading = loading | _loaded_in(stmt.body)
        return walk.map_bodies(stmt, lambda body: (exposed(each, loading) for each in body))

    outermost = _loaded_in(program.body)
    return replace(program, body=tuple(exposed(stmt, outermost) for stmt in program.body))


def _loaded_in(body: Body) -> set[str]:
    """What it copies into shared tiles, outside its own loops."""
    copies = (s for s in body if isinstance(s, Copy) and s.dst.buffer.space == "shared")
    nested = (_loaded_in(walk.children(s)) for s in body if not isinstance(s, (For, While)))
    return {copy.src.buffer.name for copy in copies}.union(*nested)


def _remote_regions(program: Program, stmt: Stmt) -> list[Region]:
    return list(filter(peers.is_remote, regions_and_elements(program, stmt)))


def _nearest(bounds: Bounds, region: Region) -> Region:
    if not peers.is_remote(region):
        return region
    region = replace(region, origin=tuple(map(bounds.simplify, region.origin)))
    is_home = (bounds.proves(scalar.equals(region.origin[0], n)) for n in (peers.HERE, peers.RANK))
    return peers.at_home(region) if any(is_home) else region


def _group_sizes(program: Program) -> tuple[int, int]:
    least, most = 1, peer_arguments.MAX_RANKS
    for stmt in walk.walk(program.body):
        if isinstance(stmt, GroupSize):
            least, most = max(least, stmt.ranks), min(most, stmt.ranks)
        for region in _remote_regions(program, stmt) if stmt in program.body else ():
            least = max(least, (scalar.as_int(region.origin[0]) or 0) + 1)
        if least > most:
            raise ProgramError(
                f"This kernel needs a group of at least {least} ranks, and of at most {most}.",
                stmt.where,
            )
    return least, most


def _exchange(program: Program) -> Exchange | None:
    found = [stmt for stmt in walk.walk(program.body) if isinstance(stmt, Exchange)]
    for each in found:
        if each is not found[0] or each not in program.body:
            problem = "A kernel gathers or sums once, directly in the body of `with T.Kernel(...)`."
            raise ProgramError(problem, each.where)
    return next(iter(found), None)
