import torch
from expecttest import assert_expected_inline
from language.harness import after, assert_equal, run

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.show import show_body
from torch_tilescale.lowering.passes.coverage import overwrites
from torch_tilescale.lowering.passes.operations import split_operations
from torch_tilescale.lowering.passes.variation import THREAD, Variation


def test_variation_follows_data_and_control():
    @T.prim_func
    def sources(X: T.Tensor(8, T.int32)):
        with T.Kernel(4, 4) as (_, y):
            same, by_block, by_thread, later = (
                T.alloc_var(T.int32, X[0]),
                T.alloc_var(T.int32, X[y]),
                T.alloc_var(T.int32, 0),
                T.alloc_var(T.int32, 0),
            )
            for _ in range(same):
                later = by_thread + by_block  # noqa: F841
                if T.get_thread_binding() == 0:
                    by_thread = 1

    variation, names = Variation(sources), ["same", "by_block", "by_thread", "later"]
    found = [variation.of([sources.buffers[name].load(0)]) for name in names]
    assert found == [set(), {1}, {THREAD}, {1, THREAD}]


def test_coverage_needs_every_element_written_before_a_read():
    def covered(write):
        @T.prim_func
        def writes(X: T.Tensor((4, 8)), n: T.int32):
            with T.Kernel(1):
                tile = T.alloc_shared((4, 8), T.float32)
                T.macro(write)(tile, n)
                T.copy(tile, X)

        return overwrites(writes.body, writes.body, writes.buffers["tile"])

    def halves(tile, n):
        T.clear(tile[:2, :])
        T.clear(tile[2:, :])

    def turned(tile, n):
        for j, i in T.Parallel(8, 4):
            tile[i, 7 - j] = 0

    def gaps(tile, n):
        for i, j in T.Parallel(4, 4):
            tile[i, 2 * j] = 0

    def some_rows(tile, n):
        for i in range(n):
            T.clear(tile[i, :])

    def perhaps(tile, n):
        if n > 0:
            T.clear(tile)

    writers = [halves, turned, gaps, some_rows, perhaps]
    assert [write for write in writers if covered(write)] == [halves, turned]


@T.prim_func
def steps(X: T.Tensor(32), Y: T.Tensor(32)):
    with T.Kernel(1, threads=32):
        tx = T.get_thread_binding()
        if X[0] == 0:
            X[0] += 5
            T.cumsum(X, Y, annotations={T.WSID: "scan"})
        if tx < 2:
            X[tx + 1] = -1


def test_each_operation_gets_an_id_and_its_own_guard(device):
    assert_expected_inline(
        show_body(after(split_operations, steps).body),
        """\
held.local4[0] = X[0] == 0.0  # compute_held_local4
if held.local4[0]:
    group():  # compute_X
        held.local3[0] = X[0] + 5.0  # compute_held_local3
        X[0] = held.local3[0]  # compute_X2
if held.local4[0]:
    group():  # scan
        copy(src=X[0:+32], dst=Y.fragment2, engine=sync)  # copy_Y_fragment2
        scan(src=Y.fragment2, dst=Y.fragment2, operator=sum, dim=0)  # scan_Y_fragment2
        copy(src=Y.fragment2, dst=Y[0:+32], engine=sync)  # copy_Y
group(divergent=True):  # compute_X3
    if thread_id < 2:
        X[thread_id + 1] = -1.0
""",
    )
    x, y = torch.arange(32.0), torch.zeros(32)
    run(steps, device, x, y)
    assert_equal(x, [5, -1, -1, *range(3, 32)])
    assert_equal(y, torch.arange(32).cumsum(0) + 5)
