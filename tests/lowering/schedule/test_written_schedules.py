import re
from dataclasses import replace

import pytest
import torch

import torch_tilescale
import torch_tilescale.language as T
from tests.lowering.schedule import scheduled_programs as programs
from tests.lowering.schedule import written_schedules as written
from tests.lowering.schedule.scheduled_programs import named
from tests.lowering.schedule.written_schedules import ROOT, case, check, compiled, fill, role, use
from torch_tilescale.lowering import pipeline
from torch_tilescale.lowering.machine import H100
from torch_tilescale.lowering.schedule.budgets import entry_registers
from torch_tilescale.runtime.nvrtc import compile_cubin


@pytest.mark.parametrize("name", written.CASES)
def test_a_schedule_computes_what_the_program_does(name, device, monkeypatch):
    subject, schedule = case(name)
    kernel = compiled(subject, schedule)
    for seed in "01":
        monkeypatch.setenv("TILESCALE_EMULATOR_SEED", seed)
        check(subject, kernel, device)


@pytest.mark.parametrize(
    "name", ["one role", "while, lags", "guards, lags", "teams, guards", "turns", "rotated"]
)
def test_ptxas_finds_nothing_to_serialize(name):
    subject, schedule = case(name)
    spec = pipeline.lower(replace(subject.program, schedule=schedule), validating=True)
    cubin = compile_cubin(spec.source, spec.arch)
    assert (cubin.notices, cubin.spill_bytes) == ((), 0)


@pytest.mark.parametrize(
    ("warps", "few", "many"),
    [(8, 40, 232), (8, 56, 0), (12, 40, 232), (12, 40, 0), (16, 32, 160), (20, 32, 112)],
)
def test_threads_start_with_the_registers_that_the_budgets_assume(warps, few, many):
    """With fewer, a warpgroup would wait in setmaxnreg for ever."""
    roles = [role("feed", 0, 1, max_nreg=few), role("math", 4, warps, max_nreg=many)]
    kernel = compiled(programs.gemm(rows=16 * (warps - 4)), written.plain(roles=roles))
    cubin = compile_cubin(kernel.get_kernel_source(), H100.arch)
    assert -(-cubin.registers // 8) * 8 == entry_registers(warps, H100)


def test_a_schedule_written_inside_the_kernel(device):
    K = T.dynamic("K")

    @T.prim_func
    def matmul(
        A: T.Tensor((128, K), "float16"),
        B: T.Tensor((K, 128), "float16"),
        C: T.Tensor((128, 128), "float16"),
    ):
        with T.Kernel(2, 2) as (x, y):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            row, col, S = x * 64, y * 64, T.WSSync
            # fmt: off
            T.annotate_ws_schedule(T.WSSchedule(
                num_warps=8,
                roles=[T.WSRole("math", warps_lo=0, warps_hi=4),
                       T.WSRole("feed", warps_lo=4, warps_hi=5)],
                pipelines=[T.WSPipeline("ab", [a, b], depth=3)],
                scopes=[
                    T.WSScope(T.WSScope.ROOT, {"feed": ["k"], "math": ["zero", "k", "out"]}),
                    T.WSScope("k", {
                        "feed": [S.producer_acquire("ab"), "a", "b", S.producer_commit("ab")],
                        "math": [S.consumer_wait("ab"), "mma", S.consumer_release("ab")]})]))
            # fmt: on
            T.clear(acc, annotations={T.WSID: "zero"})
            for k in T.serial(K // 64, annotations={T.WSID: "k"}):
                T.copy(A[row, k * 64], a, annotations={T.WSID: "a"})
                T.copy(B[k * 64, col], b, annotations={T.WSID: "b"})
                T.gemm(a, b, acc, annotations={T.WSID: "mma"})
            T.copy(acc, C[row, col], annotations={T.WSID: "out"})

    kernel = torch_tilescale.compile(matmul, out_idx=-1)
    assert [r.name for r in kernel.schedule.roles] == ["math", "feed"]
    for depth in (0, 64, 128, 448):
        a, b = (torch.randint(-1, 2, s, device=device).half() for s in ((128, depth), (depth, 128)))
        assert torch.equal(kernel(a, b), (a.float() @ b.float()).half())


@pytest.mark.parametrize("name", ["tma", "nested", "while", "guards", "chained", "three roles"])
def test_a_chosen_schedule_can_be_printed_and_passed_back(name):
    subject, _ = case(name)
    chosen = torch_tilescale.compile(subject.program)
    schedule = eval(repr(chosen.schedule), {"T": T})
    assert schedule == chosen.schedule
    again = pipeline.lower(replace(subject.program, schedule=schedule), validating=True)
    assert again.source == chosen.get_kernel_source()


@pytest.mark.parametrize("name", written.CASES)
def test_a_written_schedule_survives_its_repr(name):
    schedule = written.CASES[name][-1]
    assert eval(repr(schedule), {"T": T}) == schedule


def test_names_in_a_schedule_stay_out_of_the_code(device):
    text = repr(written.plain()).replace("'ab'", repr("a*/b\n;")).replace("'feed'", repr("int \\"))
    subject = written.subject_of(programs.gemm)
    check(subject, compiled(subject, eval(text, {"T": T})), device)


def test_a_scope_fills_a_slot_a_row_at_a_time_and_a_third_role_stores_it(device):
    n = T.dynamic("n")

    @T.prim_func
    def shift(X: T.Tensor((n, 4, 64), "float32"), Y: T.Tensor((n, 4, 64), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((4, 64), "float32")
            for k in T.serial(n, annotations=named("k")):
                for r in T.serial(4, annotations=named("r")):
                    for j in T.Parallel(64, annotations=named("row")):
                        tile[r, j] = X[k, r, j] + r
                T.copy(tile, Y[k, 0, 0], annotations=named("store"))

    scopes = {
        ROOT: {"math": ["k"], "feed": ["k"]},
        "k": {"math": fill("tile", "r"), "feed": use("tile", "store")},
        "r": {"math": ["row"]},
    }
    schedule = written.schedule(scopes, {"tile": ("tile", 3)})
    kernel = torch_tilescale.compile(shift, out_idx=-1, schedule=schedule)
    assert re.search(r"ts::tma_store\(", kernel.get_kernel_source())
    for count in (1, 2, 7):
        x = torch.randn(count, 4, 64, device=device)
        assert torch.equal(kernel(x), x + torch.arange(4, device=device)[:, None])
