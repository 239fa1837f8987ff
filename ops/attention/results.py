"""Uninitialized results with the strides that the kernels give. Sizes may be symbolic."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tilescale._torch_private import is_known
from torch_tilescale.ops.attention import rules
from torch_tilescale.ops.attention.variant import BLOCK, GROUP_KEYS, GROUP_WORDS


def new_out(q: Tensor, v: Tensor) -> Tensor:
    return _heads_inside_length(q, v.shape[-1])


def new_gradient(operand: Tensor) -> Tensor:
    return _heads_inside_length(operand, operand.shape[-1])


def new_statistics(q: Tensor) -> Tensor:
    """Two planes, so that each store fills whole sectors."""
    return q.new_empty((2, *q.shape[:3]), dtype=torch.float32).movedim(0, -1)


def new_marks(
    rule: str, inputs: Sequence[Tensor], shape: Sequence[int], device: torch.device
) -> Tensor:
    """There is one row of them if the rule is the same for all queries. A spare row and column
    keep a symbolic size from being 1, which torch would guard on."""
    batch, heads, queries, keys = shape
    rows = _blocks(queries) + 1 if varies_by_query(rule, inputs) else 1
    return torch.empty((batch, heads, rows, _blocks(keys) + 1), dtype=torch.int32, device=device)


def varies_by_query(rule: str, inputs: Sequence[Tensor]) -> bool:
    """Leaving aside its band."""
    return rules.reads_query(rule) or not all(is_known(x.shape[2] == 1) for x in inputs)


def new_packed_mask(mask: Tensor) -> Tensor:
    """See `programs_masks` for what it holds."""
    batch, heads, queries, keys = mask.shape
    rows = queries + _blocks(queries)
    words = (keys + GROUP_KEYS - 1) // GROUP_KEYS * GROUP_WORDS
    return mask.new_empty((batch, heads, rows, words), dtype=torch.int32)


def _blocks(length: int) -> int:
    return (length + BLOCK - 1) // BLOCK


def _heads_inside_length(like: Tensor, head_size: int) -> Tensor:
    batch, heads, length, _ = like.shape
    return like.new_empty((batch, length, heads, head_size)).transpose(1, 2)
