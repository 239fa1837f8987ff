"""A softmax over rows too long for one block. A cluster holds each row, so it is read only once."""

import math
from typing import Any

import torch

import torch_tilescale as ts
import torch_tilescale.language as T


@ts.jit
def cluster_softmax(x: Any, blocks: int = 4) -> Any:
    M, N = T.const("M, N")
    x: T.Tensor((M, N), T.float32)
    out = T.empty((M, N), T.float32)
    share = T.ceildiv(N, blocks * 1024) * 1024
    with T.ClusterKernel(blocks, M, cluster_dims=blocks, threads=256) as (n, row):
        part = T.alloc_fragment(share, T.float32)
        peak, total = T.alloc_fragment(1, T.float32), T.alloc_fragment(1, T.float32)
        T.copy(x[row, n * share], part)
        for j in T.Parallel(share):
            part[j] = T.if_then_else(n * share + j < N, part[j], -math.inf)
        T.reduce_max(part, peak)
        T.cluster_reduce(peak, "max")
        for j in T.Parallel(share):
            part[j] = T.exp(part[j] - peak[0])
        T.reduce_sum(part, total)
        T.cluster_reduce(total, "sum")
        for j in T.Parallel(share):
            part[j] /= total[0]
        T.copy(part, out[row, n * share])
    return out


def inputs(M: int, N: int, device: str) -> list[torch.Tensor]:
    return [torch.randn(M, N, device=device)]


def reference(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)
