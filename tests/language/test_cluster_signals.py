"""Barriers that a program writes itself, and copies between the blocks of a cluster."""

from dataclasses import replace

import pytest
import torch
from language.harness import assert_equal, integers, refused, run

import torch_tilescale as ts
import torch_tilescale.language as T
from torch_tilescale.lowering import pipeline
from torch_tilescale.lowering.errors import ScheduleError
from torch_tilescale.runtime.emulator import EmulatorDeadlock, EmulatorError


@pytest.fixture
def run_shuffled(device, monkeypatch):
    """Checks the last argument under several interleavings, from one build."""

    def check(program, *inputs, like):
        pipeline.lower(program, validating=True)
        kernel = ts.compile(program)
        assert not kernel._current.build().notices
        for seed in range(3):
            monkeypatch.setenv("TILESCALE_EMULATOR_SEED", str(seed))
            out = torch.zeros_like(like, device=device)
            kernel(*(x.to(device, copy=True) for x in inputs), out)
            assert_equal(out.cpu(), like)

    return check


@pytest.mark.parametrize(
    ("shape", "dtype", "cluster", "threads"),
    [((64, 64), "float16", 2, 128), ((3, 7), "int8", 3, 32), ((40,), "float32", 1, 64)],
)
def test_tiles_go_round_a_ring_between_cluster_barriers(
    run_shuffled, shape, dtype, cluster, threads
):
    origin = (0,) * len(shape)

    @T.prim_func
    def kernel(X: T.Tensor((6, *shape), dtype), Y: T.Tensor((6, *shape), dtype)):
        with T.ClusterKernel(6, cluster_dims=cluster, threads=threads) as block:
            mine, received = T.alloc_shared(shape, dtype), T.alloc_shared(shape, dtype)
            T.copy(X[(block, *origin)], mine)
            T.cluster_arrive_relaxed()
            for _ in T.serial(5):
                T.cluster_wait()
                T.copy_cluster(mine, received, dst_block=(T.block_rank_in_cluster() + 1) % cluster)
                T.cluster_sync()
                T.copy(received, mine)
                T.cluster_arrive()
            T.copy(mine, Y[(block, *origin)])
            T.cluster_wait()

    x = integers(6, *shape, dtype=getattr(torch, dtype))
    run_shuffled(kernel, x, like=x.unflatten(0, (-1, cluster)).roll(5, 1).flatten(0, 1))


@pytest.mark.parametrize(
    ("columns", "dtype", "instruction"),
    [
        (512, "float32", "send_vector<16>"),
        (258, "float32", "send_vector<8>"),
        (63, "float32", "send_vector<4>"),
        (33, "bfloat16", "store_remote<2>"),
    ],
)
def test_a_producer_block_feeds_a_consumer_block(run_shuffled, columns, dtype, instruction):
    @T.prim_func
    def kernel(X: T.Tensor((7, columns), dtype), Y: T.Tensor((7, columns), dtype)):
        with T.ClusterKernel(2, cluster_dims=2, threads=64) as rank:
            row, ring = T.alloc_shared(columns, dtype), T.alloc_shared((2, columns), dtype)
            full, empty = T.alloc_cluster_barrier([1, 1]), T.alloc_cluster_barrier([64, 64])
            for k in T.serial(7):
                slot, phase = k % 2, k // 2 % 2
                if rank == 0:
                    T.copy(X[k, :], row)
                    T.mbarrier_wait_parity(empty[slot], phase ^ 1)
                    T.copy_cluster(row, ring[slot, :], dst_block=1, remote_barrier=full[slot])
                else:
                    T.mbarrier_wait_parity(full[slot], phase)
                    T.copy(ring[slot, :], Y[k, :])
                    T.mbarrier_arrive(empty[slot], 0)

    assert instruction in ts.compile(kernel).get_kernel_source()
    x = integers(7, columns, dtype=getattr(torch, dtype))
    run_shuffled(kernel, x, like=x)


def test_one_thread_signals_for_its_block(run_shuffled):
    @T.prim_func
    def kernel(X: T.Tensor((4, 256)), Spare: T.Tensor((4, 256)), Y: T.Tensor((4, 256))):
        with T.ClusterKernel(4, cluster_dims=4) as rank:
            ready, leads = T.alloc_cluster_barrier(1), T.get_thread_binding() == 100
            for i in T.Parallel(256):
                Spare[rank, i] = X[rank, i] * 2
            if leads:
                T.mbarrier_arrive(ready, cta_id=3 - rank)
                T.mbarrier_wait_parity(ready, 0)
            for i in T.Parallel(256):
                Y[rank, i] = Spare[3 - rank, 255 - i] + 1

    x = integers(4, 256)
    run_shuffled(kernel, x, torch.zeros_like(x), like=x.flip(0, 1) * 2 + 1)


def test_two_warps_of_a_block_hand_values_over(run_shuffled):
    @T.prim_func
    def kernel(X: T.Tensor((5, 32)), Y: T.Tensor((5, 32))):
        with T.Kernel(1, threads=64):
            slot, tx = T.alloc_shared(32, T.float32), T.get_thread_binding()
            full, empty = T.alloc_barrier(32), T.alloc_barrier(32)
            if tx < 32:
                for k in range(5):
                    T.barrier_wait(full, k % 2)
                    Y[k, tx] = slot[31 - tx]
                    T.barrier_arrive(empty)
            if tx >= 32:
                for k in range(5):
                    slot[tx - 32] = X[k, tx - 32]
                    T.barrier_arrive(full)
                    T.barrier_wait(empty, k % 2)

    x = integers(5, 32)
    run_shuffled(kernel, x, like=x.flip(1))


@pytest.mark.parametrize(("columns", "by_tma"), [(64, True), (33, False)])
def test_ranks_in_a_mask_get_the_lowest_ones_tile(run_shuffled, columns, by_tma):
    shape = (3, 8, 16, columns)

    @T.prim_func
    def kernel(X: T.Tensor(shape, T.float16), Y: T.Tensor(shape, T.float16)):
        with T.ClusterKernel(8, cluster_dims=4) as block:
            tile = T.alloc_shared(shape[2:], T.float16)
            for k in T.serial(3):
                T.copy_cluster(X[k, block, 0, 0], tile, cluster_mask=0b1010)
                T.copy(tile, Y[k, block, 0, 0])

    assert ("tma_load_multicast" in ts.compile(kernel).get_kernel_source()) == by_tma
    x = integers(*shape, dtype=torch.float16)
    run_shuffled(kernel, x, like=x[:, [0, 1, 2, 1, 4, 5, 6, 5]])


def chained_products():
    """Each block multiplies half of K. The second adds up, and squares the sum."""

    @T.prim_func
    def kernel(A: T.Tensor((4, 64, 512), T.float16), Y: T.Tensor((4, 64, 64))):
        with T.ClusterKernel(2, 4, cluster_dims=2) as (half, n):
            a, part, theirs = (T.alloc_shared((64, 64), T.float16) for _ in range(3))
            acc, arrived = T.alloc_fragment((64, 64), T.float32), T.alloc_cluster_barrier(1)
            T.clear(acc)
            for k in T.Pipelined(4):
                T.copy(A[n, 0, half * 256 + k * 64], a)
                T.gemm(a, a, acc, transpose_B=True)
            T.copy(acc, part)
            if half == 0:
                T.copy_cluster(part, theirs, dst_block=1, remote_barrier=arrived)
            if half == 1:
                T.mbarrier_wait_parity(arrived, 0)
                T.gemm(part, theirs, acc, clear_accum=True)
                T.copy(acc, Y[n, 0, 0])

    return kernel


def test_a_role_sends_a_tile_that_the_tensor_cores_then_read(run_shuffled):
    schedule = ts.compile(chained_products()).schedule
    assert len(schedule.roles) == 2
    assert not schedule.grid.persistent
    a = torch.randint(-1, 2, (4, 64, 512)).half()
    first, second = (half @ half.mT for half in a.float().chunk(2, -1))
    run_shuffled(chained_products(), a, like=second @ first)


def test_a_schedule_cannot_reuse_the_programs_barriers_for_several_tiles():
    schedule = ts.compile(chained_products()).schedule
    with pytest.raises(ScheduleError, match="runs one tile a block"):
        ts.compile(chained_products(), schedule=replace(schedule, grid=T.WSGrid(persistent=True)))


def test_the_cluster_barrier_keeps_a_gemm_in_one_role(device):
    @T.prim_func
    def kernel(A: T.Tensor((2, 256, 64), T.float16), Y: T.Tensor((2, 64, 64))):
        with T.ClusterKernel(2, cluster_dims=2) as block:
            a, acc = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
            peak = T.alloc_fragment(64, T.float32)
            T.clear(acc)
            for k in T.Pipelined(4):
                T.copy(A[block, k * 64, 0], a)
                T.gemm(a, a, acc, transpose_A=True)
                T.cluster_sync()
            T.reduce_max(acc, peak)
            T.cluster_reduce(peak, "max")
            for i, j in T.Parallel(64, 64):
                Y[block, i, j] = acc[i, j] - peak[i]

    a, y = integers(2, 256, 64, dtype=torch.float16), torch.zeros(2, 64, 64)
    assert len(run(kernel, device, a, y).schedule.roles) == 1
    products = a.float().mT @ a.float()
    assert_equal(y, products - products.amax((0, 2), keepdim=True))


def in_a_cluster(body):
    @T.prim_func
    def kernel(X: T.Tensor(64), n: T.int32):
        with T.ClusterKernel(4, cluster_dims=2) as block:
            s = T.alloc_shared(64, T.float32)
            T.copy(X, s)
            T.macro(body)(X, n, block, s)

    return kernel


def test_a_wait_that_cannot_end_is_reported_or_traps():
    def body(X, n, block, s):
        short = T.alloc_cluster_barrier(129)
        T.mbarrier_arrive(short, 1 - block % 2)
        T.mbarrier_wait_parity(short, 0)

    kernel = ts.compile(in_a_cluster(body))
    assert "wait_or_trap" in kernel.get_kernel_source()
    with pytest.raises(EmulatorDeadlock, match=r"short\[0\] parity 0 .*lacks 1 of 129 arrivals"):
        kernel(torch.zeros(64), 0)


def test_a_rank_outside_the_cluster_is_reported_at_run_time():
    def body(X, n, block, s):
        T.copy_cluster(s, T.alloc_shared(64, T.float32), dst_block=n)

    with pytest.raises(EmulatorError, match="targets rank 2 in a cluster of 2"):
        ts.compile(in_a_cluster(body))(torch.zeros(64), 2)


MISTAKES = []


def mistake(message):
    return lambda body: MISTAKES.append(pytest.param(body, message, id=body.__name__))


@mistake("waits with no arrival")
def wait_alone(X, n, block, s):
    T.cluster_wait()  # here


@mistake("arrives again")
def two_arrivals(X, n, block, s):
    T.cluster_arrive()
    T.cluster_sync()  # here


@mistake("has no T.cluster_wait after it")
def arrival_alone(X, n, block, s):
    T.cluster_arrive_relaxed()  # here


@mistake("some paths through this statement")
def arrivals_in_a_loop(X, n, block, s):
    for _ in range(n):  # here
        T.cluster_arrive()
    T.cluster_wait()


@mistake("must reach this equally often")
def barrier_in_one_block(X, n, block, s):
    if block == 0:  # here
        T.cluster_sync()


@mistake("needs every warp of the cluster")
def barrier_in_one_warp(X, n, block, s):
    if T.get_thread_binding() < 32:
        T.cluster_sync()  # here


@mistake("targets rank 2, and the cluster's ranks are 0 to 1")
def rank_too_large(X, n, block, s):
    T.mbarrier_arrive(T.alloc_cluster_barrier(1), 2)  # here


@mistake("must come from T.alloc_cluster_barrier")
def remote_arrival_on_a_local_barrier(X, n, block, s):
    T.mbarrier_arrive(T.alloc_barrier(1), 0)  # here


@mistake("from 1 to 1,048,575")
def no_arrivals(X, n, block, s):
    T.alloc_barrier([1, 0])  # here


@mistake("takes a barrier from")
def tile_as_a_barrier(X, n, block, s):
    T.mbarrier_arrive(s)  # here


@mistake("bars is a barrier, and this uses it as data")
def barrier_as_a_tile(X, n, block, s):
    bars = T.alloc_barrier(1)
    T.clear(bars)  # here


@mistake("reaches outside bars")
def barrier_past_the_end(X, n, block, s):
    bars = T.alloc_barrier([1, 1])
    T.mbarrier_expect_tx(bars[2], 16)  # here


@mistake("parity is 2")
def third_parity(X, n, block, s):
    T.mbarrier_wait_parity(T.alloc_barrier(1), 2)  # here


@mistake("can hold only scalar statements")
def arrival_in_a_parallel_loop(X, n, block, s):
    bars = T.alloc_barrier(64)
    for _ in T.Parallel(64):
        T.mbarrier_arrive(bars)  # here


@mistake("cluster_mask is 5; in a cluster of 2 it must be a constant from 1 to 3")
def mask_too_wide(X, n, block, s):
    T.copy_cluster(X, s, cluster_mask=5)  # here


@mistake("cluster_mask alone, or dst_block")
def no_destination(X, n, block, s):
    T.copy_cluster(s, s)  # here


@mistake("from shared to shared memory without converting")
def remote_copy_from_a_tensor(X, n, block, s):
    T.copy_cluster(X, s, dst_block=0)  # here


@mistake(r"shape \(32,\) from s, and needs one of shape \(64,\)")
def remote_copy_of_another_shape(X, n, block, s):
    T.copy_cluster(s[:32], s, dst_block=0)  # here


@pytest.mark.parametrize(("body", "message"), MISTAKES)
def test_mistakes(body, message):
    with refused(message):
        ts.compile(in_a_cluster(body))
