"""A gather that runs behind a kernel's tiles: spare warps send, and each load waits for its rows.

The shard leaves in pieces, nearest peer first. A warp takes the next piece by a ticket, and waits
for nothing until none is left. So any one resident block of a rank sends all that its peers wait
for, whichever of its other blocks have yet to start.

Counter 0 gives the tickets. Each other one counts the pieces that have arrived of one band of one
slot of the inbox.
"""

from collections.abc import Callable, Sequence

from torch_tilescale.lowering import peer_arguments
from torch_tilescale.lowering.ir import peers, scalar
from torch_tilescale.lowering.ir.build import assign, do, registers, value_of, when
from torch_tilescale.lowering.ir.nodes import (
    Body,
    Comment,
    Declare,
    For,
    Let,
    Program,
    Region,
    Stmt,
    While,
)
from torch_tilescale.lowering.ir.peers import Gather
from torch_tilescale.lowering.ir.scalar import Expr, tirx
from torch_tilescale.lowering.machine import WARP
from torch_tilescale.lowering.select.elementwise import Scalars
from torch_tilescale.lowering.select.site import Site

# Each piece ends with a release, which waits a round trip for its stores.
_PIECE_BYTES = 16 << 10
# A tile of this many rows reads one or two counters.
_BAND_ROWS = 128
TICKET = registers("gather.ticket")


class _Pieces:
    """How the shard is cut. `setup` binds the numbers."""

    def __init__(self, gather: Gather) -> None:
        self.gather, self.setup = gather, list[Stmt]()
        self._counters = peers.address_argument(peer_arguments.COUNTERS, gather.inbox.name)
        self.length = _PIECE_BYTES // gather.shard.element_bytes
        self.rows, self.columns = (scalar.cast(n, "int64") for n in gather.shard.shape)
        self.slots = peers.RANKS - 1
        self.count = self.let("pieces", self.covering(self.rows * self.columns))
        most_bands = (peer_arguments.COUNTER_COUNT - 1) // tirx.max(self.slots, 1)
        fewest = tirx.max(self.covering(self.columns * _BAND_ROWS), self.count // most_bands + 1)
        self.in_band = self.let("band_pieces", fewest)
        self.bands = self.let("bands", (self.count + self.in_band - 1) // self.in_band)

    def let(self, name: str, value: Expr) -> Expr:
        self.setup.append(let := _count(name, value))
        return let.var

    def covering(self, elements: Expr) -> Expr:
        return scalar.cast((elements + (self.length - 1)) // self.length, "int32")

    def counter(self, index: Expr | int) -> Expr:
        return scalar.call(scalar.pointer_to("int32"), "ts::word_of", self._counters, index)

    def index_of(self, slot: Expr, band: Expr) -> Expr:
        return 1 + slot * self.bands + band

    def wait(self, slot: Expr, band: Expr) -> Stmt:
        expected = tirx.min(self.count - band * self.in_band, self.in_band)
        counter = self.counter(self.index_of(slot, band))
        return do("wait_for<ts::Until::ge>", counter, expected, peers.PATIENCE)


def _count(name: str, value: Expr) -> Let:
    return Let(scalar.var(name), value, (0, 2**31 - 1))


def _loop(name: str, start: Expr | int, stop: Expr, body: Callable[[Expr], Stmt]) -> For:
    index = scalar.var(name)
    return For(index, scalar.lift(start), stop, (body(index),))


def gather_of(program: Program) -> Gather | None:
    return program.peers.gather if program.peers else None


def senders(program: Program, warp: Expr, warps: range) -> Body:
    """What these warps do for the gather. With no spare warp, all send before their roles."""
    if (gather := gather_of(program)) is None:
        return ()
    plan, busy = program.verified, set[int]()
    for role in plan.schedule.roles:
        busy.update(range(role.warps_lo, role.warps_hi))
    spare = set(range(plan.schedule.num_warps)) - busy
    if not spare:
        return _send(_Pieces(gather))
    mask = sum(1 << number for number in spare.intersection(warps))
    is_spare = scalar.equals(scalar.const(mask, "int64") >> scalar.cast(warp, "int64") & 1, 1)
    return when(is_spare, _send(_Pieces(gather))) if mask else ()


def _send(pieces: _Pieces) -> Body:
    shard, inbox, ticket = pieces.gather.shard, pieces.gather.inbox, TICKET.load(0)
    lane, total = value_of("thread_index") % WARP, pieces.slots * pieces.count
    is_first = scalar.equals(lane, 0)
    take = (
        *when(is_first, [assign(TICKET, value_of("atomic_add", pieces.counter(0), 1))]),
        assign(TICKET, value_of("shuffle_xor", ticket, lane)),  # Every lane reads lane 0's.
    )
    slot = _count("slot", ticket // pieces.count)
    piece = _count("piece", ticket - slot.var * pieces.count)
    peer = _count("peer", (peers.RANK + slot.var + 1) % peers.RANKS)
    size, start = pieces.rows * pieces.columns, scalar.cast(piece.var, "int64") * pieces.length
    there = peers.distance(inbox, peer.var) + scalar.cast(slot.var, "int64") * size + start
    ends = (
        registers(t.name, dtype=t.dtype).address(at) for t, at in ((inbox, there), (shard, start))
    )
    length = scalar.cast(tirx.min(size - start, pieces.length), "int32")
    index = scalar.cast(pieces.index_of(slot.var, piece.var // pieces.in_band), "int64")
    # The copy ends with the warp's barrier, so lane 0's release covers every lane's stores.
    arrival = do("count_release", pieces.counter(peers.distance(inbox, peer.var, 4) + index))
    send = (
        slot,
        piece,
        peer,
        do("copy_run_by_warp", *ends, length, lane),
        *when(is_first, [arrival]),
    )
    # One warp stays for all that is due, so that nothing lands after the kernel has ended.
    everything = _loop(
        "slot",
        0,
        pieces.slots,
        lambda s: _loop("band", 0, pieces.bands, lambda b: pieces.wait(s, b)),
    )
    return (
        Comment(f"Sends {shard.name} to the peers."),
        *pieces.setup,
        Declare(TICKET),
        assign(TICKET, 0),
        *take,
        While(ticket < total, (*send, *take)),
        *when(tirx.And(is_first, scalar.equals(ticket, total)), [everything]),
        do("sync_warp"),
    )


def wait_for_tile(site: Site, tile: Region) -> Sequence[Stmt]:
    """Before a copy of this region. A loop along the same rows pays for one comparison a step."""
    gather = gather_of(site.program)
    if gather is None or tile.buffer.name != gather.inbox.name:
        return ()
    pieces, height = _Pieces(gather), tile.extents[1]
    slot, top, _ = (Scalars(site).value(index) for index in tile.origin)
    first, end = (
        tirx.min(tirx.max(scalar.cast(row, "int64"), 0), pieces.rows) * pieces.columns
        for row in (top, top + height)
    )
    low = pieces.let("first_band", scalar.cast(first // pieces.length, "int32") // pieces.in_band)
    high = pieces.let("end_band", (pieces.covering(end) + pieces.in_band - 1) // pieces.in_band)
    seen_slot, seen_row = (site.counter(f"gather.{name}{height}") for name in ("slot", "row"))
    is_new = tirx.Or(tirx.NE(seen_slot.load(0), slot + 1), tirx.NE(seen_row.load(0), top))
    waits = [*pieces.setup, _loop("band", low, high, lambda band: pieces.wait(slot, band))]
    return when(
        is_new,
        [
            *when(tirx.And(slot >= 0, slot < pieces.slots), waits),
            do("fence_proxy_global"),
            assign(seen_slot, slot + 1),
            assign(seen_row, top),
        ],
    )
