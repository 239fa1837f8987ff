"""Copies to and from a peer. They are selected as local ones are, and then moved there."""

from collections.abc import Callable
from dataclasses import replace

from torch_tilescale.lowering.ir import peers, scalar, walk
from torch_tilescale.lowering.ir.nodes import (
    AsyncLoad,
    Block,
    Body,
    Buffer,
    Copy,
    Let,
    Region,
    Stmt,
    Store,
)
from torch_tilescale.lowering.ir.peers import AtPeer
from torch_tilescale.lowering.ir.scalar import Expr
from torch_tilescale.lowering.select.elementwise import Scalars
from torch_tilescale.lowering.select.site import Site


def lower_remote_copy(
    site: Site, copy: Copy | AsyncLoad, lower: Callable[[Site, Stmt], Body]
) -> Body:
    """The peer is looked up once, and not at every access."""
    is_load = peers.is_remote(copy.src)
    remote = copy.src if is_load else copy.dst
    home, program = peers.at_home(remote), site.program
    tensor, peer = home.buffer, remote.origin[0]
    far = AtPeer(f"{tensor.name}.far", tensor.dtype, tensor.shape, "global", tensor.strides)
    unaligned = program.unaligned | ({far.name} if tensor.name in program.unaligned else set())
    program = replace(program, buffers={**program.buffers, far.name: far}, unaligned=unaligned)
    there = Region(far, home.origin, home.extents)
    (block,) = lower(
        replace(site, program=program),
        replace(copy, src=there) if is_load else replace(copy, dst=there),
    )
    assert isinstance(block, Block)
    shift = scalar.var("to_peer", "int64")
    look_up = Let(shift, peers.distance(tensor, Scalars(site).value(peer)))
    accesses = [
        replace(access, buffer=tensor.name) if access.buffer == far.name else access
        for access in block.accesses
    ]
    accesses += [site.access(program.buffers[name], False) for name in sorted(walk.loaded([peer]))]
    body = _moved(block.body, far.name, site.flat(tensor), shift)
    return (replace(block, body=(look_up, *body), accesses=tuple(accesses)),)


def _moved(body: Body, name: str, flat: Buffer, shift: Expr) -> Body:
    def shifted(offset: Expr) -> Expr:
        return shift + scalar.cast(offset, "int64")

    def load(old: Expr) -> Expr:
        return flat.load(shifted(old.indices[0])) if old.source.name == name else old

    def change(stmt: Stmt) -> list[Stmt]:
        stmt = walk.map_operands(stmt, lambda expr: scalar.rewrite(expr, scalar.Load, load))
        if isinstance(stmt, Store) and stmt.buffer.name == name:
            return [replace(stmt, buffer=flat, indices=(shifted(stmt.indices[0]),))]
        return [stmt]

    return walk.transform(body, change)
