import linecache
from dataclasses import replace

import pytest
from expecttest import assert_expected_inline

import torch_tilescale
import torch_tilescale.language as T
from tests.lowering.schedule import scheduled_programs as programs
from tests.lowering.schedule import written_schedules as written
from tests.lowering.schedule.scheduled_programs import named
from tests.lowering.schedule.written_schedules import GIVE, ROOT, TAKE, S, fill, plain, role, use
from torch_tilescale.lowering.errors import CompileError, DeadlockError, ScheduleError

MATH, FEED, SPARE = role("math", 0, 4), role("feed", 4, 5), role("spare", 5, 6)
ACQUIRE, COMMIT = fill("ab")
WAIT, RELEASE = use("ab")
LOOP, MMA, LOAD = 'named("k")', 'named("mma")', 'named("a")'


def refusal(schedule, maker=programs.gemm, *arguments, kind=ScheduleError):
    with pytest.raises(kind) as caught:
        written.compiled(written.subject_of(maker, *arguments), schedule)
    return caught.value


def points_at(error, text):
    return any(text in linecache.getline(at.file, at.line) for at in error.locations)


def with_scope(scope, bodies, schedule=None):
    """The schedule with one scope added, or with these roles' lists in it replaced."""
    schedule = schedule or plain()
    scopes = {s.id: s.bodies for s in schedule.scopes}
    scopes[scope] = {**scopes.get(scope, {}), **bodies}
    return replace(schedule, scopes=[T.WSScope(*item) for item in scopes.items()])


def with_spare(*loop):
    return with_scope("k", {"spare": loop}, plain(roles=[MATH, FEED, SPARE], root={"spare": ["k"]}))


def with_pipelines(*pipelines, **lists):
    return replace(plain(**lists), pipelines=[T.WSPipeline(*p) for p in pipelines])


def teams(root=written.TEAM_ROOT, **changes):
    return plain(root=root, **{**written.TEAMS, **changes})


AB, A, B = ("ab", ["a", "b"], 2), ("a", ["a"], 2), ("b", ["b"], 2)
# fmt: off
# The message, a line that the error points at, and the schedule of `programs.gemm`.
OF_A_GEMM = [
    ("at least one role", "replace(", replace(plain(), roles=[])),
    ("'math' and 'feed' both take warp 3", "T.WSRole(", plain(roles=[MATH, role("feed", 3, 5)])),
    ("warps_hi=5, and num_warps is 4", "T.WSRole(", replace(plain(), num_warps=4)),
    ("Two roles are named 'feed'", "T.WSRole(", plain(roles=[MATH, FEED, role("feed", 5, 6)])),
    ("these differ: 'feed' 0, 'spare' 40", "T.WSRole(", replace(with_spare(), roles=[MATH, FEED, replace(SPARE, max_nreg=40)])),
    ("'spare' has nothing to do in the root", "T.WSRole(", plain(roles=[MATH, FEED, SPARE])),
    ("holds acc, which is not a shared buffer", "alloc_fragment", with_pipelines(AB, ("p", ["acc"], 1))),
    ("holds other, which is not a shared buffer", "T.WSPipeline(", with_pipelines(AB, ("p", ["other"], 1))),
    ("a is in pipeline 'ab', and again in 'a'", "T.WSPipeline(", with_pipelines(AB, A)),
    ("Two pipelines are named 'a'", "T.WSPipeline(", with_pipelines(A, ("a", ["b"], 1))),
    ("needs one producer, and has none", "T.WSPipeline(", with_scope("k", {"feed": [], "math": use("ab", "a", "b", "mma")})),
    ("needs one consumer, and has none", "T.WSPipeline(", with_scope("k", {"feed": fill("ab", "a", "b", "mma"), "math": []})),
    ("needs one producer, and has ['feed', 'spare']", "T.WSPipeline(", with_spare(*fill("ab"))),
    ("needs one consumer, and has ['math', 'spare']", "T.WSPipeline(", with_spare(*use("ab"))),
    ("'math' is on both sides", "T.WSPipeline(", with_scope("k", {"feed": [], "math": [*fill("ab", "a", "b"), *use("ab", "mma")]})),
    ("unknown role 'nobody'", "T.WSScope(", with_scope("k", {"nobody": []})),
    ("unknown pipeline 'other'", "producer_acquire", plain(feed=fill("other", "a", "b"))),
    ("'b' is never placed", 'named("b")', plain(feed=fill("ab", "a"))),
    ("no operation with that id", LOOP, plain(feed=fill("ab", "a", "b", "c"))),
    ("has a scope 'other', and the kernel has none", "T.WSScope(", with_scope("other", {})),
    ("no scope for the kernel's body", "replace(", replace(plain(), scopes=plain().scopes[1:])),
    (f"places '{ROOT}' in scope 'k'", "T.WSScope(", plain(feed=[ROOT, *fill("ab", "a", "b")])),
    ("never enters it", LOOP, plain(root={"math": ["zero", "out"]})),
    ("places 'k' twice", LOOP, plain(root={"feed": ["k", "k"]})),
    ("places 'k' in scope 'k', but", LOOP, plain(feed=["k", *fill("ab", "a", "b")])),
    ("places 'zero' in scope 'k', but", 'named("zero")', plain(math=["zero", *use("ab", "mma")])),
    ("'zero' cannot be a scope", 'named("zero")', with_scope("zero", {})),
    ("places 'mma' twice", MMA, plain(math=use("ab", "mma", "mma"))),
    ("'out' is placed twice, in roles", 'named("out")', plain(root={"feed": ["k", "out"]})),
    ("'a' is placed twice, in roles", LOAD, plain(math=use("ab", "a", "mma"))),
    ("writes b in 'b', outside the protection", 'named("b")', plain(feed=[*fill("ab", "a"), "b"])),
    ("reads a in 'mma', outside the protection", MMA, plain(math=[*use("ab"), "mma"])),
    ("race on b, which no pipeline protects", MMA, with_pipelines(("ab", ["a"], 2))),
    ("acc is used across roles", 'named("zero")', plain(root={"feed": ["zero", "k"], "math": ["k", "out"]})),
    ("while that span is still open", "consumer_wait", plain(math=[WAIT, *use("ab", "mma")])),
    ("while that span is still open", LOOP, plain(root={"math": ["zero", WAIT, "k", RELEASE, "out"]})),
    ("with no such span open", "consumer_release", plain(math=[RELEASE, WAIT, "mma"])),
    ("leaves T.WSSync.producer_acquire('ab') open", "producer_acquire", plain(feed=[ACQUIRE, "a", "b"])),
    ("at stage 0 and closes it at stage 1", LOOP, plain(math=[WAIT, "mma", S.consumer_release("ab", 1)])),
    ("ties 'mma' to stages [0, 1]", MMA, with_pipelines(A, B, feed=[*fill("a", "a"), *fill("b", "b")], math=use("a", *use("b", "mma", stage=1)))),
    ("they need a loop that starts at 0", "stage=1", plain(root={"math": ["zero", "k", T.WSOpRef("out", stage=1)]})),
    ("must then be its only one", LOOP, plain(math=[*use("ab", "mma", delay=1), *use("ab")])),
    ("committed 2 times and released 1 times", LOOP, plain(feed=[*fill("ab", "a"), *fill("ab", "b")])),
    ("deadlocks when 'k' runs 2 times", MMA, plain(depth=1, delay=1)),
    ("deadlocks when 'k' runs 17 times", MMA, plain(depth=7, delay=8)),
    ("changes the result", 'named("zero")', plain(root={"math": ["k", "zero", "out"]})),
    ("changes the result", MMA, plain(feed=[*fill("ab"), *fill("ab", "a", "b")], math=[*use("ab", "mma"), *use("ab")])),
    ("uses a while 'a' may still be loading it", LOAD, plain(feed=fill("ab", "a", "b", "mma"), math=use("ab"))),
    ("take and give its turn in pairs", LOOP, plain(math=[GIVE, *use("ab", "mma"), TAKE])),
    ("needs several teams or warpgroups", "T.WSRole(", plain(math=[TAKE, *use("ab", "mma"), GIVE])),
    ("the grid must be persistent", "T.WSRole(", teams(grid=T.WSGrid())),
    ("exactly once, in the root scope", "T.WSRole(", teams(root=None)),
    ("must come while it has the turn", "consumer_wait", teams(root={"math": [TAKE, "zero", GIVE, "k", "out"]})),
    ("has nothing to share", "cluster_axis=2", plain(grid=T.WSGrid(cluster=2, cluster_axis=2))),
]
# The same, with another program and its arguments.
OF_OTHERS = [
    ("prefers TMA", LOOP, written.schedule({ROOT: {"math": ["zero", "k", "out"]}}, {}, [MATH]), programs.gemm, "tma"),
    ("can hold only loads", LOAD, written.grid(cluster=2), programs.gemm, "sync"),
    ("would find in b nothing", 'named("b")', plain(depth=2), programs.guarded, True),
    ("i is used across roles", 'named("start")', with_scope(ROOT, {"feed": ["k"]}, written.counting()), programs.counting),
    ("changes the result", 'named("hold")', with_scope("k", {"feed": ["next", "hold", *fill("ab", "a", "b")]}, written.counting()), programs.counting),
    ("length depends on data", "while i[0]", replace(with_scope(ROOT, {"math": ["start", *written.TEAM_ROOT["math"]]}, written.counting()), num_warps=12, **written.TEAMS), programs.counting),
    ("need a loop that starts at 0", 'named("j")', with_scope("j", {"math": use("ab", "mma0", delay=1)}, written.two_loops()), programs.two_loops),
    ("the length of 'j' varies along axis 0", 'named("j")', written.nested(grid=T.WSGrid(cluster=2)), programs.nested),
    ("writes pipelines ['a', 'b'] in one operation", LOOP, written.schedule({ROOT: {"math": ["zero", "k", "out"]}}, {"a": ("a", 1), "b": ("b", 1)}, [MATH]), programs.gemm),
]
# fmt: on


@pytest.mark.parametrize("row", OF_A_GEMM + OF_OTHERS, ids=lambda row: row[0])
def test_a_bad_schedule_is_refused_at_its_line(row):
    message, line, *arguments = row
    error = refusal(*arguments)
    assert message in error.problem
    assert points_at(error, line), str(error)


def test_a_deadlock_shows_its_cycle():
    error = refusal(plain(depth=1, delay=1), kind=DeadlockError)
    assert_expected_inline(
        error.details,
        """\
  'math' is at T.WSSync.consumer_wait('ab') in iteration [1], waiting for 'feed'
  'feed' is at T.WSSync.producer_acquire('ab') in iteration [1], waiting for 'math'""",
    )


def test_a_deadlock_that_needs_two_long_loops_is_found():
    """The next `i`'s run of `j` fills its ring before this `i` has committed `b`."""

    @T.prim_func
    def program(X: T.Tensor((64, 64), "float32"), n: T.int32):
        with T.Kernel(1):
            a, b = T.alloc_shared(64, "float32"), T.alloc_shared(64, "float32")
            total = T.alloc_fragment(64, "float32")
            for i in T.serial(n, annotations=named("i")):
                for j in T.serial(n, annotations=named("j")):
                    T.fill(a, j, annotations=named("a"))
                    T.copy(a, total, annotations=named("take"))
                T.fill(b, i, annotations=named("b"))
                T.copy(b, X[i, 0], annotations=named("out"))

    scopes = {
        ROOT: {"feed": ["i"], "math": ["i"]},
        "i": {
            "feed": [T.WSOpRef("j", stage=0), *fill("b", "b", stage=1)],
            "math": ["j", *use("b", "out")],
        },
        "j": {"feed": fill("a", "a"), "math": use("a", "take")},
    }
    schedule = written.schedule(scopes, {"a": ("a", 4), "b": ("b", 2)})
    with pytest.raises(DeadlockError, match="'i' runs 2 times and 'j' runs 6 times"):
        torch_tilescale.compile(program, schedule=schedule)


def odd_statements():
    @T.prim_func
    def program(X: T.Tensor((8, 64), "float32"), Y: T.Tensor((8, 64), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared(64, "float32")
            T.copy(X[0, 0], tile, annotations=named("load"))
            for i in T.unroll(2, annotations=named("unrolled")):
                T.copy(X[i, 0], tile)
            for i in T.serial(0, 4, 2, annotations=named("strided")):
                T.copy(X[i, 0], tile)
            for j in T.Parallel(64, annotations=named("parallel")):
                X[1, j] = 0
            with T.ws_op("group"):
                Y[0, 0] = 1
                Y[0, 1] = 2
            T.fill(tile, 1, annotations=named("refill"))
            if tile[0] > 0:
                for i in T.serial(2, annotations=named("steered")):
                    T.copy(X[i, 0], Y[i, 0], annotations=named("move"))
            T.copy(tile, Y[7, 0])

    return programs.Subject(program, None)


ODD = ["load", "unrolled", "strided", "parallel", "group", "refill", "steered", "copy_Y"]
BLOCKED_TURN = [*ODD[:6], TAKE, "steered", GIVE, "copy_Y"]


# fmt: off
OF_ODD_STATEMENTS = [
    ("it is unrolled", "T.unroll", ODD, {"unrolled": {}}, {}),
    ("its step is not 1", "T.serial(0, 4, 2", ODD, {"strided": {}}, {}),
    ("not a serial or `while` loop", "T.Parallel", ODD, {"parallel": {}}, {}),
    ("not a serial or `while` loop", "T.ws_op", ODD, {"group": {}}, {}),
    ("This statement has no id", "Y[7, 0]", ODD[:-1], {}, {}),
    ("steers scope 'steered' by tile", "steered", fill("p", *ODD), {"steered": {"all": ["move"]}}, {"p": ("tile", 1)}),
    ("needs a barrier here", "steered", BLOCKED_TURN, {"steered": {"all": ["move"]}}, {}),
]
# fmt: on


@pytest.mark.parametrize(("message", "line", "root", "scopes", "pipelines"), OF_ODD_STATEMENTS)
def test_a_statement_that_cannot_be_scheduled_so(message, line, root, scopes, pipelines):
    schedule = written.schedule({ROOT: {"all": root}, **scopes}, pipelines, [role("all", 0, 8)])
    error = refusal(schedule, odd_statements)
    assert message in error.problem
    assert points_at(error, line), str(error)


def test_roles_may_not_share_a_tensor_that_is_written():
    root = {"math": [op for op in ODD if op != "parallel"], "feed": ["parallel"]}
    error = refusal(written.schedule({ROOT: root}, {}), odd_statements)
    assert "Roles ['math', 'feed'] race on X" in error.problem
    assert points_at(error, 'named("parallel")') and points_at(error, 'named("load")')


def test_an_id_names_one_statement():
    @T.prim_func
    def program(X: T.Tensor(64, "float32")):
        with T.Kernel(1):
            T.fill(X, 1, annotations=named("same"))
            T.fill(X, 2, annotations=named("same"))

    with pytest.raises(ScheduleError, match="'same' is used twice") as caught:
        torch_tilescale.compile(program)
    assert points_at(caught.value, "X, 1") and points_at(caught.value, "X, 2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sm_80"}, "'sm_80' cannot honour"),
        ({"pass_configs": {"tl.disable_warp_specialized": True}}, "specialization is off"),
    ],
)
def test_a_written_schedule_is_never_ignored(options, message):
    with pytest.raises(CompileError, match=message) as caught:
        torch_tilescale.compile(programs.gemm().program, schedule=plain(), **options)
    assert caught.value.locations
