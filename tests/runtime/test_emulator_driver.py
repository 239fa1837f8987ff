import dataclasses
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.csrc.handwritten import (
    body_spec,
    gemm_operands,
    gemm_spec,
    integers,
    make_spec,
    param,
    product,
)
from torch_tilescale.lowering.launch import PointerArg, ScalarArg, ScalarParam, TensorParam
from torch_tilescale.runtime.emulator import EmulatedKernel, EmulatorError, HostCompilerError
from torch_tilescale.runtime.emulator.compiler import HostCompiler, find_compiler
from torch_tilescale.runtime.errors import ArgumentError
from torch_tilescale.runtime.executable import Executable

X = integers(128)
COPY = body_spec("out[thread] = x[thread];", X, X)


def test_scalars_of_each_width_arrive():
    scalars = {
        "flag": "bool",
        "small": "int8",
        "large": "int64",
        "brain": "bfloat16",
        "wide": "float64",
    }
    out = torch.zeros(5, dtype=torch.float64)
    text = """
    extern "C" __global__ void kernel(bool flag, signed char small, int64_t large, nv_bfloat16 brain, double wide, double* out) {
      out[0] = flag, out[1] = small, out[2] = large, out[3] = float(brain), out[4] = wide;
    }"""
    params = [*(ScalarParam(*item) for item in scalars.items()), param("out", out, written=True)]
    args = [*(ScalarArg(*item) for item in scalars.items()), PointerArg("out")]
    values = [1, -3, -(2**40), 1.5, 0.1]
    EmulatedKernel(make_spec(text, params, args, threads=1)).run(1, [*values, out.data_ptr()])
    assert out.tolist() == values


def test_bounds_follow_run_time_sizes():
    text = 'extern "C" __global__ void kernel(int* out, int n) { out[ts::thread_index()] = n; }'
    params = [TensorParam("out", "int32", ("n",), (1,), False, True)]
    kernel = EmulatedKernel(
        make_spec(text, params, [PointerArg("out"), ScalarArg("n", "int32")], threads=32)
    )
    out = integers(32)
    kernel.run(1, [out.data_ptr(), 32])
    with pytest.raises(EmulatorError, match="at byte 124 of 'out', which has 124"):
        kernel.run(1, [out.data_ptr(), 31])
    assert out[31] == 32


def test_a_seed_names_one_interleaving(monkeypatch):
    kernel = EmulatedKernel(body_spec("out[thread] = ts::clock();", X, X))

    def order(seed):
        out = integers(128)
        kernel.run(1, [X.data_ptr(), out.data_ptr()], seed)
        return tuple(out.argsort().tolist())

    assert order(0) == tuple(range(128))
    assert len({order(seed) for seed in (0, 1, 2, 3, 1, 2, 3)}) == 4
    monkeypatch.setenv("TILESCALE_EMULATOR_SEED", "3")
    assert order(None) == order(3)
    monkeypatch.setenv("TILESCALE_EMULATOR_SEED", "three")
    with pytest.raises(ArgumentError, match="TILESCALE_EMULATOR_SEED is 'three'"):
        order(None)


def test_threads_run_good_and_faulty_kernels_at_once():
    gemm = Executable(gemm_spec(cluster=2))
    faulty = Executable(body_spec("ts::cluster_wait();", X, X))

    def work(operands):
        with pytest.raises(EmulatorError, match="no cluster_arrive"):
            faulty(X, integers(128))
        gemm(*operands)

    problems = [gemm_operands(200 + 8 * i, 136, 264) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, problems))
    assert all(torch.equal(c, product(a, b)) for a, b, c in problems)


@pytest.mark.parametrize(
    ("change", "blocks", "args", "message"),
    [
        ({}, 1, [0], "was given 1 arguments; it takes 2"),
        ({}, 1, [0, 1.5], "out is a float; it must be an integer"),
        ({}, -1, [0, 0], "has -1 blocks"),
        ({"cluster": 2}, 3, [0, 0], "3 blocks; it needs a multiple of its cluster, 2"),
        ({"threads": 2048}, 1, [0, 0], "2048 threads a block; it needs from 1 to 1024"),
        ({"shared_bytes": 232_449}, 1, [0, 0], "232449 bytes of shared memory"),
    ],
)
def test_bad_launch(change, blocks, args, message):
    with pytest.raises(ArgumentError, match=message):
        EmulatedKernel(dataclasses.replace(COPY, **change)).run(blocks, args)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (body_spec("undeclared();", X, X), "undeclared"),
        (body_spec("float huge[1 << 18]; ts::pin<1>(huge);", X, X), "frame size"),
        (
            dataclasses.replace(COPY, args=(PointerArg("x"), ScalarArg("n", "int32"))),
            "does not match KernelSpec.args",
        ),
    ],
)
def test_source_that_does_not_build(spec, message):
    with pytest.raises(HostCompilerError, match=f"(?s)could not build kernel.*{message}"):
        EmulatedKernel(spec)


@pytest.mark.parametrize("chosen", ["", "absent-c++"])
def test_missing_compiler_gives_one_line(monkeypatch, tmp_path, chosen):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CXX", chosen)
    with pytest.raises(HostCompilerError, match=r"\A[^\n]*install g\+\+ or clang\+\+[^\n]*\Z"):
        EmulatedKernel(COPY)


def test_a_cached_kernel_is_not_compiled_again(monkeypatch):
    EmulatedKernel(COPY)
    monkeypatch.setattr(HostCompiler, "run", lambda *args: pytest.fail("compiled again"))
    out = torch.zeros_like(X)
    EmulatedKernel(COPY).run(1, [X.data_ptr(), out.data_ptr()])
    assert torch.equal(out, X)


FRESH_PROCESS = """
import sys, torch
from tests.csrc.handwritten import *
a, b, c = gemm_operands(200, 136, 264)
Executable(gemm_spec(cluster=2))(a, b, c)
assert torch.equal(c, product(a, b))
assert not [name for name in sys.modules if name.startswith(("tvm", "cuda.bindings.nvrtc"))]
"""


@pytest.mark.parametrize("variant", ["ucontext", "clang"])
def test_other_builds_of_the_core_need_neither_tvm_nor_nvrtc(variant):
    """A process has one core. ucontext is what every processor but x86-64 uses."""
    if variant == "clang" and not shutil.which("clang++"):
        pytest.skip("needs clang++")
    compiler = (
        "clang++"
        if variant == "clang"
        else f"{shlex.join(find_compiler().command)} -DTS_USE_UCONTEXT"
    )
    result = subprocess.run(
        [sys.executable, "-c", FRESH_PROCESS],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "CXX": compiler},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
