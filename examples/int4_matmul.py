"""`w @ x.T` for weights of 4 bits, which are unpacked and scaled in registers.

A byte holds two neighbours along K, the first in its low bits, each offset by 8. Every GROUP
weights of a row share a scale.
"""

from typing import Any

import torch

import torch_tilescale as ts
import torch_tilescale.language as T

GROUP = 128


@ts.jit
def int4_matmul(packed: Any, scales: Any, x: Any, tile_m: int = 128, tile_n: int = 128) -> Any:
    M, N, K = T.const("M, N, K")
    x: T.Tensor((N, K), T.bfloat16)
    packed: T.Tensor((M, K // 2), T.uint8)
    scales: T.Tensor((M, K // GROUP), T.bfloat16)
    out = T.empty((M, N), T.bfloat16)
    with T.Kernel(T.ceildiv(M, tile_m), T.ceildiv(N, tile_n)) as (m, n):
        bytes_ = T.alloc_shared((tile_m, GROUP // 2), T.uint8)
        xs = T.alloc_shared((tile_n, GROUP), T.bfloat16)
        pairs = T.alloc_fragment((tile_m, GROUP // 2), T.uint8)
        scale = T.alloc_fragment(tile_m, T.float32)
        weights = T.alloc_fragment((tile_m, GROUP), T.bfloat16)
        acc = T.alloc_fragment((tile_m, tile_n), T.float32)
        T.clear(acc)
        for k in T.Pipelined(K // GROUP):
            T.copy(packed[m * tile_m, k * (GROUP // 2)], bytes_)
            T.copy(x[n * tile_n, k * GROUP], xs)
            T.copy(scales[m * tile_m : (m + 1) * tile_m, k], scale)
            T.copy(bytes_, pairs)
            for i, j in T.Parallel(tile_m, GROUP):
                weights[i, j] = ((pairs[i, j // 2] >> j % 2 * 4 & 15) - 8) * scale[i]
            T.gemm(weights, xs, acc, transpose_B=True)
        T.copy(acc, out[m * tile_m, n * tile_n])
    return out


def inputs(M: int, N: int, K: int, device: str) -> list[torch.Tensor]:
    return [
        torch.randint(256, (M, K // 2), dtype=torch.uint8, device=device),
        torch.rand(M, K // GROUP, dtype=torch.bfloat16, device=device) / 8,
        torch.randn(N, K, dtype=torch.bfloat16, device=device),
    ]


def reference(packed: torch.Tensor, scales: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    levels = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1).to(x.dtype) - 8
    return (levels * scales.repeat_interleave(GROUP, dim=1)) @ x.T
