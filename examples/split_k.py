"""`x @ w.T` for few tiles and a long K: each block takes a share of K, and adds to the result.

The additions come in any order, so the last bits can change from run to run.
"""

from typing import Any

import torch

import torch_tilescale as ts
import torch_tilescale.language as T


@ts.jit
def add_product(x: Any, w: Any, out: Any, splits: int, tile: int = 128) -> None:
    M, N, K = T.const("M, N, K")
    x: T.Tensor((M, K), T.bfloat16)
    w: T.Tensor((N, K), T.bfloat16)
    out: T.Tensor((M, N), T.float32)
    steps = T.ceildiv(K, 64 * splits)
    with T.Kernel(T.ceildiv(M, tile), T.ceildiv(N, tile), splits) as (m, n, split):
        xs, ws = T.alloc_shared((tile, 64), T.bfloat16), T.alloc_shared((tile, 64), T.bfloat16)
        acc = T.alloc_fragment((tile, tile), T.float32)
        T.clear(acc)
        for k in T.Pipelined(steps):
            T.copy(x[m * tile, (split * steps + k) * 64], xs)
            T.copy(w[n * tile, (split * steps + k) * 64], ws)
            T.gemm(xs, ws, acc, transpose_B=True)
        T.atomic_add(out[m * tile, n * tile], acc)


def split_k(x: torch.Tensor, w: torch.Tensor, splits: int = 4) -> torch.Tensor:
    out = torch.zeros(len(x), len(w), device=x.device)
    add_product(x, w, out, splits)
    return out


def inputs(M: int, N: int, K: int, device: str) -> list[torch.Tensor]:
    return [torch.randn(rows, K, dtype=torch.bfloat16, device=device) for rows in (M, N)]


def reference(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w.T
