"""Reductions across a cluster. Each block sends its values to every block's inbox, and each then
combines its own inbox in the order of the ranks.

An inbox's barrier counts the bytes that land and one arrival from each of the block's warps. A
block waits for all that is sent to it, so none can be sent to a block that has exited.
"""

import itertools
import math

from torch_tilescale.lowering.dtypes import working_dtype
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.build import assign, do, registers, repeat, value_of, when
from torch_tilescale.lowering.ir.nodes import (
    Body,
    Buffer,
    ClusterReduce,
    Declare,
    Operator,
    Program,
)
from torch_tilescale.lowering.ir.scalar import Expr
from torch_tilescale.lowering.layout.lines import row_major
from torch_tilescale.lowering.machine import WARP
from torch_tilescale.lowering.passes.exchanges import Exchanges, Ring
from torch_tilescale.lowering.select.elementwise import for_each_run
from torch_tilescale.lowering.select.operators import combine
from torch_tilescale.lowering.select.site import Site
from torch_tilescale.lowering.sizes import ceildiv

_WORD_BYTES = 4
_HAS_MET = registers("cluster.has_met", dtype="bool")


def initialize_barriers(exchanges: Exchanges) -> Body:
    if not exchanges.between_blocks:
        return ()
    barriers, warps = exchanges.between_blocks.barriers, exchanges.role.team_warps
    return repeat(
        barriers.extents[0],
        lambda slot: [do("mbarrier_init", barriers.address(slot), warps)],
        "slot",
    )


def meets_late(program: Program) -> bool:
    """Peers must have started, and set up their barriers, before anything is sent to them. If only
    reductions need that, the wait comes before the first of them, and the first loads hide it."""
    schedule, (role, *_) = program.verified.schedule, program.verified.schedule.roles
    outline = program.verified.outline
    others = schedule.pipelines or outline.exposed or outline.meets
    alone = role.warps == schedule.num_warps and not others
    return alone and program.exchanges[role.name].between_blocks is not None


def with_late_meeting(site: Site, body: Body) -> Body:
    if not meets_late(site.program):
        return body
    site.needs.buffers[_HAS_MET.name] = _HAS_MET
    return (Declare(_HAS_MET), assign(_HAS_MET, False), *body, *_meet_once())


def _meet_once() -> Body:
    return when(scalar.tirx.Not(_HAS_MET.load(0)), [do("cluster_wait"), assign(_HAS_MET, True)])


def lower_cluster_reduce(site: Site, reduce: ClusterReduce) -> Body:
    site.refuse_in_turn(reduce.where)
    ring = site.exchanges.between_blocks
    assert ring
    counter = site.counter(f"{ring.name}.position")
    cluster, thread, position = site.program.cluster, site.role.thread, counter.load(0)
    slot = site.role.team * ring.slots + value_of(f"ring_slot<{ring.slots}>", position)
    barrier = ring.barriers.address(slot)
    *starts, words = itertools.accumulate(
        (cluster * math.prod(fragment.extents) for fragment in reduce.fragments), initial=0
    )
    parcels = [
        _Parcel(site, ring, fragment, slot * ring.stride + start)
        for fragment, start in zip(reduce.fragments, starts, strict=True)
    ]
    arrival = when(
        scalar.equals(thread, 0),
        [do("arrive_expect_bytes", barrier, words * _WORD_BYTES)],
        when(scalar.equals(thread % WARP, 0), [do("arrive", barrier)]),
    )
    return (
        *(_meet_once() if meets_late(site.program) else ()),
        do("sync_warp"),  # A warp's arrival says that all its lanes have read the last slot.
        *(stmt for parcel in parcels for stmt in parcel.send(barrier)),
        *arrival,
        do("wait", barrier, value_of(f"ring_phase<{ring.slots}>", position)),
        *(s for p, op in zip(parcels, reduce.operators, strict=True) for s in p.gather(op)),
        assign(counter, value_of(f"ring_next<{ring.slots}>", position)),
    )


class _Parcel:
    """One fragment's part of a slot. The ranks' values of an element lie side by side."""

    def __init__(self, site: Site, ring: Ring, fragment: Buffer, start: Expr) -> None:
        self._site, self._fragment, self._start = site, fragment, start
        self._inbox, self._held = site.flat(ring.buffer), site.flat(fragment)
        self._layout, self._cluster = site.layouts[fragment.name], site.program.cluster
        self._dtype = working_dtype(fragment.dtype)

    def _place(self, indices: list[Expr]) -> Expr:
        element = row_major(indices, self._layout.shape)
        return self._start + self._site.bounds.simplify(element * self._cluster)

    def send(self, barrier: Expr) -> Body:
        """The threads that hold an element share the peers among them."""
        site, copies = self._site, self._layout.copies

        def element(register: Expr, indices: list[Expr]) -> Body:
            value = scalar.cast(self._held.load(register), self._dtype)
            word = value_of("from_bits<uint>", value, dtype="uint32")
            rank = value_of("block_index") % self._cluster
            address = self._inbox.address(self._place(indices) + rank)

            def to_peer(lap: Expr) -> Body:
                peer = site.bounds.simplify(
                    lap * copies + self._layout.copy_number(site.role.thread)
                )
                exists = site.bounds.simplify(peer < self._cluster)
                return when(exists, [do("send_word", address, word, barrier, peer)])

            return repeat(ceildiv(self._cluster, copies), to_peer, "lap", site.bounds)

        return for_each_run(site, self._layout, 1, element, in_registers=True)

    def gather(self, operator: Operator) -> Body:
        site, dtype = self._site, self._dtype
        total = site.temporary(f"{self._fragment.name}.total", dtype=dtype)
        kind = {"float32": "float", "int32": "int", "uint32": "uint"}[dtype]

        def element(register: Expr, indices: list[Expr]) -> Body:
            def value(rank: Expr | int) -> Expr:
                word = self._inbox.load(self._place(indices) + rank)
                return value_of(f"from_bits<{kind}>", word, dtype=dtype)

            def take(peer: Expr) -> Body:
                return (assign(total, combine(operator, total.load(0), value(peer + 1))),)

            return (
                Declare(total),
                assign(total, value(0)),
                *repeat(self._cluster - 1, take, "peer", site.bounds),
                assign(self._held, scalar.cast(total.load(0), self._fragment.dtype), register),
            )

        return for_each_run(site, self._layout, 1, element, in_registers=True)
