import collections

import torch
from language.harness import assert_equal, integers, run

import torch_tilescale as ts
import torch_tilescale.language as T
from torch_tilescale.lowering import pipeline
from torch_tilescale.lowering.ir import walk


def named(name):
    return {T.WSID: name}


def one_role(*names):
    role, root = T.WSRole("all", warps_lo=0, warps_hi=4), T.WSScope(T.WSScope.ROOT, {"all": names})
    return T.WSSchedule(num_warps=4, roles=[role], pipelines=[], scopes=[root])


def small_operations(schedule):
    @T.prim_func
    def small(X: T.Tensor(32), Y: T.Tensor(40)):
        with T.Kernel(1):
            part, one = T.alloc_fragment(32, T.float32), T.alloc_fragment(1, T.float32)
            tile, mine = T.alloc_shared(32, T.float32), T.alloc_local(1, T.float32)
            T.annotate_ws_schedule(schedule)
            T.copy(X, part, annotations=named("load"))
            T.cumsum(part, annotations=named("sum"))
            T.cummax(part, tile, annotations=named("most"))
            T.copy(tile[0:31], tile[1:32], annotations=named("slide"))
            T.cumsum(tile[0:1], annotations=named("scan one"))
            T.copy(tile, Y[0], annotations=named("store"))
            T.copy(X[1], Y[32], annotations=named("point"))
            T.copy(X[2], one, annotations=named("to fragment"))
            T.copy(one, Y[33], annotations=named("from fragment"))
            T.copy(X[3], mine[0], annotations=named("to local"))
            T.atomic_add(Y[34], mine[0], annotations=named("atomic"))
            T.atomic_add(Y[35], Y[32], annotations=named("atomic of itself"))
            if T.get_thread_binding() == 5:
                T.atomic_add(Y[36], 1, annotations=named("guarded atomic"))
                T.copy(X[4], Y[37], annotations=named("guarded point"))
            with T.ws_op("scalar"):
                Y[38] += 2

    return small


IDS = [
    *("load", "sum", "most", "slide", "scan one", "store", "point", "to fragment", "from fragment"),
    *("to local", "atomic", "atomic of itself", "guarded atomic", "guarded point", "scalar"),
]


def test_small_operations_keep_their_ids(device):
    x, y = integers(32), torch.zeros(40)
    source = run(small_operations(one_role(*IDS)), device, x, y).get_kernel_source()
    most = x.cumsum(0).cummax(0).values
    assert_equal(y, [most[0], *most[:31], x[1], x[2], 128 * x[3], 128 * x[1], 1, x[4], 2, 0])
    assert all(f"// {name}\n" in source for name in IDS)


def test_an_annotation_overrides_its_keyword():
    @T.prim_func
    def overridden(X: T.Tensor((64, 64), T.float16)):
        with T.Kernel(1):
            a, acc = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
            for _ in T.Pipelined(4, num_stages=2, annotations={"num_stages": 3}):
                T.copy(X, a, prefer_instruction="tma", annotations={"prefer_instruction": "sync"})
                T.copy(X, a, disable_tma=True, annotations={"disable_tma": False})
                T.copy(X, a, annotations={"disable_tma": True})
                settings = {"clear_accum": True, "policy": T.GemmWarpPolicy.FullCol}
                T.gemm(a, a, acc, policy=T.GemmWarpPolicy.FullRow, annotations=settings)

    loop, *copies, gemm = walk.walk(pipeline.run(overridden, pipeline.ANALYSES).body)
    assert [copy.engine for copy in copies] == ["sync", "tma", "cp_async"]
    assert (loop.stages, gemm.clear.value, gemm.split) == (3, True, "n")


def test_a_tuple_of_annotations_is_a_group_of_parameters(device):
    Weighted = collections.namedtuple("Weighted", "rows weight")

    @T.prim_func
    def kernel(given: Weighted([T.Tensor(8)] * 3, T.float32), out: T.Tensor(8)):
        with T.Kernel(1):
            for i in T.Parallel(8):
                out[i] = given.weight * sum(row[i] for row in given.rows)

    rows = torch.arange(24.0, device=device).view(3, 8)
    assert torch.equal(ts.compile(kernel, out_idx=-1)(*rows, 2.0), 2 * rows.sum(0))
