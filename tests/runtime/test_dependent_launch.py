"""Kernels that may start before the previous one ends. The emulator refuses any global access that
comes before a thread's wait, so there a right result also shows that the wait is well placed."""

import os
import subprocess
import sys

import pytest
import torch

import torch_tilescale as ts
import torch_tilescale.language as T
from examples import matmul
from torch_tilescale.runtime.cache import PACKAGE_FOLDER
from torch_tilescale.runtime.dependent_launch import VARIABLE
from torch_tilescale.runtime.errors import ArgumentError

ON = {"ts.enable_dependent_launch": True}
WAIT = "ts::wait_for_previous_kernel"
Row = T.Tensor(T.dynamic("n"), T.int32)


@pytest.fixture(autouse=True)
def _unset(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


@T.prim_func
def late_increment(X: Row, Y: Row, delay: T.int32):
    """Counts to `delay` before it touches either tensor."""
    with T.Kernel(T.ceildiv(X.shape[0], 128)) as block:
        noise = T.alloc_var(T.int32, 1)
        for _ in T.serial(delay):
            noise = (noise * noise + 1) % 1021
        if noise != 3:  # Always, since 2 is no square here; but no compiler knows that.
            for i in T.Parallel(128):
                Y[block * 128 + i] = X[block * 128 + i] + 1


@T.prim_func
def gather(
    Rows: T.Tensor(2, T.int32), A: T.Tensor((256, 256), T.float16), C: T.Tensor((2, 64, 64))
):
    """A block whose row is negative does nothing."""
    with T.Kernel(2) as block:
        fixed, chosen = T.alloc_shared((64, 64), T.float16), T.alloc_shared((64, 64), T.float16)
        acc = T.alloc_fragment((64, 64), T.float32)
        row = Rows[block]
        T.clear(acc)
        for k in T.Pipelined(4):
            T.copy(A[block * 64, k * 64], fixed)
            T.copy(A[row, k * 64], chosen)
            T.gemm(fixed, chosen, acc, transpose_B=True)
        if row >= 0:
            T.copy(acc, C[block, :, :])


def test_it_is_off_unless_asked_for_and_has_its_own_place_in_the_cache(monkeypatch):
    def waits(**options):
        return WAIT in ts.compile(late_increment, **options).get_kernel_source()

    assert [waits(), waits(pass_configs=ON), waits()] == [False, True, False]
    monkeypatch.setenv(VARIABLE, "1")
    assert waits()
    monkeypatch.setenv(VARIABLE, "yes")
    with pytest.raises(ArgumentError, match="is 'yes'; it must be 0, 1 or prefetch"):
        waits()


def test_a_gpu_that_lacks_it_gets_an_ordinary_kernel():
    spec = ts.compile(late_increment, target="sm_80", pass_configs=ON)._current.spec
    assert not spec.dependent and WAIT not in spec.source


@pytest.mark.parametrize(
    "configs", [{}, {"tl.disable_warp_specialized": True}, {"tl.disable_tma_lower": True}]
)
def test_each_role_waits_once_after_its_set_up(device, configs, tmp_path):
    kernel = ts.compile(matmul.program(200, 200, 128), out_idx=-1, pass_configs=ON | configs)
    a, b = (torch.randint(-4, 5, (200, 128), device=device).bfloat16() for _ in range(2))
    expected = matmul.reference(a.float(), b.float()).bfloat16()
    assert torch.equal(kernel(a, b), expected)
    set_up, *roles = kernel.get_kernel_source().split("// Role")
    assert [role.count(WAIT) for role in roles] == [1] * len(kernel.schedule.roles)
    assert "mbarrier_init" in set_up and WAIT not in set_up
    if not configs:
        assert torch.equal(kernel.save_trace(tmp_path / "trace.json", a, b), expected)


def test_only_tiles_whose_addresses_need_no_load_are_prefetched(device, monkeypatch):
    monkeypatch.setenv(VARIABLE, "prefetch")
    kernel = ts.compile(gather)
    a = torch.randint(-4, 5, (256, 256), device=device).half()
    c = torch.zeros(2, 64, 64, device=device)
    kernel(torch.tensor([-1, 100], dtype=torch.int32, device=device), a, c)
    assert not c[0].any() and torch.equal(c[1], a[64:128].float() @ a[100:164].float().T)
    source = kernel.get_kernel_source()
    assert source.count("tma_prefetch") == source[: source.index(WAIT)].count("tma_prefetch") == 1
    # NVRTC would take loads through such a pointer for constants, and move them ahead of the wait.
    assert "__restrict" not in source and kernel.get_cubin()


# The attention and row ops keep their kernels for the life of the process.
DECODING = """
import sys
import torch
import torch.nn.functional as F
import torch_tilescale
from torch_tilescale.runtime.executable import Executable

ops, specs, prepare = torch.ops.tilescale, [], Executable.prepare
Executable.prepare = lambda self, *args: specs.append(self.spec) or prepare(self, *args)
shapes = (1, 2048), (128, 2048), (1, 1, 1100, 64)
x, w, cache = (torch.randn(shape, device=sys.argv[1]).half() for shape in shapes)

def step(norm, product, attention, x, w, cache):
    q = product(norm(x, [2048]), (w / 64).T)
    return attention(q.view(1, 2, 1, 64), cache, cache)

def reference(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

result = step(ops.rms_norm, ops.gemm, ops.attention, x, w, cache)
expected = step(F.rms_norm, torch.mm, reference, x.float(), w.float(), cache.float())
torch.testing.assert_close(result.float(), expected, atol=3e-3, rtol=3e-3)
assert len(specs) >= 4 and all(spec.dependent for spec in specs), [spec.name for spec in specs]
"""


def test_the_setting_reaches_every_kernel_of_a_decoding_step(device):
    result = subprocess.run(
        [sys.executable, "-c", DECODING, device],
        cwd=PACKAGE_FOLDER.parent,
        env={**os.environ, VARIABLE: "prefetch"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr


def _on_another_stream(kernel, x, y):
    here, there = torch.cuda.current_stream(), torch.cuda.Stream()
    there.wait_stream(here)
    with torch.cuda.stream(there):
        kernel(x, y, 20_000)
    here.wait_stream(there)


def _through_another_kernel(kernel, x, y):
    kernel(x, y, 20_000)
    kernel(*x.new_empty(2, 128), 0)  # Zeros would take a kernel of torch's, which waits.


def _by_cublas(kernel, x, y):
    column = (x + 1).float()[:, None].expand(-1, 4096).contiguous()
    y.copy_((column @ torch.eye(4096, 8, device="cuda"))[:, 0])


# Each makes `y = x + 1`, in a way that a kernel which did not wait would overtake.
WRITERS = {
    "ours": lambda kernel, x, y: kernel(x, y, 20_000),
    "two before": _through_another_kernel,
    "another stream": _on_another_stream,
    "torch": lambda kernel, x, y: torch.add(x, 1, out=y),
    "cuBLAS": _by_cublas,
    "a copy": lambda kernel, x, y: y.copy_(x + 1),
}


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_kernel_overtakes_no_write_and_no_read(writer, captured):
    kernel = ts.compile(late_increment, pass_configs=ON)
    x, y = torch.zeros(2, 4096, dtype=torch.int32, device="cuda")

    def step():
        WRITERS[writer](kernel, x, y)
        kernel(y, x, 0)  # It overwrites what was read, as when the allocator reuses a buffer.

    step()
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    for _ in range(99):
        graph.replay() if captured else step()
    assert torch.equal(x, torch.full_like(x, 200))
