"""Turns a mask into marks, and marks into lists of the tiles worth visiting.

Each 64 by 64 block has a mark: a count of its parts that show some key, plus CHANGES times a count
of those that hide or bias one. A packed mask is int32. Each query has a row of bits, padded to
whole groups of 128 keys, and the marks lie below those rows.
"""

import torch_tilescale.language as T
from torch_tilescale.lowering.ir.nodes import Program
from torch_tilescale.ops.attention.programs_scores import follow, rule_types
from torch_tilescale.ops.attention.programs_shared import INFINITY
from torch_tilescale.ops.attention.variant import BLOCK, GROUP_KEYS, GROUP_WORDS, WORD, Rule

CHANGES = 1 << 16
_MARKS_AT_ONCE = 4
_BAND = (T.int32, T.int32)


def pack_program() -> Program:
    batch, heads, queries, keys = T.dynamic("batch, heads, queries, keys")
    strides = T.dynamic("stride_b, stride_h, stride_q")
    blocks, wide = GROUP_KEYS // BLOCK, BLOCK // WORD

    @T.prim_func
    def attention_pack_mask(
        mask: T.StridedTensor((batch, heads, queries, keys), (*strides, 1), T.uint8),
        packed: T.Tensor((batch, heads, *T.dynamic("mask_rows, mask_words")), T.int32),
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
                shares[c, e] = (word != 0) + hides * CHANGES
            T.reduce_sum(shares, marks, dim=1)
            for c in T.Parallel(blocks):
                packed[b, h, queries + m, n * blocks + c] = marks[c]

    return attention_pack_mask


def mark_program(rule: Rule, by_query: bool) -> Program:
    """A rule's marks, inside the band. Unless it varies `by_query`, one row of them serves all."""
    batch, heads, rows, columns = T.dynamic("batch, heads, mask_rows, mask_words")
    lengths = T.dynamic("queries, keys")
    input_types, number_types = rule_types(rule, (batch, heads, *lengths))

    @T.prim_func
    def attention_mark(
        inputs: input_types,
        numbers: number_types,
        query_count: T.int32,
        key_count: T.int32,
        band: _BAND,
        marks: T.Tensor((batch, heads, rows, columns), T.int32),
    ) -> None:
        with T.Kernel(T.ceildiv(columns, _MARKS_AT_ONCE), rows, batch * heads) as (n, m, z):
            b, h, top = z // heads, z % heads, m * BLOCK
            shares = T.alloc_fragment((_MARKS_AT_ONCE, BLOCK), T.int32)
            sums = T.alloc_fragment(_MARKS_AT_ONCE, T.int32)
            for c, j in T.Parallel(_MARKS_AT_ONCE, BLOCK):
                key = (n * _MARKS_AT_ONCE + c) * BLOCK + j
                shows, changes = (T.alloc_var(T.bool, False) for _ in range(2))
                start = T.max(top, key - band[1]) if by_query else 0
                stop = T.min(T.min(top + BLOCK, query_count), key - band[0] + 1) if by_query else 1
                for query in T.serial(start, stop if key < key_count else 0):
                    element = follow(rule, inputs, numbers, (b, h, query, key))
                    shows |= element if element.dtype == "bool" else element != -INFINITY
                    changes |= ~element if element.dtype == "bool" else element != 0
                shares[c, j] = shows + changes * CHANGES
            T.reduce_sum(shares, sums, dim=1)
            for c in T.Parallel(_MARKS_AT_ONCE):
                marks[b, h, m, n * _MARKS_AT_ONCE + c] = sums[c]

    return attention_mark


def visits_program(tile_q: int, tile_k: int, keys_first: int) -> Program:
    """For each tile of queries (or of keys): a count, then the other side's tiles that are not
    wholly hidden. An entry is twice the tile's number, plus 1 if the mask changes part of it."""
    batch, heads, lines, places = T.dynamic("batch, heads, lines, places")
    height, width = T.dynamic("mask_rows, mask_words")
    rows, columns = range(T.ceildiv(tile_q, BLOCK)), range(T.ceildiv(tile_k, BLOCK))
    at_once = 32

    @T.prim_func
    def attention_visits(
        table: T.Tensor((batch, heads, height, width), T.int32),
        first_row: T.int32,
        band: _BAND,
        visits: T.Tensor((batch, heads, lines, places), T.int32),
    ) -> None:
        with T.Kernel(lines, heads, batch, threads=at_once) as (line, h, b):
            marks, shown, position = (T.alloc_shared(at_once, T.int32) for _ in range(3))
            count = T.alloc_var(T.int32, 0)
            for start in T.serial(0, places - 1, at_once):
                for i in T.Parallel(at_once):
                    m, n = (start + i, line) if keys_first else (line, start + i)
                    top, left = first_row + m * tile_q // BLOCK, n * tile_k // BLOCK
                    marks[i] = sum(
                        table[b, h, T.min(top + r, height - 1), left + c]
                        for r in rows
                        for c in columns
                    )
                    diagonal = n * tile_k - m * tile_q
                    in_band = (diagonal + tile_k > band[0]) & (diagonal - tile_q < band[1])
                    shown[i] = (marks[i] % CHANGES > 0) & in_band & (start + i < places - 1)
                T.cumsum(shown, position)
                for i in T.Parallel(at_once):
                    if shown[i]:
                        visits[b, h, line, count + position[i]] = 2 * (start + i) + (
                            marks[i] >= CHANGES
                        )
                count += position[at_once - 1]
            visits[b, h, line, 0] = count

    return attention_visits
