"""Real processes reach each other's memory: shared files on the CPU, or all on one card."""

import copy
import importlib
import os
import pathlib
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed import mesh_programs
from distributed import peer_programs as programs
from distributed.conftest import ONE_CARD
from distributed.ranks import Ranks
from language.harness import assert_equal, integers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_tilescale as ts
import torch_tilescale.language as T
from benchmarks import across_gpus
from benchmarks.checks import count_calls
from torch_tilescale import distributed
from torch_tilescale.runtime import peers

ops = torch.ops.tilescale
FAULTED = "illegal memory access"


def _symmetric(allocator, values):
    return ts.tensor(values.shape, values.dtype, allocator=allocator).copy_(values)


def copies(device):
    rank, count, allocator = (
        dist.get_rank(),
        dist.get_world_size(),
        ts.get_allocator(1 << 20, device),
    )
    for program, shape, source in [
        (programs.fetch((24, 64), (4, 64), prefer_instruction="tma"), (24, 64), rank + 1),
        (programs.fetch((45, 60), (8, 64)), (45, 60), rank + 1),
        (programs.send((24, 64), (4, 64), "shared"), (24, 64), rank - 1),
        (programs.send((21, 61), (8, 64), "fragment"), (21, 61), rank - 1),
    ]:
        values = integers(count, *shape).to(device)
        x, ys = (
            _symmetric(allocator, values[rank]),
            ts.tensor(shape, "float32", None, allocator, True),
        )
        allocator.barrier()
        ts.compile(program)(x, ys[rank])
        allocator.barrier()
        assert_equal(ys[rank], values[source % count])
        assert_equal(ys[(rank + 1) % count], values[(source + 1) % count])
    allocator.close()


def signals(device):
    rank, count, allocator = (
        dist.get_rank(),
        dist.get_world_size(),
        ts.get_allocator(1 << 20, device),
    )
    values, inbox = integers(count, 1001).to(device), _symmetric(allocator, torch.zeros(1001))
    flag, total, barrier = (
        _symmetric(allocator, torch.zeros(n, dtype=torch.int32)) for n in (1, 1, 4)
    )
    handover, rounds = (ts.compile(p, -1) for p in (programs.handover(1001), programs.rounds(5)))
    allocator.barrier()
    time.sleep(0.2 * (rank == 1))
    assert_equal(handover(values[rank], inbox, flag), 2 * values[rank - 1])
    assert rounds(total, barrier).tolist() == [n * sum(range(count + 1)) for n in range(1, 6)]
    allocator.close()
    assert not barrier.any()


def _operands(device, rows, k, n, call):
    torch.manual_seed(call)
    shapes = (rows, k), (n, k)
    a, w = (integers(dist.get_world_size(), *s, dtype=torch.bfloat16).sign() for s in shapes)
    return a.to(device), w.to(device)


def _one_rank_late():
    """After every barrier: it sends late, and still reads its inbox when the others call again."""
    meet = distributed.kernels.meet

    def slow_meet(*args):
        meet(*args)
        time.sleep(0.2 * (dist.get_rank() == 1))

    return mock.patch.object(distributed.kernels, "meet", slow_meet)


def a_tile_is_waited_for(device):
    rank, allocator = dist.get_rank(), ts.get_allocator(1 << 16, device)
    inbox = ts.tensor((1, 64, 256), "bfloat16", allocator=allocator)
    kernel = ts.compile(programs.square_of_a_peers(), out_idx=2)
    assert "tma_load" in kernel.get_kernel_source()
    for call in range(2):
        x = _operands(device, 64, 256, 1, call)[0]
        with _one_rank_late():
            assert_equal(kernel(x[rank], inbox), x[1 - rank].float() @ x[1 - rank].T.float())
    allocator.close()


def overlapped_calls(device):
    """The calls follow each other at once, each with other data."""
    with _one_rank_late():
        checks = list(_calls(device, dist.get_rank(), dist.get_world_size()))
    for got, wanted in checks:
        assert_equal(got, wanted)


def _calls(device, rank, count):
    for call in range(5):
        a, w = _operands(device, 36 * count, 72, 40, call)
        if call % 3:
            got = ops.all_gather_gemm(a[rank], w[rank].T)
            yield got, a.flatten(0, 1) @ w[rank].T
        if call % 3 != 1:
            got = ops.gemm_reduce_scatter(a[rank], w[rank].T)
            yield got, (a @ w.mT).sum(0).chunk(count)[rank]


def uneven_depths(device):
    """The ranks' kernels have different tiles and schedules, and still agree on the sum."""
    rank, (a, w) = dist.get_rank(), _operands(device, 2 * 140, 72, 1600, 0)
    a[0, :, 8:] = 0
    depth, target = (8, {"TILESCALE_TARGET": "sm_80"}) if rank == 0 else (72, {})
    with mock.patch.dict(os.environ, target):
        got = ops.gemm_reduce_scatter(a[rank, :, :depth], w[rank, :, :depth].T)
    assert_equal(got, (a @ w.mT).sum(0).chunk(2)[rank])


def gradients(device):
    rank, count = dist.get_rank(), dist.get_world_size()
    x, up = _operands(device, 8, 16, 8, 0)
    down, grad = _operands(device, 16, 8, 16, 1)[0], _operands(device, 8, 16, 8, 2)[0]
    whole = [t.float().requires_grad_() for t in (x, up, down)]
    wanted = (whole[0].flatten(0, 1) @ whole[1].mT @ whole[2].mT).sum(0).unflatten(0, (count, -1))
    wanted.backward(grad.float())
    own = [t[rank].clone().requires_grad_() for t in (x, up, down)]
    out = ops.gemm_reduce_scatter(ops.all_gather_gemm(own[0], own[1].T), own[2].T)
    out.backward(grad[rank])
    for got, exact in zip(
        [out, *(t.grad for t in own)], [wanted, *(t.grad for t in whole)], strict=True
    ):
        assert_equal(got, exact[rank])


def meshes(device):
    allocator, whole = ts.get_allocator(1 << 20, device), integers(37, 22).to(device)
    for shape, placements in [
        ((4,), [Shard(0)]),
        ((2, 2), [Shard(1), Shard(0)]),
        ((2, 2), [Shard(0), Shard(0)]),
        ((2, 2), [Replicate(), Shard(1)]),
    ]:
        mesh = init_device_mesh(device, shape)
        source = distribute_tensor(whole, mesh, placements, src_data_rank=None)
        shard, info = (
            distributed.symmetric_shard(source, allocator),
            distributed.mesh_info(source, (4, 8)),
        )
        collect, spread = (
            mesh_programs.between(distributed.mesh_shape(mesh), info, shard.shape, collects)
            for collects in (True, False)
        )
        allocator.barrier()
        assert_equal(ts.compile(collect, out_idx=1)(shard), whole)
        if placements == [Shard(0), Shard(0)]:
            before = shard.clone()
            allocator.barrier()
            if dist.get_rank() == 3:
                ts.compile(spread)(shard, 2 * whole)
            allocator.barrier()
            assert_equal(shard, 2 * before)
    with pytest.raises(ts.ArgumentError, match="must be Shard or Replicate"):
        distributed.mesh_info(DTensor.from_local(whole, mesh, [Partial(), Replicate()]), (4, 8))
    with pytest.raises(ts.ArgumentError, match="takes a DeviceMesh"):
        distributed.mesh_shape((2, 2))
    allocator.close()


def portable(device):
    with mock.patch.dict(os.environ, TILESCALE_TARGET="sm_80"), torch.inference_mode():
        overlapped_calls(device)
    rank, allocator = dist.get_rank(), ts.get_allocator(1 << 17, device)
    a, b = _operands(device, 64, 256, 64, 0)
    own, c = _symmetric(allocator, a[rank]), ts.tensor((64, 64), a.dtype, allocator=allocator)
    allocator.barrier()
    program = ts.compile(programs.remote_product(), target="sm_80")
    program(own, b[rank].T.contiguous(), c)
    allocator.close()
    assert_equal(c, a[rank] @ b[rank - 1].T)


def subgroups(device):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    rank, (a, w) = dist.get_rank(), _operands(device, 72, 72, 40, 0)
    got = ops.all_gather_gemm(a[rank], w[rank].T, groups[rank % 2].group_name)
    assert_equal(got, a[rank % 2 :: 2].flatten(0, 1) @ w[rank].T)
    with pytest.raises(ts.ArgumentError, match="a process group that has this rank"):
        ts.get_allocator(256, device, group=groups[1 - rank % 2])


def sequence_parallelism(device):
    rank, mesh = dist.get_rank(), init_device_mesh(device, (2,))
    model = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 32, bias=False)).to(device)
    exact, x = copy.deepcopy(model), torch.randn(3, 16, 32).to(device).requires_grad_()
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(1)),
        "2": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallel = parallelize_module(model.bfloat16(), mesh, plan)
    compiled = torch.compile(parallel, backend="tilescale", options={"overlap_collectives": True})
    own = x.detach().chunk(2, 1)[rank].bfloat16().contiguous().requires_grad_()
    for forward, tokens in ((compiled, own), (exact, x)):
        forward(tokens).square().sum().backward()
    pairs = [(own.grad, x.grad.chunk(2, 1)[rank])]
    for ours, theirs in zip(parallel.parameters(), exact.parameters(), strict=True):
        wanted = distribute_tensor(theirs.grad, mesh, ours.placements, src_data_rank=None)
        pairs.append((ours.grad.to_local(), wanted.to_local()))
    for got, wanted in pairs:
        assert (got - wanted).norm() < 0.02 * wanted.norm()
    names = "_all_gather_gemm", "gemm_reduce_scatter"
    assert count_calls(lambda: compiled(own).sum().backward(), names) == [2, 2]


def examples(device):
    for name in ("remote_copy", "parallel_mlp", "summa"):
        importlib.import_module(f"examples.distributed.{name}").main(device)


def the_benchmark():
    across_gpus.ROUNDS = across_gpus.CALLS = 1
    names = "all_gather_gemm", "gemm_reduce_scatter"
    return [[*across_gpus.measure(op, 72, 40, 72, "cpu").peers] for op in names]


def unequal_heaps(device):
    with pytest.raises(ts.ArgumentError, match="must allocate alike"):
        ts.get_allocator(256 << dist.get_rank(), device)
    allocator = ts.get_allocator(1024, device)
    with pytest.raises(ts.ArgumentError, match="must be alike on all ranks"):
        ts.tensor(64 + dist.get_rank(), "float32", allocator=allocator)
    assert ts.tensor(256, "float32", allocator=allocator).nbytes == 1024, "that took no space"
    allocator.close()
    return distributed.do_bench(lambda: time.sleep(0.01 * dist.get_rank()), 0, 2)


@pytest.mark.parametrize(
    "work",
    [
        copies,
        signals,
        portable,
        a_tile_is_waited_for,
        overlapped_calls,
        uneven_depths,
        gradients,
        sequence_parallelism,
        examples,
    ],
)
def test_two_ranks(two_ranks, device, work):
    two_ranks.run(work, device)


@pytest.mark.parametrize("work", [signals, overlapped_calls, meshes, subgroups, examples])
def test_four_ranks(four_ranks, device, work):
    four_ranks.run(work, device)


def test_ranks_that_disagree_all_hear_of_it(two_ranks, device):
    first, second = two_ranks.run(unequal_heaps, device)
    assert first == second >= 10


def test_the_benchmark_checks_and_times(two_ranks):
    assert two_ranks.run(the_benchmark) == [[["NCCL and cuBLAS"]] * 2] * 2


def replays():
    rank, count = dist.get_rank(), dist.get_world_size()
    a, w = _operands("cuda", 512, 128, 256, 0)
    x, weights, graph = a[rank].clone(), w[rank].T, torch.cuda.CUDAGraph()

    def both():
        return ops.all_gather_gemm(x, weights), ops.gemm_reduce_scatter(x, weights)

    both()
    with torch.cuda.graph(graph):
        gathered, scattered = both()
    ops.all_gather_gemm(x.repeat(8, 1), weights)  # The graph keeps the smaller workspace.
    for call in range(1, 4):
        a = _operands("cuda", 512, 128, 256, call)[0]
        x.copy_(a[rank])
        time.sleep(0.1 * (rank == call % count))
        graph.replay()
        assert_equal(gathered, a.flatten(0, 1) @ weights)
        assert_equal(scattered, (a @ w.mT).sum(0).chunk(count)[rank])


@pytest.mark.gpu
def test_cuda_graphs(two_ranks):
    two_ranks.run(replays)


def one_rank_is_missing(device):
    a, w = _operands(device, 72, 72, 40, 0)
    ops.all_gather_gemm(a[0], w[0].T).cpu()
    if dist.get_rank() == 0:
        os.environ["TILESCALE_PEER_TIMEOUT"] = "1"
        ops.all_gather_gemm(a[0], w[0].T).cpu()


@pytest.mark.gpu
def test_a_wait_on_a_gpu_ends(capfd):
    with Ranks(2, ONE_CARD) as ranks:  # The first loses its context.
        first, second = ranks.outcomes(one_rank_is_missing, "cuda")
    assert FAULTED in first.message and second is None
    assert "no signal came" in capfd.readouterr().err


def disagreeing_call(device, name, theirs):
    """Rank 0 has other operands than the rest, after a call that they all make alike."""
    op = getattr(ops, name)
    for rows, k, n in (72, 72, 40), (72, 72, 40) if dist.get_rank() else theirs:
        a, w = _operands(device, rows, k, n, 0)
        if device == "cuda" and dist.get_rank() == 0:  # The last to arrive fails at once.
            time.sleep(0.5)
        op(a[0], w[0].T).cpu()


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("all_gather_gemm", (64, 72, 40)),
        ("all_gather_gemm", (72, 70, 40)),
        ("all_gather_gemm", (0, 72, 40)),
        ("gemm_reduce_scatter", (72, 72, 39)),
        ("gemm_reduce_scatter", (7200, 72, 40)),
    ],
)
def test_ranks_with_different_shapes_all_stop(two_ranks, name, theirs):
    for failure in two_ranks.outcomes(disagreeing_call, "cpu", name, theirs):
        assert "not making the same call" in failure.message


def sums_by_other_cells():
    @T.prim_func
    def total(parts: T.Tensor((2, 16, 8)), out: T.Tensor((16, 8))):
        with T.Kernel(2, 2) as (slot, i):
            held = T.alloc_fragment((8, 8), "float32")
            T.sum_from_peers(parts, out, (8 << dist.get_rank(), 8))
            T.clear(held)
            T.copy(held, parts[slot, i * 8, 0])

    parts = ts.tensor((2, 16, 8), "float32", allocator=ts.get_allocator(1024, "cpu"))
    ts.compile(total, out_idx=1)(parts)


def test_ranks_that_sum_by_different_cells_all_stop(two_ranks):
    for failure in two_ranks.outcomes(sums_by_other_cells):
        assert "not making the same call" in failure.message


def groups_that_come_and_go(device):
    (a, w), counts = _operands(device, 72, 72, 40, 0), set()
    for _ in range(3):
        group = dist.new_group()
        ops.all_gather_gemm(a[0], w[0].T, group.group_name).cpu()
        counts.add(len(peers.open_heaps))
        dist.destroy_process_group(group)
    return len(counts)


def test_a_destroyed_groups_workspace_is_freed(two_ranks, device):
    assert two_ranks.run(groups_that_come_and_go, device) == [1, 1]


@pytest.mark.gpu
def test_ranks_with_different_shapes_stop_on_a_gpu(capfd):
    environment = ONE_CARD | {"TILESCALE_PEER_TIMEOUT": "30"}
    with Ranks(2, environment, patience=90) as ranks:  # Both lose their contexts.
        failures = ranks.outcomes(disagreeing_call, "cuda", "all_gather_gemm", (64, 72, 40))
    assert all(FAULTED in failure.message for failure in failures)
    assert capfd.readouterr().err.count("not making the same call") == 2


def product_with_a_stranger():
    allocator = ts.get_allocator(1 << 17, "cuda")
    a, b, c = (
        ts.tensor(s, "bfloat16", allocator=allocator) for s in ((64, 256), (256, 64), (64, 64))
    )
    kernel = ts.compile(programs.remote_product(lambda: T.get_rank() + 2))
    assert "wgmma" in kernel.get_kernel_source() and kernel.get_cubin()
    dist.barrier()
    kernel(a, b, c)
    c.cpu()


@pytest.mark.gpu
def test_ranks_that_stop_in_a_gemm_say_why(capfd):
    with Ranks(2, ONE_CARD, patience=90) as ranks:  # Both lose their contexts.
        failures = ranks.outcomes(product_with_a_stranger)
    assert all(FAULTED in failure.message for failure in failures)
    assert capfd.readouterr().err.count("product_kernel on cuda:0: a peer is out of range") == 2


def started_by_init_dist(device, port):
    rank = dist.get_rank()
    dist.destroy_process_group()
    try:
        with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)):
            place, count, group = distributed.init_dist(rank, 2)
        defaults = torch.get_default_dtype(), torch.get_default_device().type
        ts.compile(programs.waiter(), compile_once=True, compile_group=group)
        allocator = ts.get_allocator(256, device, True, rank, 2, group)
        both = ts.tensor(1, "int32", allocator=allocator, return_peers=True)
        distributed.set_signal(both[1 - rank], 5 + rank)
        distributed.wait_eq(both[rank], 6 - rank)
        allocator.close()
        return place, count, *defaults, both[rank].item()
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)


def test_init_dist_starts_a_group(two_ranks, device):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    defaults = torch.bfloat16, "cuda" if torch.cuda.is_available() else "cpu"
    wanted = [(0, 2, *defaults, 6), (1, 2, *defaults, 5)]
    assert two_ranks.run(started_by_init_dist, device, port) == wanted


def test_an_example_starts_with_torchrun():
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *launch.split(), "-m", "examples.distributed.remote_copy"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    root = pathlib.Path(__file__).parents[2]
    output = subprocess.check_output(command, cwd=root, env=environment, text=True, timeout=600)
    assert output.count("has the right answer") == 2
