"""Reductions across the blocks of a cluster."""

import pytest
import torch
from language.harness import assert_equal, integers, refused, run

import torch_tilescale as ts
import torch_tilescale.language as T
from torch_tilescale.runtime.errors import ArgumentError


def softmax(rows, columns, cluster, threads, blocks_per_sm=1):
    M = T.dynamic("M")
    shape = (M, columns * cluster)

    @T.prim_func
    def kernel(X: T.Tensor(shape, T.bfloat16), Y: T.Tensor(shape, T.bfloat16)):
        grid = cluster, T.ceildiv(M, rows)
        with T.ClusterKernel(*grid, cluster_dims=cluster, threads=threads) as (n, m):
            T.annotate_min_blocks_per_sm(blocks_per_sm)
            x = T.alloc_fragment((rows, columns), T.float32)
            peak, total = T.alloc_fragment(rows, T.float32), T.alloc_fragment(rows, T.float32)
            T.copy(X[m * rows, n * columns], x)
            T.reduce_max(x, peak)
            T.cluster_reduce(peak, "max")
            for i, j in T.Parallel(rows, columns):
                x[i, j] = T.exp(x[i, j] - peak[i])
            T.reduce_sum(x, total)
            T.cluster_reduce(total, "sum")
            for i in T.Parallel(rows):
                total[i] = 1 / total[i]
            for i, j in T.Parallel(rows, columns):
                x[i, j] *= total[i]
            T.copy(x, Y[m * rows, n * columns])

    return kernel


@pytest.mark.parametrize(
    ("rows", "columns", "cluster", "threads"),
    [(1, 2048, 1, 128), (2, 1024, 2, 128), (1, 512, 16, 64), (8, 40, 3, 32)],
)
def test_softmax_of_rows_that_a_cluster_holds(device, rows, columns, cluster, threads):
    x = torch.randn(3, columns * cluster).bfloat16()
    y = torch.empty_like(x)
    run(softmax(rows, columns, cluster, threads), device, x, y)
    torch.testing.assert_close(y, x.double().softmax(1).bfloat16())


def test_a_row_kernel_is_plain_and_moves_16_bytes_at_a_time():
    kernel = ts.compile(softmax(1, 8192, 8, 256, blocks_per_sm=4))
    source, cubin = kernel.get_kernel_source(), kernel._current.build()
    assert [role.warps for role in kernel.schedule.roles] == [8]
    assert not kernel.schedule.grid.persistent
    assert "copy_vector<16>" in source
    assert "copy_vector<8>" not in source
    assert source.count("NamedBarrier<256>::sync") == 2
    assert source.index("load_vector<16>") < source.index("cluster_wait")
    assert cubin.registers <= 64
    assert not cubin.spill_bytes


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("steps", [0, 7])
def test_every_block_gets_the_same_bits_in_rank_order(device, steps, seed, monkeypatch):
    monkeypatch.setenv("TILESCALE_EMULATOR_SEED", str(seed))
    shape = (8, T.dynamic("steps"), 2, 5)

    @T.prim_func
    def kernel(X: T.Tensor(shape), Y: T.Tensor(shape)):
        with T.ClusterKernel(8, cluster_dims=4) as block:
            total, least = T.alloc_fragment(5, T.float32), T.alloc_fragment(5, T.float32)
            for step in T.serial(shape[1]):
                T.copy(X[block, step, 0, :], total)
                T.copy(X[block, step, 1, :], least)
                T.cluster_reduce([total, least], ["sum", "min"])
                T.copy(total, Y[block, step, 0, :])
                T.copy(least, Y[block, step, 1, :])

    x = torch.randn(8, steps, 2, 5)
    y = torch.empty_like(x)
    run(kernel, device, x, y)
    ranks = x.view(2, 4, steps, 2, 5)
    expected = torch.stack([sum(ranks[..., 0, :].unbind(1)), ranks[..., 1, :].amin(1)], -2)
    assert_equal(y, expected.repeat_interleave(4, 0))


@pytest.mark.parametrize(("cluster", "seed"), [(2, 0), (3, 1), (8, 2)])
def test_large_fragments_go_by_shares_and_give_the_same_bits(device, cluster, seed, monkeypatch):
    monkeypatch.setenv("TILESCALE_EMULATOR_SEED", str(seed))
    steps, wide, narrow = 4, 48 * 64, 24 * 64
    Wide, Narrow = T.Tensor((cluster, steps, wide)), T.Tensor((cluster, steps, narrow), T.int32)

    @T.prim_func
    def kernel(X: Wide, Y: Narrow):
        with T.ClusterKernel(cluster, cluster_dims=cluster, threads=64) as block:
            total, peak = T.alloc_fragment(wide, T.float32), T.alloc_fragment(narrow, T.int32)
            for step in T.serial(steps):
                T.copy(X[block, step, :], total)
                T.copy(Y[block, step, :], peak)
                T.cluster_reduce([peak, total], ["max", "sum"])
                T.copy(total, X[block, step, :])
                T.copy(peak, Y[block, step, :])

    x, y = torch.randn(cluster, steps, wide), integers(cluster, steps, narrow, dtype=torch.int32)
    total, peak = sum(x.unbind()), y.amax(0)
    source = run(kernel, device, x, y).get_kernel_source()
    assert_equal(x, total.expand_as(x))
    assert_equal(y, peak.expand_as(y))
    assert "send_vector" in source and "send_word" not in source


@pytest.mark.parametrize("seed", [0, 1])
def test_warps_that_send_nothing_are_not_overtaken(device, seed, monkeypatch):
    monkeypatch.setenv("TILESCALE_EMULATOR_SEED", str(seed))

    @T.prim_func
    def kernel(X: T.Tensor((2, 9), T.int32), Y: T.Tensor((2, 128), T.int32)):
        with T.ClusterKernel(2, cluster_dims=2) as block:
            one, seen = T.alloc_fragment(1, T.int32), T.alloc_fragment(128, T.int32)
            T.clear(seen)
            for step in T.serial(9):
                T.fill(one, X[block, step])
                T.cluster_reduce(one, "sum")
                for i in T.Parallel(128):
                    seen[i] += one[0] * step
            T.copy(seen, Y[block, :])

    x, y = integers(2, 9, dtype=torch.int32), torch.zeros(2, 128, dtype=torch.int32)
    run(kernel, device, x, y)
    assert_equal(y, (x * torch.arange(9)).sum().expand(2, 128))


@pytest.mark.parametrize("specialize", [True, False])
def test_in_a_pipelined_loop_beside_a_gemm(device, specialize):
    @T.prim_func
    def kernel(A: T.Tensor((10, 256, 64), T.float16), Y: T.Tensor((10, 4, 64))):
        with T.ClusterKernel(10, cluster_dims=2) as block:
            a, acc = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
            peak = T.alloc_fragment(64, T.float32)
            for k in T.Pipelined(4):
                T.copy(A[block, k * 64, 0], a)
                T.gemm(a, a, acc, clear_accum=True)
                T.reduce_max(acc, peak, dim=0)
                T.cluster_reduce(peak, "max")
                T.copy(peak, Y[block, k, :])

    a, y = integers(10, 256, 64, dtype=torch.float16), torch.zeros(10, 4, 64)
    configs = {"tl.disable_warp_specialized": not specialize}
    compiled = run(kernel, device, a, y, pass_configs=configs)
    assert len(compiled.schedule.roles) == 1 + specialize
    tiles = a.float().view(5, 2, 4, 64, 64)
    assert_equal(y, (tiles @ tiles).amax((1, 3)).repeat_interleave(2, 0))


def test_ranks_and_sums_in_a_cluster_of_three_dimensions(device):
    @T.prim_func
    def kernel(Ranks: T.Tensor((4, 3, 4), T.int32), Sums: T.Tensor((4, 3, 4), T.int32)):
        with T.ClusterKernel(4, 3, 4, cluster_dims=(2, 3, 2), threads=32) as (x, y, z):
            total = T.alloc_fragment(1, T.int32)
            Ranks[x, y, z] = T.block_rank_in_cluster()
            T.fill(total, x * 12 + y * 4 + z)
            if x // 2 == 1:
                T.cluster_reduce(total)
            T.copy(total, Sums[x, y, z])

    ranks, sums = (torch.zeros(4, 3, 4, dtype=torch.int32) for _ in range(2))
    run(kernel, device, ranks, sums)
    assert_equal(ranks, torch.arange(12).view(2, 3, 2).permute(2, 1, 0).repeat(2, 1, 2))
    expected = torch.arange(48).view(4, 3, 2, 2)
    expected[2:] = expected[2:].sum((0, 1, 3), keepdim=True)
    assert_equal(sums, expected.view(4, 3, 4))


@pytest.mark.parametrize(
    ("grid", "dims", "message"),
    [
        ((6,), 4, "6 blocks along axis 0; it must be a multiple of the cluster's 4"),
        ((4,), (2, 2, 1), "1 blocks along axis 1; it must be a multiple of the cluster's 2"),
        ((32,), 32, "a cluster of 32 blocks; the most is 16"),
        ((8, 8), (8, 4), "a cluster of 32 blocks; the most is 16"),
        ((4,), 0, "1 to 3 positive constants"),
    ],
)
def test_a_cluster_that_does_not_fit_is_refused(grid, dims, message):
    with refused(message):

        @T.prim_func
        def kernel(X: T.Tensor(1)):
            with T.ClusterKernel(*grid, cluster_dims=dims):  # here
                X[0] = 1


def test_a_run_time_grid_must_be_whole_clusters(device):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor(n)):
        with T.ClusterKernel(n, cluster_dims=4) as block:
            X[block] = T.block_rank_in_cluster()

    x = torch.zeros(8, device=device)
    compiled = ts.compile(kernel)
    compiled(x)
    assert x.tolist() == [0, 1, 2, 3] * 2
    with pytest.raises(ArgumentError, match=r"6 blocks along axis 0 .*n = 6.* cluster's 4"):
        compiled(x[:6])


def test_a_reduction_that_only_some_blocks_reach_is_refused():
    @T.prim_func
    def kernel(X: T.Tensor(4)):
        with T.ClusterKernel(4, cluster_dims=2) as block:
            x = T.alloc_fragment(4, T.float32)
            T.copy(X, x)
            for _ in T.serial(block):  # here
                T.cluster_reduce(x)

    with refused("must reach T.cluster_reduce equally often"):
        ts.compile(kernel)


@pytest.mark.parametrize(
    ("allocate", "dtype", "op", "message"),
    [
        (T.alloc_shared, "float32", "sum", "takes whole fragments"),
        (T.alloc_fragment, "float64", "sum", "up to 32 bits"),
        (T.alloc_fragment, "float32", "mean", "must be one of"),
        (T.alloc_fragment, "float32", ["sum", "max"], "one for each fragment"),
    ],
)
def test_wrong_operands_are_refused(allocate, dtype, op, message):
    with refused(message):

        @T.prim_func
        def kernel():
            with T.ClusterKernel(2, cluster_dims=2):
                x = allocate(4, dtype)
                T.cluster_reduce(x, op)  # here
