"""Uninitialized results with the strides that the kernels give. Sizes may be symbolic."""

import torch
from torch import Tensor

from torch_tilescale._torch_private import is_known
from torch_tilescale.ops.attention.variant import BLOCK, GROUP_KEYS, GROUP_WORDS


def new_out(q: Tensor, v: Tensor) -> Tensor:
    return _heads_inside_length(q, v.shape[-1])


def new_gradient(operand: Tensor) -> Tensor:
    return _heads_inside_length(operand, operand.shape[-1])


def new_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:3], dtype=torch.float32)


def is_worth_packing(mask: Tensor, q: Tensor) -> bool:
    """A few queries read a boolean mask as it is."""
    return mask.dtype == torch.bool and not is_known(q.shape[-2] <= BLOCK)


def new_packed_mask(mask: Tensor) -> Tensor:
    """See `programs_masks` for what it holds."""
    batch, heads, queries, keys = mask.shape
    rows = queries + (queries + BLOCK - 1) // BLOCK
    words = (keys + GROUP_KEYS - 1) // GROUP_KEYS * GROUP_WORDS
    return mask.new_empty((batch, heads, rows, words), dtype=torch.int32)


def _heads_inside_length(like: Tensor, head_size: int) -> Tensor:
    batch, heads, length, _ = like.shape
    return like.new_empty((batch, length, heads, head_size)).transpose(1, 2)
