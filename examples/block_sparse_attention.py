"""Attention in which each block of queries sees only the blocks of keys that it lists.

q, k and v are (heads, length, dim), with a length that is a multiple of BLOCK. A block's list is
the first `counts[h, m]` of `chosen[h, m]`, and is not empty.
"""

from typing import Any

import torch

import torch_tilescale as ts
import torch_tilescale.language as T
from examples import online_softmax

BLOCK = 128


@ts.jit(pass_configs={"tl.enable_fast_math": True})
def block_sparse_attention(q: Any, k: Any, v: Any, chosen: Any, counts: Any) -> Any:
    heads, length, dim, most = T.const("heads, length, dim, most")
    q: T.Tensor((heads, length, dim), T.bfloat16)
    k: T.Tensor((heads, length, dim), T.bfloat16)
    v: T.Tensor((heads, length, dim), T.bfloat16)
    chosen: T.Tensor((heads, length // BLOCK, most), T.int32)
    counts: T.Tensor((heads, length // BLOCK), T.int32)
    out = T.empty((heads, length, dim), T.bfloat16)
    with T.Kernel(length // BLOCK, heads) as (m, h):
        qs, ks, vs = (T.alloc_shared((BLOCK, dim), T.bfloat16) for _ in range(3))
        scores = T.alloc_fragment((BLOCK, BLOCK), T.float32)
        acc = T.alloc_fragment((BLOCK, dim), T.float32)
        T.copy(q[h, m * BLOCK, 0], qs)
        peak, total = online_softmax.start(acc)
        for step in T.Pipelined(counts[h, m]):
            T.copy(k[h, chosen[h, m, step] * BLOCK, 0], ks)
            T.copy(v[h, chosen[h, m, step] * BLOCK, 0], vs)
            T.gemm(qs, ks, scores, transpose_B=True, clear_accum=True)
            online_softmax.absorb(scores, vs, acc, peak, total, dim**-0.5)
        online_softmax.finish(acc, total)
        T.copy(acc, out[h, m * BLOCK, 0])
    return out


def inputs(heads: int, length: int, dim: int, most: int, device: str) -> list[torch.Tensor]:
    blocks = length // BLOCK
    return [
        *(torch.randn(heads, length, dim, dtype=torch.bfloat16, device=device) for _ in range(3)),
        torch.rand(heads, blocks, blocks, device=device).topk(most).indices.int(),
        torch.randint(1, most + 1, (heads, blocks), dtype=torch.int32, device=device),
    ]


def reference(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, chosen: torch.Tensor, counts: torch.Tensor
) -> torch.Tensor:
    listed = torch.arange(chosen.size(-1), device=q.device) < counts[..., None]
    seen = listed.new_zeros(*counts.shape, counts.size(1)).scatter(-1, chosen.long(), listed)
    mask = seen.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
