"""The step that the attention examples share: a softmax whose row arrives a tile at a time."""

import math
from typing import Any

import torch_tilescale.language as T


@T.macro
def start(acc: Any) -> Any:
    """Each row's highest score so far, and the sum of its weights relative to that."""
    peak, total = (T.alloc_fragment(acc.shape[0], T.float32) for _ in range(2))
    T.fill(peak, -math.inf)
    T.clear(total)
    T.clear(acc)
    return peak, total


@T.macro
def absorb(scores: Any, values: Any, acc: Any, peak: Any, total: Any, scale: float) -> None:
    """Adds `exp(scale * (scores - peak)) @ values` to `acc`, which follows the peak as it rises.
    Each row needs a finite score in its first tile."""
    rows, factor = scores.shape[0], scale * math.log2(math.e)
    highest, decay = (T.alloc_fragment(rows, T.float32) for _ in range(2))
    weights = T.alloc_fragment(scores.shape, values.dtype)
    T.reduce_max(scores, highest, dim=1)
    for i in T.Parallel(rows):
        highest[i] = T.max(highest[i], peak[i])
        decay[i] = T.exp2((peak[i] - highest[i]) * factor)
        peak[i] = highest[i]
        total[i] *= decay[i]
    for i, j in T.Parallel(*scores.shape):
        scores[i, j] = T.exp2(scores[i, j] * factor - peak[i] * factor)
    T.reduce_sum(scores, total, dim=1, clear=False)
    T.copy(scores, weights)
    for i, j in T.Parallel(*acc.shape):
        acc[i, j] *= decay[i]
    T.gemm(weights, values, acc)


@T.macro
def finish(acc: Any, total: Any) -> None:
    for i in T.Parallel(acc.shape[0]):
        total[i] = 1 / total[i]
    for i, j in T.Parallel(*acc.shape):
        acc[i, j] *= total[i]
