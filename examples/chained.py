"""Two chained GEMMs whose middle stays in registers: `relu(x @ up.T) ** 2 @ down`.

`x` is M by K, and the hidden size is N. K is small enough for one tile.
"""

from typing import Any

import torch

import torch_tilescale.language as T


def program(M: int, N: int, K: int, tile_m: int = 128, tile_n: int = 128) -> Any:
    @T.prim_func
    def chained(
        x: T.Tensor((M, K), T.bfloat16),
        up: T.Tensor((N, K), T.bfloat16),
        down: T.Tensor((N, K), T.bfloat16),
        out: T.Tensor((M, K), T.bfloat16),
    ) -> None:
        with T.Kernel(T.ceildiv(M, tile_m)) as m:
            xs = T.alloc_shared((tile_m, K), T.bfloat16)
            us = T.alloc_shared((tile_n, K), T.bfloat16)
            ds = T.alloc_shared((tile_n, K), T.bfloat16)
            hidden = T.alloc_fragment((tile_m, tile_n), T.float32)
            rounded = T.alloc_fragment((tile_m, tile_n), T.bfloat16)
            acc = T.alloc_fragment((tile_m, K), T.float32)
            T.copy(x[m * tile_m, 0], xs)
            T.clear(acc)
            for n in T.Pipelined(T.ceildiv(N, tile_n)):
                T.copy(up[n * tile_n, 0], us)
                T.copy(down[n * tile_n, 0], ds)
                T.gemm(xs, us, hidden, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(tile_m, tile_n):
                    hidden[i, j] = T.max(hidden[i, j], 0) * T.max(hidden[i, j], 0)
                T.copy(hidden, rounded)
                T.gemm(rounded, ds, acc)
            T.copy(acc, out[m * tile_m, 0])

    return chained


def inputs(M: int, N: int, K: int, device: str) -> list[torch.Tensor]:
    return [torch.randn(rows, K, dtype=torch.bfloat16, device=device) / 4 for rows in (M, N, N)]


def reference(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    return torch.relu(x @ up.T).square() @ down
