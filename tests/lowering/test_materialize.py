"""The schedules shown here are run, against torch, in `test_written_schedules`."""

from expecttest import assert_expected_inline

from tests.lowering.schedule.written_schedules import after, case
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.build import do
from torch_tilescale.lowering.ir.nodes import Call, For, If, Role
from torch_tilescale.lowering.ir.show import show_body
from torch_tilescale.lowering.passes.materialize import materialize
from torch_tilescale.lowering.passes.software_pipeline import Part, SoftwarePipeline


def test_barriers_budgets_and_branches():
    def without_work(stmt):
        return [Call(f"role {stmt.name}")] if isinstance(stmt, Role) else [stmt]

    body = walk.transform(after(materialize, *case("teams")).body, without_work)
    assert_expected_inline(
        show_body([s for s in body if isinstance(s, (If, Call))]),
        """\
if warp == 0:
    if ts::elect_one():
        for slot in unroll(0, 3):
            call(name=ts::mbarrier_init, args=(address_of(ab.full[slot]), 1))
        for slot in unroll(0, 3):
            call(name=ts::mbarrier_init, args=(address_of(ab.empty[slot]), 4))
        call(name=ts::fence_barrier_init)
    call(name=ts::sync_warp)
call(name=ts::sync_block)
if warp < 4:
    call(name=ts::shrink_registers<40>)
    if warp < 1:
        comment(text=Role feed: warps 0 to 0, one thread.)
        if ts::elect_one():
            call(name=role feed)
else:
    call(name=ts::grow_registers<232>)
    comment(text=Role math: warps 4 to 11, 2 teams.)
    call(name=role math)
""",
    )


def test_a_producer_fills_its_ring():
    body = after(materialize, *case("tma")).body
    feed = next(s for s in walk.walk(body) if isinstance(s, Role) and s.name == "feed")
    assert_expected_inline(
        show_body([s for s in feed.body if isinstance(s, For)]),
        """\
for k in serial(0, k_end):
    call(name=ts::wait, args=(address_of(ab.empty[ts::ring_slot<3>(ab.filling[0])]), ts::ring_phase<3>(ab.filling[0]) ^ 1))
    placed(slots={a: ts::ring_slot<3>(ab.filling[0])}, produces=(a, b), lag=0, asynchronous=True, barrier=address_of(ab.full[ts::ring_slot<3>(ab.filling[0])])):  # a
        copy(src=A[x * 64:+64, k * 32:+32], dst=a, prefer=tma, engine=tma)  # a
    placed(slots={b: ts::ring_slot<3>(ab.filling[0])}, produces=(a, b), lag=0, asynchronous=True, barrier=address_of(ab.full[ts::ring_slot<3>(ab.filling[0])])):  # b
        copy(src=B[k * 32:+32, y * 64:+64], dst=b, engine=tma)  # b
    block(accesses=(handoff write a, handoff write b), lag=0):
        call(name=ts::arrive, args=(address_of(ab.full[ts::ring_slot<3>(ab.filling[0])])))
    ab.filling[0] = ts::ring_next<3>(ab.filling[0])
    boundary(of=step)
""",
    )


def test_a_lag_gives_a_prologue_and_an_epilogue():
    parts = [Part(0, lambda i: (do("load", i),)), Part(2, lambda i: (do("use", i),))]
    loop = For(scalar.var("k"), scalar.const(0), scalar.var("n"), ())
    lines = show_body(SoftwarePipeline(parts).counted(loop, if_empty=())).splitlines()
    assert_expected_inline(
        "\n".join(line for line in lines if "boundary" not in line),
        """\
k_end = n
if 0 < k_end:
    call(name=ts::load, args=(0))
    if k_end > 1:
        call(name=ts::load, args=(1))
    for k in serial(2, k_end):
        call(name=ts::load, args=(k))
        call(name=ts::use, args=(k - 2))
    if k_end >= 2:
        call(name=ts::use, args=(k_end - 2))
    call(name=ts::use, args=((k_end + 1) - 2))""",
    )
