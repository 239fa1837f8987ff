import pytest
import torch
from expecttest import assert_expected_inline
from language.harness import assert_equal, run

import torch_tilescale.language as T
from torch_tilescale.lowering import pipeline
from torch_tilescale.lowering.ir.show import show
from torch_tilescale.runtime.nvrtc import compile_cubin


@T.prim_func
def divide(X: T.Tensor(32, T.int32), Y: T.Tensor(32, T.int32), unused: T.float32):
    with T.Kernel(1, threads=32):
        tx = T.get_thread_binding()
        for signed in range(X[0]):
            Y[tx] += X[tx] // 3 + tx // 3 + X[tx] % 8 + signed


@T.prim_func
def conversions(X: T.Tensor(99, T.bool), Y: T.Tensor(99, T.uint64), Z: T.Tensor(99, T.bfloat16)):
    with T.Kernel(1):
        for i in T.Parallel(99):
            low = T.max(T.int32(Y[i] // 3), -(2**31))
            Z[i] = T.erf(low) * 1e-40 if X[i] else -T.infinity(T.bfloat16)
        T.cummax(Z, Y)


@T.prim_func
def products(X: T.Tensor((256, 64), T.bfloat16), Y: T.Tensor((64, 64), T.bfloat16), n: T.int32):
    with T.Kernel(1):
        x, left = T.alloc_shared((64, 64), T.bfloat16), T.alloc_fragment((64, 64), T.bfloat16)
        first, second = T.alloc_fragment((64, 64), T.float32), T.alloc_fragment((64, 64), T.float32)
        T.clear(second)
        for k in T.Pipelined(n):
            T.copy(X[k * 64, 0], x)
            T.gemm(x, x, first, transpose_A=True, clear_accum=True)
            T.copy(first, left)
            T.gemm(left, x, second, transpose_B=True)
        T.copy(second, Y)


@pytest.mark.parametrize("program", [divide, conversions, products], ids=lambda p: p.name)
def test_nvrtc_builds_it_cleanly(program):
    spec = pipeline.lower(program, validating=True)
    cubin = compile_cubin(spec.source, spec.arch)
    assert (cubin.notices, cubin.spill_bytes) == ((), 0)


def test_the_cache_key_tells_every_difference():
    def program(
        size=64,
        pitch=64,
        dtype=T.float16,
        threads=128,
        stages=None,
        fill=0.0,
        copy=None,
        gemm=None,
        scan=None,
    ):
        @T.prim_func
        def kernel(X: T.StridedTensor((size, 64), (pitch, 1), dtype)):
            with T.Kernel(1, threads=threads):
                x, acc = T.alloc_shared((64, 64), dtype), T.alloc_fragment((64, 64), T.float32)
                T.fill(acc, fill)
                for _ in T.Pipelined(2, num_stages=stages):
                    T.copy(X[0, 0], x, **(copy or {}))
                    T.gemm(x, x, acc, **(gemm or {}))
                T.cumsum(acc, **(scan or {}))

        return show(kernel)

    changes = [
        *({}, {"size": 65}, {"pitch": 72}, {"dtype": T.bfloat16}, {"threads": 256}, {"stages": 0}),
        *({"fill": value} for value in (-0.0, 1e-45, 1.0, 1.0000001, float("inf"), float("nan"))),
        *({"copy": {"disable_tma": True}}, {"copy": {"prefer_instruction": "tma"}}),
        {"copy": {"annotations": {T.WSID: "load"}}},
        *({"gemm": {name: True}} for name in ("transpose_A", "transpose_B", "clear_accum")),
        {"gemm": {"policy": T.GemmWarpPolicy.FullCol}},
        *({"scan": {"dim": 1}}, {"scan": {"reverse": True}}),
    ]
    assert len({program(**change) for change in changes}) == len(changes)
    assert program() == program()


def test_the_text_keeps_the_programs_names(device):
    assert_expected_inline(
        pipeline.lower(divide, validating=True).source,
        """\
#include "tilescale.cuh"

extern "C" __global__ void __launch_bounds__(128, 1) divide_kernel(int* X, int* Y) {
  int warp = ts::warp_index();
  if (warp < 1) {
    // Role worker: warps 0 to 0, together.
    int thread = ts::thread_index();
    // loop_the_signed
    int the_signed_end = X[0];
    for (int the_signed = 0; the_signed < the_signed_end; ++the_signed) {
      ts::sync_warp();
      Y[thread] = (Y[thread] + (((ts::floor_quotient(X[thread], 3) + ts::quotient(thread, 3)) + (X[thread] & 7)) + the_signed));
    }
  }
}
""",
    )
    x, y = 2 - torch.arange(32).int(), torch.zeros(32).int()
    run(divide, device, x, y, 0.0)
    assert_equal(y, 2 * (x // 3 + torch.arange(32) // 3 + x % 8) + 1)
