"""Valid schedules of the programs in `scheduled_programs`, and the means to run them."""

import functools
from dataclasses import replace

import torch

import torch_tilescale
import torch_tilescale.language as T
from tests.lowering.schedule import scheduled_programs as programs
from torch_tilescale.lowering import pipeline

S, ROOT = T.WSSync, T.WSScope.ROOT
TAKE, GIVE = T.WSTurn.take(), T.WSTurn.give()
# (n, m): none, one, fewer than the rings' depths, and more.
TRIPS = ((0, 1), (1, 0), (2, 2), (3, 1), (8, 3))


def fill(name, *operations, stage=0):
    return [S.producer_acquire(name, stage), *operations, S.producer_commit(name, stage)]


def use(name, *operations, stage=0, delay=0):
    return [S.consumer_wait(name, stage), *operations, S.consumer_release(name, stage, delay)]


def role(name, low, high, **options):
    return T.WSRole(name, warps_lo=low, warps_hi=high, **options)


def schedule(scopes, pipelines, roles=None, **options):
    """`pipelines` maps a name to its buffers and depth. By default "math" and "feed" work."""
    roles = roles or [role("math", 0, 4), role("feed", 4, 5)]
    return T.WSSchedule(
        -(-max(r.warps_hi for r in roles) // 4) * 4,
        roles,
        [
            T.WSPipeline(name, buffers.split(), depth)
            for name, (buffers, depth) in pipelines.items()
        ],
        [T.WSScope(name, bodies) for name, bodies in scopes.items()],
        **options,
    )


def plain(depth=3, delay=0, feed=None, math=None, root=None, **options):
    """The usual producer and consumer, with any of their lists replaced."""
    root = {"feed": ["k"], "math": ["zero", "k", "out"], **(root or {})}
    loop = {"feed": feed or fill("ab", "a", "b"), "math": math or use("ab", "mma", delay=delay)}
    return schedule({ROOT: root, "k": loop}, {"ab": ("a b", depth)}, **options)


def alone(lead, delay, start=(), step=(), **options):
    loop = [*step, *fill("ab", "a", "b"), *use("ab", "mma", stage=lead, delay=delay)]
    scopes = {ROOT: {"all": [*start, "zero", "k", "out"]}, "k": {"all": loop}}
    return schedule(scopes, {"ab": ("a b", 4)}, [role("all", 0, 4)], **options)


def nested(a_depth=2, b_depth=2, delay=0, feed=None, math=None, **options):
    scopes = {
        ROOT: {"feed": ["i"], "math": options.pop("root", ["zero", "i", "out"])},
        "i": {"feed": feed or [*fill("b", "b"), "j"], "math": math or use("b", "j", delay=delay)},
        "j": {"feed": fill("a", "a"), "math": use("a", "mma", delay=delay)},
    }
    return schedule(scopes, {"a": ("a", a_depth), "b": ("b", b_depth)}, **options)


def counting(stage=0, delay=0):
    count = [T.WSOpRef("hold", stage=0), "next"]
    return plain(
        feed=[*count, *fill("ab", "a", "b", stage=stage)],
        math=[*count, *use("ab", "mma", stage=2 * stage, delay=delay)],
        root={"feed": ["start", "k"], "math": ["start", "zero", "k", "out"]},
    )


def two_loops():
    scopes = {
        ROOT: {"feed": ["j", "k"], "math": ["zero", "j", "k", "out"]},
        "j": {"feed": fill("ab", "a0", "b0"), "math": use("ab", "mma0")},
        "k": {"feed": fill("ab", "a", "b"), "math": use("ab", "mma", delay=1)},
    }
    return schedule(scopes, {"ab": ("a b", 3)})


def chained(math, **options):
    scopes = {
        ROOT: {"feed": [*fill("a", "a"), "k"], "math": ["zero", *use("a", "k"), "out"]},
        "k": {"feed": [*fill("key", "key"), *fill("b", "b")], "math": math},
    }
    return schedule(scopes, {"a": ("a", 1), "key": ("key", 2), "b": ("b", 3)}, **options)


def three_roles(stage=0):
    scopes = {
        ROOT: {"feed": ["k"], "scale": ["k"], "math": ["zero", "k", "out"]},
        "k": {
            "feed": [*fill("raw", "raw"), *fill("b", "b", stage=stage)],
            "scale": [
                T.WSOpRef("factor", stage=0),
                *use("raw", *fill("a", "a", stage=stage), stage=stage),
            ],
            "math": use("a", *use("b", "mma"), delay=1),
        },
    }
    roles = [role("math", 0, 4), role("feed", 4, 5), role("scale", 5, 8)]
    return schedule(scopes, {"raw": ("raw", 2), "a": ("a", 2), "b": ("b", 2)}, roles)


def in_memory(math, pipelined="a b", **options):
    loop = {"feed": fill("p", *pipelined.split()), "math": math}
    scopes = {ROOT: {"feed": ["k"], "math": ["zero", "k"]}, "k": loop}
    return schedule(scopes, {"p": (pipelined, 2)}, **options)


def grid(**fields):
    return plain(delay=1, grid=T.WSGrid(**fields))


WIDE_FEED = [role("math", 0, 4), role("feed", 4, 6)]
PERSISTENT = T.WSGrid(persistent=True)
TEAMS = {
    "roles": [role("feed", 0, 1, max_nreg=40), role("math", 4, 12, max_nreg=232, teams=2)],
    "grid": PERSISTENT,
}
TEAM_ROOT = {"math": ["zero", TAKE, "k", GIVE, "out"]}
TWO_WARPGROUPS = [role("feed", 0, 1, max_nreg=24), role("math", 4, 12, max_nreg=240)]

# Each name has the program's maker, its arguments and the schedule.
CASES = {
    "tma": (programs.gemm, ["tma"], plain()),
    "depth 1": (programs.gemm, [], plain(depth=1)),
    "late release": (programs.gemm, [], plain(depth=4, delay=2)),
    "tma and cp.async": (programs.gemm, ["cp_async"], plain(delay=1, roles=WIDE_FEED)),
    "tma and stores": (programs.gemm, ["sync"], plain(delay=1, roles=WIDE_FEED)),
    "one role": (programs.gemm, [], alone(lead=2, delay=1)),
    "nested": (programs.nested, [], nested(delay=1, grid=PERSISTENT)),
    "nested, outer lag": (
        programs.nested,
        [],
        nested(feed=[*fill("b", "b"), T.WSOpRef("j", stage=1)]),
    ),
    "while": (programs.counting, [], counting()),
    "while, lags": (programs.counting, [], counting(stage=1, delay=1)),
    "while, one role": (programs.counting, [], alone(2, 1, ["start"], ["hold", "next"])),
    "guards": (programs.guarded, [], plain(delay=1)),
    "guards, lags": (programs.guarded, [], alone(lead=2, delay=1, grid=PERSISTENT)),
    "stale slot": (programs.guarded, [True], plain(depth=1)),
    "one ring, two loops": (programs.two_loops, [], two_loops()),
    "chained": (programs.chained, [], chained([*use("key", "score"), "bend", *use("b", "mma")])),
    "rotated": (
        programs.chained,
        [],
        chained([*use("key", "score"), T.WSOpRef("bend", stage=1), *use("b", "mma", stage=2)]),
    ),
    "turns": (
        programs.chained,
        [128],
        chained(
            [TAKE, *use("key", "score", *use("b", "mma", GIVE, stage=1)), "bend"],
            roles=TWO_WARPGROUPS,
        ),
    ),
    "three roles": (programs.scaled, [], three_roles()),
    "three roles, lags": (programs.scaled, [], three_roles(stage=1)),
    "in place": (
        programs.in_memory,
        [],
        in_memory([T.WSOpRef("add", stage=1), *use("p", "double", "mma"), "hold"]),
    ),
    "no pipeline for a": (
        programs.in_memory,
        [],
        in_memory(
            ["a", "double", *use("p", "mma"), "hold", "add"],
            pipelined="b",
            grid=T.WSGrid(persistent=True, cluster=2),
        ),
    ),
    "teams": (programs.gemm, [], plain(delay=1, root=TEAM_ROOT, **TEAMS)),
    "teams, nested": (programs.nested, [], nested(root=["zero", TAKE, "i", GIVE, "out"], **TEAMS)),
    "teams, guards": (programs.guarded, [], plain(delay=1, root=TEAM_ROOT, **TEAMS)),
    "cluster": (programs.gemm, ["cp_async"], grid(persistent=True, cluster=2, panel=2)),
}


@functools.cache
def subject_of(maker, *arguments):
    return maker(*arguments)


def case(name):
    maker, arguments, written = CASES[name]
    return subject_of(maker, *arguments), written


def compiled(subject, written):
    return torch_tilescale.compile(subject.program, schedule=written)


def after(last, subject, written):
    """The program once the pass `last` has run, checked after every pass."""
    passes = pipeline.PASSES[: pipeline.PASSES.index(last) + 1]
    return pipeline.run(replace(subject.program, schedule=written), passes, validating=True)


def check(subject, kernel, device="cpu", trips=TRIPS, shape=(130, 72)):
    """Small integers make every order of summation exact."""
    depth = programs.STEP * programs.STEPS
    a, b = (torch.randint(-1, 2, size).float() for size in ((shape[0], depth), (depth, shape[1])))
    for n, m in trips:
        c = torch.full(shape, torch.nan, device=device)
        kernel(a.to(device, torch.half), b.to(device, torch.half), c, n, m)
        torch.testing.assert_close(
            c.cpu(), subject.expected(a, b, n, m), rtol=0, atol=0, msg=f"wrong at {n=}, {m=}"
        )
