"""`softmax(q @ k.T / sqrt(dim)) @ v` on (batch, heads, length, dim), with no score in memory.

Several heads of queries may share one of keys and values.
"""

import math
from typing import Any

import torch

import torch_tilescale as ts
import torch_tilescale.language as T
from examples import online_softmax


@ts.jit(pass_configs={"tl.enable_fast_math": True})
def flash_attention(q: Any, k: Any, v: Any, causal: bool = False, tile: int = 128) -> Any:
    batch, heads, key_heads, length, dim = T.const("batch, heads, key_heads, length, dim")
    q: T.Tensor((batch, heads, length, dim), T.bfloat16)
    k: T.Tensor((batch, key_heads, length, dim), T.bfloat16)
    v: T.Tensor((batch, key_heads, length, dim), T.bfloat16)
    out = T.empty((batch, heads, length, dim), T.bfloat16)
    with T.Kernel(T.ceildiv(length, tile), heads, batch) as (m, h, b):
        qs, ks, vs = (T.alloc_shared((tile, dim), T.bfloat16) for _ in range(3))
        scores = T.alloc_fragment((tile, tile), T.float32)
        acc = T.alloc_fragment((tile, dim), T.float32)
        T.copy(q[b, h, m * tile, 0], qs)
        peak, total = online_softmax.start(acc)
        for n in T.Pipelined(m + 1 if causal else T.ceildiv(length, tile)):
            T.copy(k[b, h // (heads // key_heads), n * tile, 0], ks)
            T.copy(v[b, h // (heads // key_heads), n * tile, 0], vs)
            T.gemm(qs, ks, scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(tile, tile):
                last = m * tile + i if causal else length - 1
                scores[i, j] = T.if_then_else(n * tile + j <= last, scores[i, j], -math.inf)
            online_softmax.absorb(scores, vs, acc, peak, total, dim**-0.5)
        online_softmax.finish(acc, total)
        T.copy(acc, out[b, h, m * tile, 0])
    return out


def inputs(batch: int, heads: int, length: int, dim: int, device: str) -> list[torch.Tensor]:
    shape = (batch, heads, length, dim)
    return [torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(3)]


def reference(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False
) -> torch.Tensor:
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal, enable_gqa=True
    )
