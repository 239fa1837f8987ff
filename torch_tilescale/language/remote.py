"""Naming a peer's side of an access."""

from typing import Any

from torch_tilescale.language import values
from torch_tilescale.language.builder import current, mistake
from torch_tilescale.language.values import Value, to_index
from torch_tilescale.lowering.ir import peers
from torch_tilescale.lowering.ir.nodes import Region
from torch_tilescale.lowering.peer_arguments import MAX_RANKS

Peer = int | Value | None


def is_here(peer: Peer) -> bool:
    return peer is None or (isinstance(known := values.plain(peer), int) and known == peers.HERE)


def at_peer(region: Region, peer: Peer, keyword: str) -> Region:
    if is_here(peer):
        return region
    index, buffer = to_index(peer), region.buffer
    if isinstance(known := values.plain(peer), int) and not 0 <= known < MAX_RANKS:
        raise mistake(
            f"{keyword} is {known}; it must be a rank below {MAX_RANKS}, or -1 for this one."
        )
    if buffer.space != "global":
        raise mistake(f"{keyword} names a peer's tensor, and {buffer.name} is {buffer.space}.")
    if buffer.name in current().aliases:
        raise mistake(f"{buffer.name} has a safe value, which a peer's copy of it cannot have.")
    return peers.at_peer(region, index)


def between_peers(src: Region, dst: Region, src_pe: Any, dst_pe: Any) -> tuple[Region, Region]:
    if not (is_here(src_pe) or is_here(dst_pe)):
        raise mistake("A copy takes src_pe or dst_pe, and this has both.", "Go through a tile.")
    return at_peer(src, src_pe, "src_pe"), at_peer(dst, dst_pe, "dst_pe")
