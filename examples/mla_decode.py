"""One step of multi-head latent attention: all heads attend to one cache of latent vectors.

A score is `q @ latent + q_rope @ k_rope`, and the latent vectors are also the values. So the heads
are the rows of a tile, and the cache is read once for 64 of them.
"""

import math
from typing import Any

import torch

import torch_tilescale as ts
import torch_tilescale.language as T
from examples import online_softmax


@ts.jit(pass_configs={"tl.enable_fast_math": True})
def mla_decode(q: Any, q_rope: Any, latent: Any, k_rope: Any, lengths: Any, tile: int = 64) -> Any:
    batch, heads, keys, dim, rope = T.const("batch, heads, keys, dim, rope")
    q: T.Tensor((batch, heads, dim), T.bfloat16)
    q_rope: T.Tensor((batch, heads, rope), T.bfloat16)
    latent: T.Tensor((batch, keys, dim), T.bfloat16)
    k_rope: T.Tensor((batch, keys, rope), T.bfloat16)
    lengths: T.Tensor(batch, T.int32)
    out = T.empty((batch, heads, dim), T.bfloat16)
    with T.Kernel(T.ceildiv(heads, tile), batch, threads=256) as (h, b):
        qs, latents = (T.alloc_shared((tile, dim), T.bfloat16) for _ in range(2))
        q_ropes, k_ropes = (T.alloc_shared((tile, rope), T.bfloat16) for _ in range(2))
        scores = T.alloc_fragment((tile, tile), T.float32)
        acc = T.alloc_fragment((tile, dim), T.float32)
        T.copy(q[b, h * tile, 0], qs)
        T.copy(q_rope[b, h * tile, 0], q_ropes)
        peak, total = online_softmax.start(acc)
        length = lengths[b]
        for n in T.Pipelined(T.ceildiv(length, tile)):
            T.copy(latent[b, n * tile, 0], latents)
            T.copy(k_rope[b, n * tile, 0], k_ropes)
            T.gemm(qs, latents, scores, transpose_B=True, clear_accum=True)
            T.gemm(q_ropes, k_ropes, scores, transpose_B=True)
            for i, j in T.Parallel(tile, tile):
                scores[i, j] = T.if_then_else(n * tile + j < length, scores[i, j], -math.inf)
            online_softmax.absorb(scores, latents, acc, peak, total, (dim + rope) ** -0.5)
        online_softmax.finish(acc, total)
        T.copy(acc, out[b, h * tile, 0])
    return out


def inputs(batch: int, heads: int, keys: int, device: str) -> list[torch.Tensor]:
    shapes = [(batch, rows, width) for rows in (heads, keys) for width in (512, 64)]
    return [
        *(torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes),
        torch.randint(keys // 2, keys + 1, (batch,), dtype=torch.int32, device=device),
    ]


def reference(
    q: torch.Tensor,
    q_rope: torch.Tensor,
    latent: torch.Tensor,
    k_rope: torch.Tensor,
    lengths: torch.Tensor,
) -> torch.Tensor:
    mask = torch.arange(latent.size(1), device=q.device) < lengths[:, None, None]
    queries, keys = torch.cat([q, q_rope], -1), torch.cat([latent, k_rope], -1)
    return torch.nn.functional.scaled_dot_product_attention(queries, keys, latent, mask)
