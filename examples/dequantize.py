"""A GEMM whose int8 operand is scaled to bf16 in registers: `(w * scale[:, None]) @ x.T`."""

from typing import Any

import torch

import torch_tilescale.language as T


def program(M: int, N: int, K: int, tile_m: int = 128, tile_n: int = 256, tile_k: int = 64) -> Any:
    @T.prim_func
    def dequantize(
        w: T.Tensor((M, K), T.int8),
        scale: T.Tensor((M,), T.bfloat16),
        x: T.Tensor((N, K), T.bfloat16),
        out: T.Tensor((M, N), T.bfloat16),
    ) -> None:
        with T.Kernel(T.ceildiv(M, tile_m), T.ceildiv(N, tile_n)) as (m, n):
            ws = T.alloc_shared((tile_m, tile_k), T.int8)
            xs = T.alloc_shared((tile_n, tile_k), T.bfloat16)
            scales = T.alloc_fragment((tile_m,), T.float32)
            packed = T.alloc_fragment((tile_m, tile_k), T.int8)
            weights = T.alloc_fragment((tile_m, tile_k), T.bfloat16)
            acc = T.alloc_fragment((tile_m, tile_n), T.float32)
            T.copy(scale[m * tile_m], scales)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, tile_k)):
                T.copy(w[m * tile_m, k * tile_k], ws)
                T.copy(x[n * tile_n, k * tile_k], xs)
                T.copy(ws, packed)
                for i, j in T.Parallel(tile_m, tile_k):
                    weights[i, j] = packed[i, j] * scales[i]
                T.gemm(weights, xs, acc, transpose_B=True)
            T.copy(acc, out[m * tile_m, n * tile_n])

    return dequantize


def inputs(M: int, N: int, K: int, device: str) -> list[torch.Tensor]:
    return [
        torch.randint(-128, 128, (M, K), dtype=torch.int8, device=device),
        torch.rand(M, dtype=torch.bfloat16, device=device) / 64,
        torch.randn(N, K, dtype=torch.bfloat16, device=device),
    ]


def reference(w: torch.Tensor, scale: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return (w.to(scale.dtype) * scale[:, None]) @ x.T
