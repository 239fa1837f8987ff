"""Turns a boolean mask into bits and marks, and marks into lists of the tiles worth visiting.

A packed mask is int32. Each query has a row of bits, padded to whole groups of 128 keys. Below
those rows, each 64 by 64 block has a mark: its count of words that show some key, plus HIDES times
its count of words that hide one.
"""

from typing import Any

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.ops.attention.variant import BLOCK, GROUP_KEYS, GROUP_WORDS, WORD

HIDES = 1 << 16


def _packed(batch: Any, heads: Any) -> Any:
    return T.Tensor((batch, heads, *T.dynamic("mask_rows, mask_words")), T.int32)


def pack_program() -> Program:
    batch, heads, queries, keys = T.dynamic("batch, heads, queries, keys")
    strides = T.dynamic("stride_b, stride_h, stride_q")
    blocks, wide = GROUP_KEYS // BLOCK, BLOCK // WORD

    @T.prim_func
    def attention_pack_mask(
        mask: T.StridedTensor((batch, heads, queries, keys), (*strides, 1), T.uint8),
        packed: _packed(batch, heads),
    ) -> None:
        with T.Kernel(T.ceildiv(keys, GROUP_KEYS), T.ceildiv(queries, BLOCK), batch * heads) as (
            n,
            m,
            z,
        ):
            b, h = z // heads, z % heads
            tile = T.alloc_shared((BLOCK, GROUP_KEYS), T.uint8)
            bits = T.alloc_fragment((BLOCK, GROUP_WORDS, WORD), T.int32)
            sums = T.alloc_fragment((BLOCK, GROUP_WORDS), T.int32)
            words = T.alloc_shared((BLOCK, GROUP_WORDS), T.int32)
            shares = T.alloc_fragment((blocks, BLOCK * wide), T.int32)
            marks = T.alloc_fragment(blocks, T.int32)
            T.copy(mask[b, h, m * BLOCK, n * GROUP_KEYS], tile)
            for i, w, j in T.Parallel(BLOCK, GROUP_WORDS, WORD):
                bits[i, w, j] = T.uint32(tile[i, w * WORD + j] != 0) << T.uint32(j)
            T.reduce_sum(bits, sums, dim=2)
            T.copy(sums, words)  # Few lanes hold the sums. This spreads them over all.
            for i, w in T.Parallel(BLOCK, GROUP_WORDS):
                if m * BLOCK + i < queries:
                    packed[b, h, m * BLOCK + i, n * GROUP_WORDS + w] = words[i, w]
            for c, e in T.Parallel(blocks, BLOCK * wide):
                word = words[e // wide, c * wide + e % wide]
                hides = (word != -1) & (m * BLOCK + e // wide < queries)
                shares[c, e] = (word != 0) + hides * HIDES
            T.reduce_sum(shares, marks, dim=1)
            for c in T.Parallel(blocks):
                packed[b, h, queries + m, n * blocks + c] = marks[c]

    return attention_pack_mask


def visits_program(tile_q: int, tile_k: int, keys_first: int) -> Program:
    """For each tile of queries (or of keys): a count, then the other side's tiles that are not
    wholly hidden. An entry is twice the tile's number, plus 1 if the mask hides part of it."""
    batch, heads, lines, places = T.dynamic("batch, heads, lines, places")
    at_once = 32

    @T.prim_func
    def attention_visits(
        packed: _packed(batch, heads),
        queries: T.int32,
        visits: T.Tensor((batch, heads, lines, places), T.int32),
    ) -> None:
        with T.Kernel(lines, heads, batch, threads=at_once) as (line, h, b):
            marks, shown, position = (T.alloc_shared(at_once, T.int32) for _ in range(3))
            count = T.alloc_var(T.int32, 0)
            for start in T.serial(0, places - 1, at_once):
                for i in T.Parallel(at_once):
                    m, n = (start + i, line) if keys_first else (line, start + i)
                    top, left = queries + m * tile_q // BLOCK, n * tile_k // BLOCK
                    rows, columns = range(T.ceildiv(tile_q, BLOCK)), range(T.ceildiv(tile_k, BLOCK))
                    marks[i] = sum(packed[b, h, top + r, left + c] for r in rows for c in columns)
                    shown[i] = (marks[i] % HIDES > 0) & (start + i < places - 1)
                T.cumsum(shown, position)
                for i in T.Parallel(at_once):
                    if shown[i]:
                        visits[b, h, line, count + position[i]] = 2 * (start + i) + (
                            marks[i] >= HIDES
                        )
                count += position[at_once - 1]
            visits[b, h, line, 0] = count

    return attention_visits
