"""`x @ w.T`."""

from typing import Any

import torch

import torch_tilescale.language as T


def program(M: int, N: int, K: int, tile_m: int = 128, tile_n: int = 192, tile_k: int = 64) -> Any:
    @T.prim_func
    def matmul(
        x: T.Tensor((M, K), T.bfloat16),
        w: T.Tensor((N, K), T.bfloat16),
        out: T.Tensor((M, N), T.bfloat16),
    ) -> None:
        with T.Kernel(T.ceildiv(M, tile_m), T.ceildiv(N, tile_n)) as (m, n):
            xs = T.alloc_shared((tile_m, tile_k), T.bfloat16)
            ws = T.alloc_shared((tile_n, tile_k), T.bfloat16)
            acc = T.alloc_fragment((tile_m, tile_n), T.float32)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, tile_k)):
                T.copy(x[m * tile_m, k * tile_k], xs)
                T.copy(w[n * tile_n, k * tile_k], ws)
                T.gemm(xs, ws, acc, transpose_B=True)
            T.copy(acc, out[m * tile_m, n * tile_n])

    return matmul


def inputs(M: int, N: int, K: int, device: str) -> list[torch.Tensor]:
    return [torch.randn(rows, K, dtype=torch.bfloat16, device=device) for rows in (M, N)]


def reference(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w.T
