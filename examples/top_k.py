"""The k largest of each row's finite values, and their places, as a router picks experts."""

import math
from typing import Any

import torch

import torch_tilescale as ts
import torch_tilescale.language as T


@ts.jit
def top_k(x: Any, k: int = 4, rows: int = 16) -> Any:
    M, N = T.const("M, N")
    x: T.Tensor((M, N), T.float32)
    values, places = T.empty((M, k), T.float32), T.empty((M, k), T.int32)
    with T.Kernel(T.ceildiv(M, rows)) as m:
        left, ties = T.alloc_fragment((rows, N), T.float32), T.alloc_fragment((rows, N), T.int32)
        best, first = T.alloc_fragment(rows, T.float32), T.alloc_fragment(rows, T.int32)
        T.copy(x[m * rows, 0], left)
        for rank in T.serial(k):
            T.reduce_max(left, best, dim=1)
            for i, j in T.Parallel(rows, N):
                ties[i, j] = T.if_then_else(left[i, j] == best[i], j, N)
            T.reduce_min(ties, first, dim=1)
            for i, j in T.Parallel(rows, N):
                left[i, j] = T.if_then_else(j == first[i], -math.inf, left[i, j])
            for i in T.Parallel(rows):
                values[m * rows + i, rank] = best[i]
                places[m * rows + i, rank] = first[i]
    return values, places


def inputs(M: int, N: int, device: str) -> list[torch.Tensor]:
    return [torch.randint(N, (M, N), device=device).float()]  # With ties, which go to the first.


def reference(x: torch.Tensor, k: int = 4) -> tuple[torch.Tensor, torch.Tensor]:
    values, places = x.sort(descending=True, stable=True)
    return values[:, :k], places[:, :k]
