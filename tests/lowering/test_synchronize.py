"""The schedules shown here are run, against torch, in `test_written_schedules`."""

import re

from expecttest import assert_expected_inline

from tests.lowering.schedule.written_schedules import after, case
from torch_tilescale.lowering.ir import walk
from torch_tilescale.lowering.ir.nodes import Call, For, Group, Role
from torch_tilescale.lowering.passes.synchronize import synchronize

ORDERING = re.compile(r"ts::(wait|arrive|wgmma_wait.*|fence_proxy_async|cp_async_arrive|Named.*)")


def ordering(name, role):
    """A role's operations, and what orders them, with its main loop indented."""

    def lines(body):
        for stmt in body:
            if isinstance(stmt, Call) and (match := ORDERING.fullmatch(stmt.name)):
                yield match[1]
            inner = [*lines(walk.children(stmt))]
            if isinstance(stmt, Group) and stmt.id:
                yield ", ".join([*inner, repr(stmt.id)])
            elif isinstance(stmt, For) and inner:
                yield from (f"for {stmt.var.name}:", *(f"    {line}" for line in inner))
            else:
                yield from inner

    body = after(synchronize, *case(name)).body
    found = next(s for s in walk.walk(body) if isinstance(s, Role) and s.name == role)
    return "\n".join(lines(found.body))


def test_a_delayed_release_leaves_newer_gemms_running():
    assert_expected_inline(
        ordering("late release", "math"),
        """\
wait
'mma'
wait
'mma'
for k:
    wait
    'mma'
    wgmma_wait<2>
    arrive
wgmma_wait<1>
arrive
wgmma_wait<0>
arrive
'zero'
'out'""",
    )


def test_gemms_are_waited_for_outside_the_turn():
    assert_expected_inline(
        ordering("turns", "math"),
        """\
NamedBarrier<256>::arrive
'zero'
wait
NamedBarrier<256>::sync
wait
'score'
NamedBarrier<256>::arrive
wgmma_wait<0>
arrive
'bend'
for k:
    NamedBarrier<256>::sync
    wait
    'score'
    wait
    'mma'
    NamedBarrier<256>::arrive
    wgmma_wait<0>
    arrive
    arrive
    'bend'
wait
'mma'
wgmma_wait<0>
arrive
arrive
'out'
NamedBarrier<256>::sync""",
    )


def test_stores_by_threads_are_fenced_before_their_commit():
    assert_expected_inline(
        ordering("three roles", "scale"),
        """\
for k:
    'factor'
    wait
    wait
    'a'
    fence_proxy_async
    arrive
    fence_proxy_async
    arrive""",
    )
