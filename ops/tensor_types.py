"""Annotations and shapes that tile programs share."""

from typing import Any

import torch_tilescale.language as T


def strided(name: str, dtype: str, *shape: Any) -> Any:
    """A matrix or a batch of them, with contiguous rows and any other strides."""
    strides = [T.dynamic(f"{name}_{stride}") for stride in ("step", "pitch")[3 - len(shape) :]]
    return T.StridedTensor(shape, (*strides, 1), dtype)


def stored(flipped: bool, *pair: Any) -> tuple[Any, ...]:
    """Two sizes or indices, in the order that a matrix which may be transposed has them."""
    return pair[::-1] if flipped else pair
