"""What the attention programs have in common: their tensors, and what a score means."""

import math
from typing import Any

import torch_tilescale.language as T
from torch_tilescale.ops.attention.variant import GROUP_KEYS, GROUP_WORDS, PACKED, WORD, Variant

LOG2_E = math.log2(math.e)
INFINITY = math.inf


class Sizes:
    """The run-time sizes of one program, and its tensors' types."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self._mask_slices = T.dynamic("mask_batch, mask_heads")
        self.batch, self.heads, self.key_heads = T.dynamic("batch, heads, key_heads")
        self.queries, self.keys, self.dim, self.value_dim = T.dynamic(
            "queries, keys, dim, value_dim"
        )

    def tensor(self, name: str, *shape: Any, dtype: str | None = None) -> Any:
        """Any strides, but for an innermost one of 1."""
        strides = [T.dynamic(f"{name}_stride{axis}") for axis in range(len(shape))]
        return T.StridedTensor((self.batch, *shape), (*strides, 1), dtype or self.variant.dtype)

    def per_query(self, name: str, *last: Any, dtype: str | None = None) -> Any:
        return self.tensor(name, self.heads, self.queries, *last, dtype=dtype)

    def statistics(self, name: str) -> Any:
        """A float for each query, with any strides."""
        strides = T.dynamic(f"{name}_b, {name}_h, {name}_q")
        return T.StridedTensor((self.batch, self.heads, self.queries), strides, T.float32)

    def per_key(self, name: str, last: Any) -> Any:
        return self.tensor(name, self.key_heads, self.keys, last)

    def mask(self) -> Any:
        """A kernel with no mask is given an empty one."""
        if self.variant.mask is None:
            return T.Tensor(0, self.variant.dtype)
        if self.variant.mask == PACKED:
            return T.Tensor((*self._mask_slices, *T.dynamic("mask_rows, mask_words")), PACKED)
        strides = T.dynamic("mask_b, mask_h, mask_q, mask_k")
        shape = (self.batch, self.heads, self.queries, self.keys)
        return T.StridedTensor(shape, strides, self.variant.mask)

    def visits(self) -> Any:
        """The tiles worth visiting. It is empty unless the mask is packed."""
        if self.variant.mask != PACKED:
            return T.Tensor(0, self.variant.dtype)
        return T.Tensor((*self._mask_slices, *T.dynamic("lines, places")), T.int32)

    def mask_slice(self, b: Any, h: Any) -> tuple[Any, Any]:
        return T.min(b, self._mask_slices[0] - 1), T.min(h, self._mask_slices[1] - 1)


@T.macro
def count_visits(sizes: Sizes, visits: Any, at: tuple[Any, ...], unmasked: Any) -> Any:
    """How many tiles a line visits. `at` is its batch, head and number."""
    b, h, line = at
    return visits[*sizes.mask_slice(b, h), line, 0] if sizes.variant.mask == PACKED else unmasked


@T.macro
def visit(sizes: Sizes, visits: Any, at: tuple[Any, ...], step: Any, first: Any = 0) -> Any:
    """The number of the tile that a line visits at this step, and whether its mask hides any."""
    if sizes.variant.mask != PACKED:
        return first + step, True
    b, h, line = at
    entry = visits[*sizes.mask_slice(b, h), line, step + 1]
    return entry // 2, entry % 2 == 1


@T.macro
def apply_masks(
    sizes: Sizes, scores: Any, mask: Any, scale: Any, at: tuple[Any, ...], keys_first: bool = False
) -> None:
    """Hidden scores become -inf. `at` is the tile's batch, head, first query and first key, and
    whether the mask hides any of it."""
    variant, (b, h, top, left, is_mixed) = sizes.variant, at
    if variant.prescaled or variant.mask == "bool":
        for i, j in T.Parallel(*scores.shape):
            query, key = (top + j, left + i) if keys_first else (top + i, left + j)
            if variant.prescaled:
                scores[i, j] *= scale
            if variant.mask == "bool":
                scores[i, j] = T.if_then_else(mask[b, h, query, key], scores[i, j], -INFINITY)
            elif variant.mask not in (None, PACKED):
                scores[i, j] += mask[b, h, query, key]
    if variant.mask == PACKED and keys_first:  # A thread's scores span many rows of bits.
        bits = T.alloc_shared((scores.shape[1], GROUP_WORDS), T.int32)
        T.copy(mask[*sizes.mask_slice(b, h), top, left // GROUP_KEYS * GROUP_WORDS], bits)
        if is_mixed:
            for i, j in T.Parallel(*scores.shape):
                word = bits[j, left % GROUP_KEYS // WORD + i // WORD]
                scores[i, j] = T.if_then_else((word >> i % WORD) & 1, scores[i, j], -INFINITY)
    elif variant.mask == PACKED:
        words = [T.alloc_fragment(scores.shape[0], T.int32) for _ in range(scores.shape[1] // WORD)]
        if is_mixed:
            for i in T.Parallel(scores.shape[0]):
                _load_words(words, i, mask, (*sizes.mask_slice(b, h), top + i), left // WORD)
            for i, j in T.Parallel(*scores.shape):
                word = sum(T.if_then_else(j // WORD == w, x[i], 0) for w, x in enumerate(words))
                scores[i, j] = T.if_then_else((word >> j % WORD) & 1, scores[i, j], -INFINITY)
    if variant.causal or variant.mask != PACKED:  # Bits past the last key are clear.
        for i, j in T.Parallel(*scores.shape):
            query, key = (top + j, left + i) if keys_first else (top + i, left + j)
            visible = (key < sizes.keys) & (key <= query) if variant.causal else key < sizes.keys
            scores[i, j] = T.if_then_else(visible, scores[i, j], -INFINITY)


def _load_words(words: list[Any], i: Any, mask: Any, row: tuple[Any, ...], first: Any) -> None:
    """A fragment for each word lets a thread load its rows' bits once, not once for each score."""
    for w, word in enumerate(words):
        word[i] = mask[*row, first + w]


def weight(variant: Variant, score: Any, scale: Any, shift: Any) -> Any:
    """`exp(score * scale - shift)`. Unless prescaled, that is one multiply-add and one `exp2`."""
    if variant.prescaled:
        return T.exp2((score - shift) * LOG2_E)
    return T.exp2(score * (scale * LOG2_E) - shift * LOG2_E)
