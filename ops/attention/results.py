"""Uninitialized results with the strides that the kernels give. Sizes may be symbolic."""

import torch
from torch import Tensor

_LSE_ROW_STEP = 4  # TMA needs rows that start on multiples of 16 bytes.


def new_out(q: Tensor, v: Tensor) -> Tensor:
    return _heads_inside_length(q, v.shape[-1])


def new_gradient(operand: Tensor) -> Tensor:
    return _heads_inside_length(operand, operand.shape[-1])


def new_lse(q: Tensor) -> Tensor:
    return q.new_empty_strided(q.shape[:3], lse_strides(q), dtype=torch.float32)


def lse_strides(q: Tensor) -> tuple[int, int, int]:
    _, heads, length, _ = q.shape
    pitch = (length + _LSE_ROW_STEP - 1) // _LSE_ROW_STEP * _LSE_ROW_STEP
    return heads * pitch, pitch, 1


def _heads_inside_length(like: Tensor, head_size: int) -> Tensor:
    batch, heads, length, _ = like.shape
    return like.new_empty((batch, length, heads, head_size)).transpose(1, 2)
