"""The overlapped products in one process, which stands in for all the ranks."""

import pytest
import torch
from language.harness import assert_equal, integers, refused

import torch_tilescale as ts
import torch_tilescale.language as T
from benchmarks import timing
from benchmarks.groups import collective as benchmark
from torch_tilescale.distributed import loopback
from torch_tilescale.lowering.machine import H100, MACHINES
from torch_tilescale.ops.collective import kernels
from torch_tilescale.ops.gemm import kernels as plain
from torch_tilescale.ops.gemm.problem import Problem, Variant
from torch_tilescale.runtime import peers

ops = torch.ops.tilescale
LARGE = pytest.param(8, (1000, 4096), 4104, marks=pytest.mark.gpu)


def _signs(*shape, device="cpu"):
    return integers(*shape, dtype=torch.bfloat16).sign().to(device)


@pytest.mark.parametrize(
    ("ranks", "shape", "n"),
    [
        (3, (300, 136), 40),
        (8, (2, 5, 67), 21),
        (1, (8, 16), 8),
        (2, (0, 8), 8),
        (2, (8, 0), 8),
        (2, (8, 8), 0),
        LARGE,
    ],
)
def test_results(device, ranks, shape, n):
    if device == "cpu" and shape[0] >= 1000:
        pytest.skip("too large for the emulator")
    a, w, group = (
        _signs(*shape, device=device),
        _signs(n, shape[-1], device=device),
        loopback(ranks),
    )
    out, gathered = ops._all_gather_gemm(a, w.T, group)
    assert_equal(gathered, torch.cat([a] * ranks))
    assert_equal(out, gathered.float() @ w.T.float())
    a = _signs(ranks, *shape, device=device)
    parts = (a.float() @ w.T.float()).bfloat16()
    assert_equal(ops.gemm_reduce_scatter(a.flatten(0, 1), w.T, group), parts.float().sum(0))


@pytest.mark.parametrize("kind", ["gather", "scatter"])
def test_it_keeps_the_plain_gemms_schedule(kind):
    problem = Problem(Variant("bfloat16", False, True, "none", True), 8, 1024, 4096, 4096)
    family, member = kernels.choose(kind, problem)
    assert member.summary == plain.choose(problem).summary and "cluster of 2" in member.summary
    report = family.executable_of(member).build(H100.arch).log
    assert "serialized" not in report and " 0 bytes spill stores" in report


@pytest.mark.parametrize("kind", ["gather", "scatter"])
def test_it_builds_for_the_portable_path(kind):
    machine, variant = MACHINES["sm_86"], Variant("bfloat16", False, True, "none", True)
    kernel = kernels.product(kind, Problem(variant, 8, 1024, 4096, 4096, machine=machine))
    assert kernel.spec.shared_bytes <= machine.shared_bytes
    assert kernel.build("sm_80").spill_bytes <= 256
    assert kernels.summation("bfloat16", machine).build("sm_80").spill_bytes == 0


@pytest.mark.parametrize("name", ["all_gather_gemm", "gemm_reduce_scatter"])
def test_the_registration(device, name):
    a, w = (_signs(*shape, device=device).requires_grad_() for shape in ((8, 16), (24, 16)))
    torch.library.opcheck(getattr(ops, name), (a, w.T, loopback(2)))


def test_the_workspace_is_one_operand_and_is_reused(device):
    group, b, before = loopback(5), _signs(24, 16, device=device).T, set(peers.open_heaps)
    heaps = []
    for rows in (10, 400, 20):
        ops.all_gather_gemm(_signs(rows, 16, device=device), b, group)
        heaps += set(peers.open_heaps) - before
    assert len(heaps) == 3 and heaps[0] is not heaps[1] is heaps[2]
    assert heaps[1].size - heaps[0].size == 4 * (400 - 10) * 16 * 2


def test_the_benchmark_checks_and_times(monkeypatch):
    monkeypatch.setattr(timing, "compare", lambda contenders, _: dict.fromkeys(contenders, 1.0))
    results = [*benchmark.measure_copy("copy", (70, 136), (64, 128), "cpu")]
    for op in ("all_gather_gemm", "gemm_reduce_scatter"):
        results += benchmark.measure_product(op, op, 2, 72, 40, 72, "cpu")
    assert [result.ratio for result in results] == [1.0] * 4


@pytest.mark.parametrize(
    ("op", "a", "b", "group", "message"),
    [
        (ops.all_gather_gemm, (8, 16), (8, 8), None, "they must be"),
        (ops.all_gather_gemm, (8, 8), (8, 8), "nowhere", "no process group named"),
        (ops.gemm_reduce_scatter, (9, 8), (8, 8), loopback(2), "2 ranks must divide them"),
    ],
)
def test_bad_input(op, a, b, group, message):
    with pytest.raises(ts.ArgumentError, match=message):
        op(_signs(*a), _signs(*b), group)


def _stacker(misuse=False):
    @T.prim_func
    def stack(X: T.Tensor((70, 130)), inbox: T.Tensor((2, 70, 130)), Y: T.Tensor((2, 70, 130))):
        with T.Kernel(3, 2) as (band, slot):
            tile = T.alloc_fragment((32, 130), "float32")
            T.gather_from_peers(X, inbox)
            T.copy(inbox[slot, band * 32, 0], tile)
            if misuse:
                T.fill(tile, inbox[0, 0, 0])  # here
            T.copy(tile, Y[slot, band * 32, 0])

    return stack


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_a_users_gather_needs_no_spare_warp(device, target):
    allocator, x = (
        ts.get_allocator(1 << 18, device, group=loopback(3)),
        integers(70, 130).to(device),
    )
    kernel = ts.compile(_stacker(), out_idx=2, target=target)
    assert_equal(
        kernel(x, ts.tensor((2, 70, 130), "float32", allocator=allocator)), x.expand(2, -1, -1)
    )
    assert kernel.get_cubin()
    allocator.close()


def test_only_a_copy_reads_an_inbox():
    with refused("only a local T.copy from one slot can read inbox"):
        ts.compile(_stacker(misuse=True))
