"""Causal attention with no softmax, `tril(q @ k.T) @ v`, in time linear in the length.

All the keys and values before a chunk reach it through one matrix, the sum of their `k.T @ v`.
"""

from typing import Any

import torch

import torch_tilescale as ts
import torch_tilescale.language as T


@ts.jit
def linear_attention(q: Any, k: Any, v: Any, chunk: int = 64, columns: int = 64) -> Any:
    heads, length, dim = T.const("heads, length, dim")
    q: T.Tensor((heads, length, dim), T.bfloat16)
    k: T.Tensor((heads, length, dim), T.bfloat16)
    v: T.Tensor((heads, length, dim), T.bfloat16)
    out = T.empty((heads, length, dim), T.bfloat16)
    with T.Kernel(T.ceildiv(dim, columns), heads) as (n, h):
        qs, ks = (T.alloc_shared((chunk, dim), T.bfloat16) for _ in range(2))
        vs = T.alloc_shared((chunk, columns), T.bfloat16)
        past = T.alloc_shared((dim, columns), T.bfloat16)
        state = T.alloc_fragment((dim, columns), T.float32)
        scores = T.alloc_fragment((chunk, chunk), T.float32)
        weights = T.alloc_fragment((chunk, chunk), T.bfloat16)
        acc = T.alloc_fragment((chunk, columns), T.float32)
        T.clear(state)
        for c in T.Pipelined(T.ceildiv(length, chunk)):
            T.copy(q[h, c * chunk, 0], qs)
            T.copy(k[h, c * chunk, 0], ks)
            T.copy(v[h, c * chunk, n * columns], vs)
            T.copy(state, past)
            T.gemm(qs, ks, scores, transpose_B=True, clear_accum=True)
            T.gemm(qs, past, acc, clear_accum=True)
            T.gemm(ks, vs, state, transpose_A=True)
            for i, j in T.Parallel(chunk, chunk):
                weights[i, j] = T.if_then_else(j <= i, scores[i, j], 0)
            T.gemm(weights, vs, acc)
            T.copy(acc, out[h, c * chunk, n * columns])
    return out


def inputs(heads: int, length: int, dim: int, device: str) -> list[torch.Tensor]:
    return [torch.randn(heads, length, dim, dtype=torch.bfloat16, device=device) for _ in range(3)]


def reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return (q @ k.mT).tril() @ v
