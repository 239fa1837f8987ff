"""Two GEMMs that share an operand: `relu(x @ gate.T) * (x @ up.T)`."""

from typing import Any

import torch

import torch_tilescale.language as T


def program(M: int, N: int, K: int, tile_m: int = 128, tile_n: int = 128, tile_k: int = 64) -> Any:
    @T.prim_func
    def gated(
        x: T.Tensor((M, K), T.bfloat16),
        gate: T.Tensor((N, K), T.bfloat16),
        up: T.Tensor((N, K), T.bfloat16),
        out: T.Tensor((M, N), T.bfloat16),
    ) -> None:
        with T.Kernel(T.ceildiv(M, tile_m), T.ceildiv(N, tile_n)) as (m, n):
            xs = T.alloc_shared((tile_m, tile_k), T.bfloat16)
            gs = T.alloc_shared((tile_n, tile_k), T.bfloat16)
            us = T.alloc_shared((tile_n, tile_k), T.bfloat16)
            g = T.alloc_fragment((tile_m, tile_n), T.float32)
            u = T.alloc_fragment((tile_m, tile_n), T.float32)
            T.clear(g)
            T.clear(u)
            for k in T.Pipelined(T.ceildiv(K, tile_k)):
                T.copy(x[m * tile_m, k * tile_k], xs)
                T.copy(gate[n * tile_n, k * tile_k], gs)
                T.copy(up[n * tile_n, k * tile_k], us)
                T.gemm(xs, gs, g, transpose_B=True)
                T.gemm(xs, us, u, transpose_B=True)
            for i, j in T.Parallel(tile_m, tile_n):
                g[i, j] = T.max(g[i, j], 0) * u[i, j]
            T.copy(g, out[m * tile_m, n * tile_n])

    return gated


def inputs(M: int, N: int, K: int, device: str) -> list[torch.Tensor]:
    return [torch.randn(rows, K, dtype=torch.bfloat16, device=device) for rows in (M, N, N)]


def reference(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.relu(x @ gate.T) * (x @ up.T)
