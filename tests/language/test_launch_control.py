"""Cluster launch control, which NVRTC builds for sm_100a and the emulator runs."""

import pytest
import torch
from language.harness import assert_equal, refused

import torch_tilescale as ts
import torch_tilescale.language as T
from torch_tilescale.runtime.emulator import EmulatorError
from torch_tilescale.runtime.errors import DeviceError


def stealing(cluster_dims):
    """Counts each tile's visits, and notes which block made them."""
    shape = (T.dynamic("n"), 6, 2)
    in_cluster = cluster_dims != (1, 1, 1)
    try_cancel = T.clc_try_cancel_multicast if in_cluster else T.clc_try_cancel

    @T.prim_func
    def kernel(Visits: T.Tensor(shape, T.int32), By: T.Tensor(shape, T.int32)):
        with T.ClusterKernel(*shape, cluster_dims=cluster_dims, threads=64) as (bx, by, bz):
            answer, answered = T.alloc_shared(4, T.uint32), T.alloc_cluster_barrier(1)
            x, y, z = T.alloc_var(T.int32, bx), T.alloc_var(T.int32, by), T.alloc_var(T.int32, bz)
            working, phase = T.alloc_var(T.int32, 1), T.alloc_var(T.int32, 0)
            while working:
                T.cluster_sync()
                if T.get_thread_binding() == 0:
                    T.mbarrier_arrive_expect_tx(answered, 16)
                    if T.block_rank_in_cluster() == 0:
                        try_cancel(answer, answered)  # here
                Visits[x, y, z] += 1
                By[x, y, z] = (bx * 6 + by) * 2 + bz
                T.mbarrier_wait_parity(answered, phase)
                phase ^= 1
                working = T.clc_is_canceled(answer)
                x = T.clc_get_first_ctaid_x(answer) + bx % cluster_dims[0]
                y = T.clc_get_first_ctaid_y(answer) + by % cluster_dims[1]
                z = T.clc_get_first_ctaid_z(answer) + bz % cluster_dims[2]

    return kernel


@pytest.mark.parametrize("dims", [(1, 1, 1), (2, 3, 1)])
def test_every_tile_is_done_once_by_fewer_blocks(dims, monkeypatch):
    kernel = ts.compile(stealing(dims), target="sm_100a")
    assert b"sm_100a" in kernel.get_cubin()
    for seed in range(4):
        monkeypatch.setenv("TILESCALE_EMULATOR_SEED", str(seed))
        visits, by = torch.zeros(8, 6, 2).int(), torch.zeros(8, 6, 2).int()
        kernel(visits, by)
        assert_equal(visits, torch.ones(8, 6, 2))
        assert len(by.unique()) < by.numel()


def test_an_answer_reaches_loads_of_tiles():
    @T.prim_func
    def double(X: T.Tensor((20, 128)), Y: T.Tensor((20, 128))):
        with T.Kernel(10) as first:
            answers, answered = T.alloc_shared((2, 4), T.uint32), T.alloc_barrier(1)
            tile = T.alloc_shared((2, 128), T.float32)
            row, step = T.alloc_var(T.int32, first), T.alloc_var(T.int32, 0)
            while row >= 0:
                answer = answers[step % 2, :]
                if T.get_thread_binding() == 0:
                    T.mbarrier_expect_tx(answered, 16)
                    T.clc_try_cancel(answer, answered)
                    T.mbarrier_arrive(answered)
                T.copy(X[row * 2, 0], tile)
                for i, j in T.Parallel(2, 128):
                    Y[row * 2 + i, j] += tile[i, j] * 2
                T.mbarrier_wait_parity(answered, step % 2)
                row = T.clc_get_first_ctaid_x(answer) if T.clc_is_canceled(answer) else -1
                step += 1

    x, y = torch.randn(20, 128), torch.zeros(20, 128)
    kernel = ts.compile(double, target="sm_100a")
    kernel(x, y)
    assert_equal(y, x * 2)
    assert kernel.get_cubin()


@pytest.mark.parametrize("target", [None, "sm_90a"])
def test_hopper_has_none(target):
    with refused("Cluster launch control needs sm_100a, and the target is sm_90a"):
        ts.compile(stealing((1, 1, 1)), target=target)


@pytest.mark.gpu
def test_a_kernel_for_blackwell_is_not_launched_on_hopper():
    counts = torch.zeros(2, 6, 2, dtype=torch.int32, device="cuda")
    with pytest.raises(DeviceError, match="is an sm_90 GPU; kernels for sm_100a need a Blackwell"):
        ts.compile(stealing((1, 1, 1)), target="sm_100a")(counts, counts.clone())


def asking(times=1, waits=True, threads=1, words=4):
    @T.prim_func
    def kernel(Y: T.Tensor(1, T.int32)):
        with T.Kernel(1):
            answer, answered = T.alloc_shared(words, T.uint32), T.alloc_barrier(1)
            for step in range(times):
                if T.get_thread_binding() < threads if threads else True:
                    T.mbarrier_arrive_expect_tx(answered, 16)
                    T.clc_try_cancel(answer, answered)  # here
                if waits:
                    T.mbarrier_wait_parity(answered, step % 2)
                Y[0] = T.clc_is_canceled(answer)

    return ts.compile(kernel, target="sm_100a")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": 2}, "after its block has seen one fail"),
        ({"waits": False}, "while a try_cancel is still writing it"),
    ],
)
def test_the_emulator_reports_what_the_hardware_leaves_undefined(options, message):
    with pytest.raises(EmulatorError, match=message):
        asking(**options)(torch.zeros(1).int())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"threads": 0}, "Every thread would cancel"), ({"words": 8}, "a shared row of 4 uint32")],
)
def test_mistakes(options, message):
    with refused(message):
        asking(**options)
