"""Remote accesses in one process, whose peers are all itself."""

import re
from unittest import mock

import pytest
import torch
from distributed import peer_programs as programs
from language.harness import assert_equal, compile_body, integers, refused

import torch_tilescale as ts
import torch_tilescale.language as T
from torch_tilescale import distributed
from torch_tilescale.distributed import host
from torch_tilescale.lowering import pipeline
from torch_tilescale.runtime import nvrtc


@pytest.fixture
def heap(device):
    allocator = ts.get_allocator(1 << 20, device, group=distributed.loopback(2))
    yield lambda values: ts.tensor(values.shape, values.dtype, allocator=allocator).copy_(values)
    allocator.close()


@pytest.mark.parametrize(
    ("program", "shape", "instruction"),
    [
        (lambda s: programs.fetch(s, (4, 64), prefer_instruction="tma"), (24, 64), "bulk_load"),
        (lambda s: programs.fetch(s, (8, 64)), (45, 60), "cp_async"),
        (lambda s: programs.send(s, (4, 64), "shared"), (24, 64), "bulk_store"),
        (lambda s: programs.send(s, (8, 64)), (24, 64), "copy_vector<16>"),
        (lambda s: programs.send(s, (8, 64), "fragment"), (21, 61), "if ("),
    ],
)
def test_each_kind_of_copy(heap, program, shape, instruction):
    pipeline.lower(program(shape), validating=True)
    kernel, x, y = ts.compile(program(shape)), heap(integers(*shape)), heap(torch.zeros(shape))
    after = heap(torch.zeros(512))
    kernel(x, y)
    assert_equal(y, x)
    assert not after.any()
    assert instruction in kernel.get_kernel_source() and kernel.get_cubin()


@pytest.mark.parametrize(
    ("target", "roles"), [("sm_90a", ["producer", "consumer"]), ("sm_80", ["worker"])]
)
def test_a_remote_copy_is_a_producer(heap, target, roles):
    a, b, c = (heap(integers(*s, dtype=torch.bfloat16)) for s in ((64, 256), (256, 64), (64, 64)))
    kernel = ts.compile(programs.remote_product(), target=target)
    kernel(a, b, c)
    assert_equal(c, a @ b)
    assert [role.name for role in kernel.schedule.roles] == roles
    assert [list(ring.buffers) for ring in kernel.schedule.pipelines] == [["a", "b"]]


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda: programs.fetch((48, 64), (8, 64), prefer_instruction="tma"), "swizzle held"),
        (lambda: programs.fetch((24, 128), (4, 64), prefer_instruction="tma"), "skip from row"),
        (lambda: programs.send((22, 64), (4, 64), "shared", prefer_instruction="tma"), "stop at"),
    ],
)
def test_a_copy_that_needs_a_descriptor_is_refused(program, reason):
    with refused(f"no TMA descriptor, and only a descriptor can {reason}"):
        ts.compile(program())


def _by_hand(tile):
    @T.prim_func
    def by_hand(X: T.Tensor(tile), Y: T.Tensor(tile)):
        with T.Kernel(1):
            held, full = T.alloc_shared(tile, "float32"), T.alloc_barrier(128)
            T.tma_copy(X, held, barrier=full, src_pe=1)  # here
            T.mbarrier_arrive(full)
            T.mbarrier_wait_parity(full, 0)
            T.tma_copy(held, Y, dst_pe=1)

    return by_hand


def test_tma_copy(heap):
    x, y, kernel = heap(integers(1000)), heap(torch.zeros(1000)), ts.compile(_by_hand((1000,)))
    kernel(x, y)
    assert_equal(y, x)
    assert all(name in kernel.get_kernel_source() for name in ("bulk_load", "bulk_store"))
    with refused("only a descriptor can swizzle"):
        ts.compile(_by_hand((8, 64)))


def test_elements_and_runs(heap):
    @T.prim_func
    def kernel(
        X: T.Tensor((4, 300), "int32"), Y: T.Tensor((4, 300), "int32"), Z: T.Tensor(131, "int32")
    ):
        with T.Kernel(1):
            thread, value = T.get_thread_binding(), T.alloc_var("int32")
            warp = thread // 32
            T.get_warp(T.address_of(X[warp, warp]), T.address_of(Y[warp, 0]), 297, src_pe=1)
            T.ld(X[0, thread], value, src_pe=1)
            T.st(Z[thread], value, dst_pe=1)
            T.fence_sys()
            T.atom_add(Z[128], 2, scope="sys", sem="acq_rel")
            if thread == 0:
                T.ld(Z[128], value, sem="acquire", src_pe=1)
                Z[129] = value
                Z[130] = T.get_num_ranks()

    x = heap(integers(4, 300, dtype=torch.int32))
    y, z = heap(torch.zeros_like(x)), heap(torch.zeros(131, dtype=torch.int32))
    (compiled := ts.compile(kernel))(x, y, z)
    assert_equal(y[:, :297], torch.stack([x[row, row : row + 297] for row in range(4)]))
    assert not y[:, 297:].any() and compiled.get_cubin()
    assert z.tolist() == [*x[0, :128].tolist(), 256, 256, 2]


def test_no_load_runs_ahead_of_a_wait():
    @T.prim_func
    def kernel(
        flag: T.Tensor(4, "int32"), X: T.Tensor((4, 64, 64), "float16"), Y: T.Tensor((64, 64))
    ):
        with T.Kernel(1):
            x, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=3):
                T.wait_eq(flag[k], 1)
                T.copy(X[k, 0, 0], x)
                T.gemm(x, x, acc)
            T.copy(acc, Y)

    assert not ts.compile(kernel).schedule.pipelines
    with pytest.raises(ts.ArgumentError, match="cannot be tuned"):
        ts.compile(kernel, autotune=True)
    with pytest.raises(ts.ArgumentError, match="cannot be tuned"):
        ts.autotuner.AutoTuner.from_kernel(lambda n: kernel, [{"n": 1}, {"n": 2}]).run()


@pytest.mark.parametrize(("at_each_step", "pipelined"), [(True, False), (False, True)])
def test_no_load_is_in_flight_at_a_release(at_each_step, pipelined):
    @T.prim_func
    def kernel(
        flag: T.Tensor(1, "int32"), X: T.Tensor((4, 64, 64), "float16"), Y: T.Tensor((64, 64))
    ):
        with T.Kernel(1):
            x, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(4):
                T.copy(X[k, 0, 0], x)
                if at_each_step:  # The peer may now overwrite X[k].
                    T.st(flag[0], k, sem="release", dst_pe=1)
                T.gemm(x, x, acc)
            T.copy(acc, Y)
            T.st(flag[0], 4, sem="release", dst_pe=1)

    assert bool(ts.compile(kernel).schedule.pipelines) == pipelined


def test_a_kernels_own_barriers_allow_for_a_late_rank():
    @T.prim_func
    def kernel(flag: T.Tensor(1, "int32")):
        with T.Kernel(1):
            ready = T.alloc_barrier(1)
            if T.get_thread_binding() == 0:
                T.wait_eq(flag[0], 1)
                T.mbarrier_arrive(ready)
            T.mbarrier_wait_parity(ready, 0)

    compiled = ts.compile(kernel)
    assert re.search("wait_or_trap.*patience", compiled.get_kernel_source())
    assert compiled.get_cubin()


def test_a_way_to_stop_leaves_the_tensor_cores_alone():
    source = ts.compile(programs.remote_product()).get_kernel_source()
    cubin = nvrtc.cached_cubin(source, "sm_90a")
    assert "wgmma" in source and b"a peer is out of range" in cubin.binary
    assert not cubin.notices


def test_schedules_are_not_timed_on_a_peers_tensor():
    ts.compile(programs.fetch((24, 64), (4, 64)), autotune=True)
    with pytest.raises(ts.ArgumentError, match="writes Y and reaches it on other ranks"):
        ts.compile(programs.send((24, 64), (4, 64)), autotune=True)


@pytest.mark.gpu
def test_a_signal_ends_a_wait_on_another_stream(monkeypatch):
    monkeypatch.setenv("TILESCALE_PEER_TIMEOUT", "10")
    flag, streams = torch.zeros(1, dtype=torch.uint32).cuda(), map(torch.cuda.Stream, (0, 0))
    torch.cuda.synchronize()
    for action, stream in zip((distributed.wait_eq, distributed.set_signal), streams, strict=True):
        action(flag, 7, stream)
    torch.cuda.synchronize()
    assert flag.item() == 7


def test_a_barrier_of_one_gpu(device):
    @T.prim_func
    def kernel(barrier: T.Tensor(1, "uint32"), X: T.Tensor(4, "int32")):
        with T.Kernel(1):
            T.init_barrier_gpu(barrier, 4)
        with T.Kernel(4) as b:
            X[b] = b + 1
            T.arrive_barrier_gpu(barrier)
            if b == 3:
                T.wait_barrier_gpu(barrier)
                X[3] = X[0] + X[1] + X[2]

    x = torch.zeros(4, dtype=torch.int32, device=device)
    ts.compile(kernel)(torch.empty(1, dtype=torch.uint32, device=device), x)
    assert x.tolist() == [1, 2, 3, 6]


def test_the_hosts_signals(heap):
    flag = heap(torch.zeros(1, dtype=torch.int64))
    distributed.set_signal(flag, 2**40)
    distributed.wait_eq(flag, 2**40)
    assert flag.item() == 2**40


@pytest.mark.parametrize("device", ["cpu"])  # On a GPU, these cost the process its context.
def test_faults_at_run_time(heap, monkeypatch):
    kernel, flag = ts.compile(programs.waiter()), heap(torch.zeros(1, dtype=torch.int32))
    assert kernel.get_cubin()
    for peer in (2, -2):
        with pytest.raises(ts.EmulatorError, match="a peer is out of range"):
            kernel(flag, peer)
    with pytest.raises(ts.EmulatorError, match="barrier needs an entry for each rank"):
        five = ts.get_allocator(1024, "cpu", group=distributed.loopback(5))
        ts.compile(programs.rounds(1), -1)(*(ts.tensor(n, "int32", None, five) for n in (1, 4)))
    five.close()
    monkeypatch.setenv("TILESCALE_PEER_TIMEOUT", "0.05")
    with pytest.raises(ts.EmulatorError, match="no signal came within"):
        kernel(flag, 1)
    monkeypatch.setenv("TILESCALE_PEER_TIMEOUT", "soon")
    with pytest.raises(ts.ArgumentError, match="positive number of seconds"):
        kernel(flag, 1)


def test_calls_that_are_refused(device):
    pair, alone = (ts.get_allocator(8192, device, group=distributed.loopback(n)) for n in (2, 1))
    x, y = (ts.tensor(1000, "float32", allocator=allocator) for allocator in (pair, alone))
    kernel = ts.compile(_by_hand((1000,)))
    for args, message in [
        ((x, torch.empty_like(x)), "Y is not symmetric"),
        ((x, y), "different groups"),
        ((y, y), "reaches rank 1, and its group has 1 ranks"),
    ]:
        with pytest.raises(ts.ArgumentError, match=message):
            kernel(*args)
    with pytest.raises(ts.ArgumentError, match="needs 8,000 bytes, and the allocator has 4,096"):
        ts.tensor(2000, "float32", allocator=pair)
    pair.close(), alone.close()
    kernel.initialize(allocator=pair)
    with pytest.raises(ts.ArgumentError, match="X is not symmetric"):
        kernel(x, x)
    with pytest.raises(ts.ArgumentError, match="closed"):
        pair.barrier()


def test_mistakes_in_a_program():
    def both(X):
        T.copy(X, X, src_pe=0, dst_pe=1)  # here

    def on_chip(X):
        T.copy(T.alloc_shared((8, 8), "float32"), X, src_pe=1)  # here

    def negative(X):
        T.st(X[0, 0], 1, dst_pe=-2)  # here

    def some_threads(X):
        if T.get_thread_binding() < 32:
            T.put_block(T.address_of(X[0, 0]), T.address_of(X[4, 0]), 8, 1)  # here

    for body, message in [
        (both, "src_pe or dst_pe, and this has both"),
        (on_chip, "names a peer's tensor"),
        (negative, "dst_pe is -2"),
        (some_threads, "only some reach it"),
    ]:
        with refused(message):
            compile_body(body)


def test_initialize_names_the_group(device):
    @T.prim_func
    def count(X: T.Tensor(1, "int32")):
        with T.Kernel(1):
            X[0] = T.get_num_ranks()

    kernel, x = ts.compile(count), torch.zeros(1, dtype=torch.int32, device=device)
    allocator = ts.get_allocator(0, device, group=distributed.loopback(6))
    kernel(x)
    assert x.item() == 1
    kernel.initialize(allocator=allocator)
    kernel(x)
    assert x.item() == 6
    assert b"ts_mailbox\0" in kernel.get_cubin(), "the loader sets it, used or not"
    allocator.close()


def test_without_torchrun_the_environment_counts_machines(monkeypatch):
    for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with mock.patch.object(host, "dist") as dist, mock.patch.object(host, "torch") as fake:
        dist.is_torchelastic_launched.return_value, fake.cuda.device_count.return_value = False, 4
        distributed.init_dist(3, 4)
    dist.init_process_group.assert_called_with("nccl", "tcp://127.0.0.1:8361", world_size=8, rank=7)
    fake.cuda.set_device.assert_called_with(3)
