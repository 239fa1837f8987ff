"""Which weights dropout keeps. It depends on the seed and the place alone, not on the tile.

One draw of Philox 2x32 (Salmon et al., 2011) gives 16 bits to each of four weights: those 8 apart
along the queries and the keys. A thread holds all four, whichever of the two are its rows.
"""

from typing import Any, NamedTuple

import torch_tilescale.language as T
from torch_tilescale.ops.attention.variant import DRAW_BITS

_MULTIPLIER, _KEY_STEP, _ROUNDS = 0xD256D193, 0x9E3779B9, 7
_APART = 8


class Dropout(NamedTuple):
    """A group of parameters. A draw below `threshold` drops its weight; `boost` scales the rest."""

    seed: Any
    threshold: Any
    boost: Any


def dropout_types() -> Dropout:
    return Dropout(T.StridedTensor((1,), (T.dynamic("seed_stride"),), T.int64), T.uint32, T.float32)


@T.macro
def stream_of(dropout: Dropout, head: Any) -> Any:
    """Two words for one head of one batch: a key, and what is mixed into its counters."""
    low, high = T.uint32(dropout.seed[0]), T.uint32(dropout.seed[0] >> 32)
    return _philox(T.uint32(head), high, low)


@T.macro
def is_kept(dropout: Dropout, stream: Any, corner: Any, within: Any) -> Any:
    """`corner` is a tile's first query and key, each a multiple of 16."""
    (top, left), (i, j), (key, offset) = corner, within, stream
    row, column = (x // (2 * _APART) * (2 * _APART) + x % _APART for x in (i, j))
    upper, lower = _philox(T.uint32(top + row) ^ offset, T.uint32(left + column), key)
    word = T.if_then_else(i // _APART % 2 == 0, upper, lower)
    draw = T.if_then_else(j // _APART % 2 == 0, word, word << T.uint32(DRAW_BITS))
    return draw >= dropout.threshold


def _philox(first: Any, second: Any, key: Any) -> tuple[Any, Any]:
    for number in range(_ROUNDS):
        first, second = _round(first, second, key + T.uint32(number * _KEY_STEP % 2**32))
    return first, second


@T.macro
def _round(first: Any, second: Any, key: Any) -> Any:
    product = T.uint64(first) * T.uint64(_MULTIPLIER)
    return T.uint32(product >> T.uint64(32)) ^ key ^ second, T.uint32(product)
