"""Loads that choose their tensor, and loads that are needed only after the loop."""

import pytest
import torch

import torch_tilescale as ts
import torch_tilescale.language as T
from torch_tilescale.lowering import pipeline
from torch_tilescale.lowering.passes.choose import list_options

M, N, K = 320, 128, 192


@T.prim_func
def either(
    A: T.Tensor((M, K), T.float16),
    B: T.Tensor((K, N), T.float16),
    C: T.Tensor((K, N), T.float16),
    R: T.Tensor((M, 2 * N), T.float16),
    Out: T.Tensor((M, 2 * N), T.float16),
):
    with T.Kernel(M // 64, 2) as (m, n):
        a = T.alloc_shared((64, 64), T.float16)
        b = T.alloc_shared((64, N), T.float16)
        r = T.alloc_shared((64, N), T.float16)
        acc = T.alloc_fragment((64, N), T.float32)
        T.clear(acc)
        for k in T.Pipelined(K // 64):
            T.copy(A[m * 64, k * 64], a)
            if n == 0:
                T.copy(B[k * 64, 0], b)
            else:
                T.copy(C[k * 64, 0], b)
            T.gemm(a, b, acc)
        T.copy(R[m * 64, n * N], r)
        for i, j in T.Parallel(64, N):
            acc[i, j] += r[i, j]
        T.copy(acc, Out[m * 64, n * N])


@pytest.mark.parametrize("teams", [1, 2])
def test_both_are_pipelined(teams, device):
    options = list_options(pipeline.run(either, pipeline.ANALYSES))
    schedules = (candidate.schedule for candidate in options.candidates)
    schedule = next(s for s in schedules if s.roles[-1].teams == teams and s.grid.cluster == 2)
    depths = {tuple(ring.buffers): ring.depth for ring in schedule.pipelines}
    assert depths[("a", "b")] > 2
    assert depths[("r",)] == teams
    loop = options.outline.root.body[1]
    assert [node.work.load_bytes for node in loop.body] == [2 * 64 * 64, 2 * 64 * N, 0]

    shapes = (M, K), (K, N), (K, N), (M, 2 * N)
    a, b, c, r = (torch.randint(-2, 3, shape, device=device).half() for shape in shapes)
    out = ts.compile(either, out_idx=-1, schedule=schedule)(a, b, c, r)
    assert torch.equal(out.float(), a.float() @ torch.cat([b, c], 1).float() + r)
